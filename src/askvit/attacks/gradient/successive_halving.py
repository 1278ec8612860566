"""The verdict's gradient search: successive halving over (image, target class) pairs.

A pair's gap is the label's logit minus the target's, divided by the search's progress on the image, so it is invariant
to the scale of the logits. Each round has more steps than the last, and admits only the pairs whose gap it could close.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.black_box.random_search import RandomSearch
from askvit.attacks.gradient.ascent import AscentStep, accumulate_momentum, make_cosine_schedule, run_projected_ascent
from askvit.attacks.state import ActiveSet, AttackState
from askvit.threat_models.lp import LpThreatModel, broadcast_per_sample

MAX_TARGET_COUNT = 20  # per image and round
PROBED_TARGET_COUNT = 9  # as many as AutoAttack targets
NEARLY_CLOSED_GAP = 0.25  # relative to the gain
MOMENTUM = 0.5
GAP_SAFETY_FACTOR = 1.5  # a round also admits gaps of up to this multiple of its largest gain


@dataclass(frozen=True)
class HalvingRound:
    max_gap: float  # for admission, unless the round's gains raise it
    steps: int
    restarts: int = 1
    relaxation: float = 0.0  # the initial relative increase of eps, which lets the ascent escape local maxima
    initial_step_size: float = 2.0  # in multiples of eps
    resume: bool = False  # start from the image's best iterate instead of a random point
    momentum: float = MOMENTUM

    def select_required_pairs(self, gaps: Tensor, target_classes: Tensor) -> Tensor:
        """Return which pairs are admitted at any gap. All are (N, K), and each row of `gaps` is in ascending order."""
        return torch.zeros_like(gaps, dtype=torch.bool)

    def get_max_gain(self, gains: Tensor, remaining_gaps: Tensor) -> float:
        """Return the gain that widens the admission, from each attempted pair's gain and remaining gap."""
        return float(gains.max())

    def make_schedule(self, threat: LpThreatModel) -> list[AscentStep]:
        return make_cosine_schedule(threat, self.steps, self.initial_step_size, self.relaxation)

    def initialize_ascent(self, state: AttackState, active: ActiveSet) -> None:
        """Set the feasible start `active.x` and the initial `active.velocity`."""
        active.velocity = torch.zeros_like(active.clean)
        if self.resume:
            active.x = state.adversarial_images[active.rows]
        else:
            noise = state.threat.sample_perturbation(active.clean, state.generator)
            active.x = state.threat.step(active.clean, noise, state.threat.eps, active.clean)


@dataclass(frozen=True)
class CoarseRound(HalvingRound):
    """A round in which distant pairs often gain much and stay distant, so only closed gaps widen the admission."""

    def get_max_gain(self, gains: Tensor, remaining_gaps: Tensor) -> float:
        return float(gains.where(remaining_gaps == 0, 0).max())


@dataclass(frozen=True)
class ScreeningRound(HalvingRound):
    """The first targeted round, before which nothing is known of how far a class can be raised."""

    def select_required_pairs(self, gaps: Tensor, target_classes: Tensor) -> Tensor:
        """Each image's closest class, and each class's closest image, which exposes a class with a large gradient."""
        probed_gaps = gaps[:, :PROBED_TARGET_COUNT].flatten()
        probed_classes = target_classes[:, :PROBED_TARGET_COUNT].flatten()
        min_gaps = gaps.new_full((int(target_classes.max()) + 1,), torch.inf)
        min_gaps.scatter_reduce_(0, probed_classes, probed_gaps, "amin")
        is_required = gaps == min_gaps[target_classes]
        is_required[:, PROBED_TARGET_COUNT:] = False
        is_required[:, 0] = True
        return is_required

    def get_max_gain(self, gains: Tensor, remaining_gaps: Tensor) -> float:
        """Every distant pair gains much here, so only those that nearly close their gap count."""
        return float(gains.where(remaining_gaps <= NEARLY_CLOSED_GAP * gains, 0).max())


