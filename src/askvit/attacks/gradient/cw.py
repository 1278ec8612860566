"""The L2 attack of Carlini and Wagner (2017), with its binary search."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.base import Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices
from askvit.threat_models.lp import L2, Linf, broadcast_per_sample, compute_norm

MAX_C = 1e10


@register_attack
@dataclass(frozen=True, kw_only=True)
class CW(Attack):
    """Minimizes the squared L2 distance + c * the hinge loss in tanh space, with a search for each image's c."""

    rounds: int = 9
    steps: int = 1000
    lr: float = 0.01
    first_c: float = 1e-3
    confidence: float = 0.0
    supported_threat_models = (Linf, L2)
    supports_targets = True
    full_precision = True
    is_minimum_norm = True
    ignores_eps = True

    def run(self, state: AttackState) -> None:
        search = state.start()
        search.c = search.clean.new_full((len(search),), self.first_c)
        search.indices = torch.arange(len(search), device=search.c.device)
        lower_c = torch.zeros_like(search.c)
        upper_c = torch.full_like(search.c, MAX_C)
        best_x = search.clean.clone()
        best_distance = torch.full_like(search.c, torch.inf)
        for round_index in range(self.rounds):
            if self.rounds >= 10 and round_index == self.rounds - 1:
                search.c = upper_c
            has_succeeded = self._minimize_objective(state, ActiveSet(**vars(search)), best_x, best_distance)
            upper_c = search.c.minimum(upper_c).where(has_succeeded, upper_c)
            lower_c = lower_c.where(has_succeeded, search.c.maximum(lower_c))
            search.c = ((lower_c + upper_c) / 2).where(upper_c < MAX_C / 10, search.c * 10)
        has_example = best_distance.isfinite()
        state.finish_nearest(search.rows[has_example], best_x[has_example])

    def _minimize_objective(
        self, state: AttackState, active: ActiveSet, best_x: Tensor, best_distance: Tensor
    ) -> Tensor:
        """Run Adam for one value of c. Update `best_x` and `best_distance` in place, and return the successes (N,)."""
        loss = state.orient_loss(losses.margin)
        has_succeeded = torch.zeros_like(active.goal, dtype=torch.bool)
        # w is twice the paper's, so that (tanh + 1) / 2 is a sigmoid. The learning rate is doubled to match.
        active.w = 2 * (0.999999 * (2 * active.clean - 1)).atanh()
        active.clean = active.w.sigmoid()
        active.first_moment = torch.zeros_like(active.w)
        active.second_moment = torch.zeros_like(active.w)
        active.min_objective = torch.full_like(active.c, torch.inf)
        active.checkpoint_objective = active.min_objective
        for step_index in range(self.steps):
            x = active.w.sigmoid()
            logits, gradient = state.gradient(active, x, loss)
            delta = x - active.clean
            distance = compute_norm(delta)
            hinge = self.confidence - loss(logits, active.goal)
            is_successful = (hinge <= 0) & state.succeeds(logits, active.goal)
            has_succeeded[active.indices] |= is_successful
            nearer_indices = mask_to_indices(is_successful & (distance < best_distance[active.indices]))
            best_x[active.indices[nearer_indices]] = x[nearer_indices]
            best_distance[active.indices[nearer_indices]] = distance[nearer_indices]

            # Half the gradient of the objective with respect to w. Adam is invariant to the scale.
            sigmoid_derivative = x.addcmul(x, x, value=-1)
            gradient.mul_(broadcast_per_sample(-active.c / 2 * (hinge > 0))).add_(delta).mul_(sigmoid_derivative)
            active.first_moment.lerp_(gradient, 0.1)
            active.second_moment.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
            step_size = 2 * self.lr * (1 - 0.999 ** (step_index + 1)) ** 0.5 / (1 - 0.9 ** (step_index + 1))
            active.w.addcdiv_(active.first_moment, active.second_moment.sqrt().add_(1e-10), value=-step_size)

            # Each image stops once a tenth of the steps has not decreased its objective.
            active.min_objective = active.min_objective.minimum(distance.square() + active.c * hinge.clamp_min(0))
            if step_index % max(self.steps // 10, 1) == 0:
                is_stalled = active.min_objective > 0.9999 * active.checkpoint_objective
                active.checkpoint_objective = active.min_objective
                active.remove(is_stalled)
                if not active:
                    break
        return has_succeeded
