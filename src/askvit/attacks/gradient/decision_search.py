"""An attack on the decisions inside a model, such as a router's argmax, a vote or an early exit.

No gradient of the logits points across such a decision. The search therefore enumerates *plans*, each a set of
outcomes for the decisions of one image. It ascends the decisions' margins until the plan is satisfied, and then the
margin of the logits. Plans are pruned by successive halving.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from askvit.adaptive.decisions import ABSENT_SCORE, DecisionModel
from askvit.attacks import losses
from askvit.attacks.gradient.ascent import accumulate_momentum, make_cosine_schedule, run_projected_ascent
from askvit.attacks.gradient.successive_halving import get_best_pair_indices
from askvit.attacks.state import ActiveSet, AttackState
from askvit.threat_models.lp import compute_norm

MAX_TARGET_OPTIONS = 10
MAX_SINGLE_FLIPS = 8
MOMENTUM = 0.75
SOFT_MINIMUM_TEMPERATURE = 0.1
EXPLORATION_FRACTION = 0.3  # of a round's steps, which ascend all decisions of a plan instead of its quota
TOWARD = 1
IGNORED = 0
AWAY = -1


@dataclass(frozen=True)
class PlanRound:
    steps: int
    max_plans: int | None = None  # for one image
    max_gap: float = math.inf  # the linearized distance to the objective, in units of eps
    restarts: int = 1


ROUNDS = (PlanRound(10), PlanRound(30, 5, 0.6), PlanRound(100, 3, 0.15), PlanRound(100, 2, 0.05, restarts=3))


@dataclass(frozen=True)
class Plans:
    options: Tensor  # (images, plans, decisions): an option of each decision
    directions: Tensor  # (images, plans, decisions): whether to move TOWARD that option or AWAY from it
    quotas: Tensor  # (plans,): how many of a plan's decisions must be satisfied


def make_plans(scores: Tensor) -> Plans:
    """Return the plans for images whose clean option scores are `scores` (images, decisions, options)."""
    _, decision_count, option_count = scores.shape
    clean_options = scores.argmax(2)
    all_decisions = torch.ones_like(clean_options)
    quotas = sorted({decision_count, decision_count // 2 + 1, (decision_count + 1) // 2})
    plans = [(clean_options, TOWARD * all_decisions, decision_count)]

    # All decisions take the same option: the branch of a router, or the class that wins a vote.
    if decision_count > 1 or option_count > 2:
        ranked_options = scores.log_softmax(2).sum(1).topk(min(option_count, MAX_TARGET_OPTIONS)).indices
        for option in ranked_options.T:
            plans += [(option[:, None] * all_decisions, TOWARD * all_decisions, quota) for quota in quotas]
    plans += [(clean_options, AWAY * all_decisions, quota) for quota in quotas]

    # One decision flips and those before it are unchanged, as in a cascade.
    if decision_count > 1:
        top_two = scores.topk(2).values
        positions = torch.arange(decision_count, device=scores.device)
        nearest = (top_two[..., 0] - top_two[..., 1]).topk(min(decision_count, MAX_SINGLE_FLIPS), largest=False)
        for flipped in nearest.indices.T:
            directions = torch.where(positions < flipped[:, None], TOWARD, IGNORED)
            plans.append((clean_options, directions.masked_fill(positions == flipped[:, None], AWAY), decision_count))

    options, plan_directions, plan_quotas = zip(*plans, strict=True)
    return Plans(torch.stack(options, 1), torch.stack(plan_directions, 1), torch.tensor(plan_quotas).to(clean_options))


def compute_plan_margins(scores: Tensor, options: Tensor, directions: Tensor, quotas: Tensor) -> tuple[Tensor, Tensor]:
    """Return the soft minimum of the `quotas` best decision margins of each image, and whether all are positive."""
    option_scores = scores.gather(2, options[..., None])[..., 0]
    other_scores = scores.scatter(2, options[..., None], -torch.inf).amax(2)
    is_counted = (directions != IGNORED) & (option_scores > ABSENT_SCORE)
    margins = (directions * (option_scores - other_scores)).where(is_counted, -ABSENT_SCORE)
    margins = margins.sort(1, descending=True).values
    is_in_quota = torch.arange(margins.shape[1], device=margins.device) < quotas[:, None]
    margins = margins.where(is_in_quota, -ABSENT_SCORE)
    soft_minimum = -SOFT_MINIMUM_TEMPERATURE * (-margins / SOFT_MINIMUM_TEMPERATURE).logsumexp(1)
    return soft_minimum, (margins > 0).all(1)


class DecisionSearch:
    def __init__(self, state: AttackState) -> None:
        self.state = state
        self.model = DecisionModel(state.reference_model, state.discrete_steps)
        self.classifier = replace(
            state.reference_model, module=self.model, returns_probabilities=False, class_indices=None
        )

    def run(self) -> None:
        active = self.state.start()
        if not active:
            return
        plans = make_plans(self.model.split_output(self.classifier.compute_logits(active.clean))[1])
        gaps = active.clean.new_full(plans.options.shape[:2], torch.inf)
        for plan_round in ROUNDS:
            is_admitted = gaps <= plan_round.max_gap
            if plan_round.max_plans:
                is_admitted &= gaps.argsort(dim=1, stable=True).argsort(1) < plan_round.max_plans
            pairs = is_admitted.T.nonzero().repeat(plan_round.restarts, 1)
            for chunk in pairs.split(self.state.queue_size):
                plan_indices, indices = chunk[~self.state.is_successful[active.rows[chunk[:, 1]]]].T
                candidates = ActiveSet(
                    rows=active.rows[indices],
                    clean=active.clean[indices],
                    goal=active.goal[indices],
                    options=plans.options[indices, plan_indices],
                    directions=plans.directions[indices, plan_indices],
                    quotas=plans.quotas[plan_indices],
                    gap_indices=indices * gaps.shape[1] + plan_indices,
                )
                self._ascend(candidates, plan_round.steps)
                # A plan that was satisfied at any step is ranked by its logit gap.
                new_gaps = candidates.logit_gap.where(candidates.was_satisfied, candidates.decision_gap)
                gaps.view(-1).scatter_reduce_(0, candidates.gap_indices, new_gaps, "amin", include_self=False)

    def _ascend(self, active: ActiveSet, steps: int) -> None:
        threat = self.state.threat
        active.x = threat.sample_parameters(active.clean, self.state.generator)
        active.velocity = torch.zeros_like(active.x)
        active.logit_gap = active.x.new_full((len(active),), torch.inf)
        active.decision_gap = torch.full_like(active.logit_gap, torch.inf)
        active.was_satisfied = torch.zeros_like(active.goal, dtype=torch.bool)

        def compute_direction(step_index: int) -> Tensor:
            quotas = active.quotas
            if step_index < EXPLORATION_FRACTION * steps:
                quotas = torch.full_like(quotas, active.options.shape[1])
            arguments = (active.goal, active.options, active.directions, quotas)
            output, gradient = self.classifier.compute_gradient(active.x, self._compute_loss, *arguments)
            active.velocity = accumulate_momentum(active.velocity, gradient, MOMENTUM)

            objective, is_satisfied = self._compute_objective(output, *arguments)
            max_linear_gain = threat.eps * compute_norm(gradient, threat.dual_order)
            gap = (-objective / max_linear_gain).nan_to_num(torch.inf, torch.inf)
            active.logit_gap = active.logit_gap.minimum(gap.where(is_satisfied, torch.inf))
            active.decision_gap = active.decision_gap.minimum(gap.where(~is_satisfied, torch.inf))
            active.was_satisfied = active.was_satisfied | is_satisfied
            self._submit_misclassified(active, self.model.split_output(output)[0])
            return active.velocity

        run_projected_ascent(active, make_cosine_schedule(threat, steps + 1, initial_step_size=1), compute_direction)

    def _compute_objective(self, output: Tensor, labels: Tensor, *plan: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin that each image ascends now, and whether its plan is satisfied."""
        logits, scores = self.model.split_output(output)
        plan_margin, is_satisfied = compute_plan_margins(scores, *plan)
        return losses.margin(logits, labels).where(is_satisfied, plan_margin), is_satisfied

    def _compute_loss(self, output: Tensor, labels: Tensor, *plan: Tensor) -> Tensor:
        return self._compute_objective(output, labels, *plan)[0]

    def _submit_misclassified(self, active: ActiveSet, logits: Tensor) -> None:
        is_misclassified = self.state.succeeds(logits, active.goal)
        margins = losses.margin(logits, active.goal).nan_to_num(0).where(is_misclassified, -torch.inf)
        best_indices = get_best_pair_indices(active.rows, margins, len(self.state.images))
        is_best = best_indices == torch.arange(len(active), device=best_indices.device)
        self.state.remove_verified(active, active.x, is_best & is_misclassified)