class SuccessiveHalvingSearch:
    """Keeps each image's best iterate in `state.adversarial_images`.

    Attributes:
        initial_class_margins: (N, num_classes), each logit minus the label's on the clean image.
        best_class_margins: (N, num_classes), the maximum of that difference over all iterates.
        best_margins: (N,), the margin loss of the best iterate.
    """

    def __init__(self, state: AttackState) -> None:
        self.state = state
        shape = (len(state.images), state.search_model.num_classes)
        self.initial_class_margins = state.images.new_full(shape, -torch.inf)
        self.best_class_margins = state.images.new_full(shape, -torch.inf)
        self.best_margins = state.images.new_full(shape[:1], -torch.inf)

    def run_warmup(self, steps: int) -> None:
        """Ascend the log-odds loss from the clean images, which ranks the target classes."""
        active = self.state.start()
        active.x = active.clean
        active.velocity = torch.zeros_like(active.x)
        self._ascend(active, HalvingRound(math.inf, steps), is_warmup=True)

    def compute_progress(self) -> Tensor:
        """Return the largest increase of a class margin for each image (N,), and at least the shard's median."""
        progress = (self.best_class_margins - self.initial_class_margins).nan_to_num(0, 0, 0).amax(1)
        median_progress = progress[~self.state.is_successful].median().nan_to_num(0)
        return progress.maximum(median_progress).clamp_min(torch.finfo(progress.dtype).tiny)

    def run_round(self, halving_round: HalvingRound) -> float:
        """Return the largest gain, which estimates how far the earlier rounds were from convergence."""
        state = self.state
        progress = self.compute_progress()[:, None]
        num_classes = self.best_class_margins.shape[1]
        margins, target_classes = self.best_class_margins.topk(min(MAX_TARGET_COUNT, num_classes - 1))
        gaps = (-margins / progress).masked_fill_(state.is_successful[:, None], torch.inf)
        is_required = halving_round.select_required_pairs(gaps, target_classes)
        is_attempted = torch.zeros_like(margins, dtype=torch.bool)
        max_gain = 0.0
        while True:
            max_gap = max(halving_round.max_gap, GAP_SAFETY_FACTOR * max_gain)
            is_admitted = (is_required | (gaps <= max_gap)) & ~is_attempted & ~state.is_successful[:, None]
            if not is_admitted.any():
                return max_gain
            is_attempted |= is_admitted
            pairs = is_admitted.T.nonzero().repeat_interleave(halving_round.restarts, 0)  # sorted by target rank
            for chunk in pairs.split(state.queue_size):
                ranks, rows = chunk[~state.is_successful[chunk[:, 1]]].T
                self.run_ascent(rows, target_classes[rows, ranks], halving_round)
            new_margins = self.best_class_margins.gather(1, target_classes).clamp_max(0)
            gains = ((new_margins - margins) / progress).nan_to_num(0)
            max_gain = halving_round.get_max_gain(gains[is_attempted], (-new_margins / progress)[is_attempted])

    def recompute_margins(self) -> Tensor:
        """Recompute `best_margins`. Return each robust image's absolute change, relative to its progress."""
        previous_margins = self.best_margins.clone()
        active = self.state.start()
        active.x = self.state.adversarial_images[active.rows]
        self.best_margins[active.rows] = -torch.inf
        self._record_iterates(active, self.state.search_model.compute_logits(active.x))
        return ((self.best_margins - previous_margins).abs() / self.compute_progress())[active.rows]

    def run_ascent(self, rows: Tensor, target_classes: Tensor, halving_round: HalvingRound) -> None:
        """Ascend the targeted margin of each pair of `rows` and `target_classes`."""
        state = self.state
        active = ActiveSet(rows=rows, clean=state.images[rows], goal=state.goals[rows], target_class=target_classes)
        halving_round.initialize_ascent(state, active)
        self._ascend(active, halving_round)

    def ascend_top_targets(self, rows: Tensor, target_count: int, halving_round: HalvingRound) -> None:
        """Run `halving_round` toward the `target_count` closest classes of each robust image in `rows`."""
        num_classes = self.best_class_margins.shape[1]
        top_classes = self.best_class_margins[rows].topk(min(target_count, num_classes - 1)).indices
        target_classes = top_classes.repeat(1, halving_round.restarts)
        pairs = torch.stack([rows.repeat(target_classes.shape[1]), target_classes.T.flatten()], dim=1)
        for chunk in pairs.split(self.state.queue_size):
            pair_rows, pair_targets = chunk[~self.state.is_successful[chunk[:, 0]]].T
            self.run_ascent(pair_rows, pair_targets, halving_round)

    def run_random_search(self, rows: Tensor, random_search: RandomSearch, resume: bool = True) -> None:
        """Run `random_search` on each robust image in `rows`, from its best iterate if `resume`."""
        state = self.state
        rows = rows[~state.is_successful[rows]]
        if not len(rows):
            return
        active = ActiveSet(rows=rows, clean=state.images[rows], goal=state.goals[rows])
        active.best_x = state.adversarial_images[rows]
        if resume:
            active.x = active.best_x.clone()
        else:
            active.x = random_search.make_start(state, active.clean)
        random_search.run_from_start(state, active)
        active.remove(state.is_successful[active.rows])
        if active:
            state.adversarial_images[active.rows] = active.best_x  # the random search overwrote them
            self._record_iterates(active, state.search_model.compute_logits(active.x))

    def _ascend(self, active: ActiveSet, halving_round: HalvingRound, is_warmup: bool = False) -> None:
        state = self.state
        schedule = halving_round.make_schedule(state.threat)

        def compute_direction(step_index: int) -> Tensor:
            if is_warmup:
                logits, gradient = state.gradient(active, active.x, losses.log_odds_loss)
            else:
                logits, gradient = state.gradient(active, active.x, losses.targeted_margin, active.target_class)
            if is_warmup and step_index == 0:
                self.initial_class_margins[active.rows] = losses.class_margins(logits, active.goal)
            active.velocity = accumulate_momentum(active.velocity, gradient, halving_round.momentum)
            is_feasible = step_index == 0 or schedule[step_index - 1].threat == state.threat
            if is_feasible:
                self._record_iterates(active, logits)
            return active.velocity

        run_projected_ascent(active, schedule, compute_direction)
        if active:
            self._record_iterates(active, state.search_model.compute_logits(active.x))

    def _record_iterates(self, active: ActiveSet, logits: Tensor) -> None:
        """Update the best margins and iterates, and submit the misclassified iterates to the verifier."""
        state = self.state
        # A NaN margin becomes 0, so that the verifier decides on it.
        class_margins = losses.class_margins(logits, active.goal).nan_to_num(0, torch.inf, -torch.inf)
        margins = class_margins.amax(1)
        self.best_class_margins.scatter_reduce_(0, active.rows[:, None].expand_as(class_margins), class_margins, "amax")

        # All pairs of an image write the same value, which avoids the host synchronization of a boolean mask.
        best_indices = get_best_pair_indices(active.rows, margins, len(state.images))
        previous_margins = self.best_margins[active.rows]
        previous_images = state.adversarial_images[active.rows]
        is_improved = broadcast_per_sample(margins[best_indices] > previous_margins)
        state.adversarial_images[active.rows] = active.x[best_indices].where(is_improved, previous_images)
        self.best_margins[active.rows] = margins[best_indices].maximum(previous_margins)

        is_best = best_indices == torch.arange(len(active), device=best_indices.device)
        state.remove_verified(active, active.x, is_best & (margins >= 0))


def get_best_pair_indices(rows: Tensor, values: Tensor, image_count: int) -> Tensor:
    """Return, for each pair, the index of the pair that has the highest of `values` for the same row."""
    order = values.argsort(stable=True)
    best_ranks = order.new_zeros(image_count).scatter_reduce_(0, rows, order.argsort(), "amax")
    return order[best_ranks[rows]]
