"""The patch verdict's search: independent rounds of successive halving over (location, content) candidates.

A patch's content converges within a few steps, but the margin has many local maxima over locations and classes, which
the gradient at the clean image ranks badly. So every round starts again from patches all over the image.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.geometric.candidates import get_admitted_rows, use_full_precision_search
from askvit.attacks.geometric.patch_candidates import Patches
from askvit.attacks.geometric.patch_optimizer import PatchOptimizer, compute_margin_loss
from askvit.attacks.state import AttackState
from askvit.threat_models.patch import Patch, paste_patches

MAX_CANDIDATE_VALUES = 2**23  # in the patches of one group of images

# Takes the optimizer, the patches, a number of steps and the initial step size.
type ContentSearch = Callable[[PatchOptimizer, Patches, int, float], Patches]

SCAN_GRID_SIZE = 10
SHORTLIST_SIZE = 16
SCREENING_GRID_SIZE = 6
SCREENING_STEPS = 2
GRADIENT_SCAN_CLASS_COUNT = 3
NEARBY_COUNT = 24
NEARBY_STEPS = 4
# The steps and initial step sizes that follow each other for as long as the last gained enough of the remaining margin.
POLISHING_SCHEDULE = ((5, 0.5), (10, 0.5), (20, 0.25), (40, 0.25), (80, 0.1))
MIN_POLISHING_GAIN = 0.2


@dataclass(frozen=True)
class PatchRound:
    max_gap: float  # for admission: the remaining margin, relative to the search's progress on the image
    propose: Callable[[PatchSearch, PatchOptimizer], Patches | None]  # None if the round does not apply
    survivor_count: int = 4


class PatchSearch:
    """Keeps each image's best patch over all rounds.

    Attributes:
        class_ranking: (N, num_classes), the label and then the other classes by descending clean logit.
        best_patches: One candidate for each image.
    """

    def __init__(self, state: AttackState[Patch], search_contents: ContentSearch) -> None:
        self.state = state
        self.search_contents = search_contents
        logits = state.search_model.compute_logits(state.images)
        self.clean_margins = losses.margin(logits, state.labels)
        self.class_ranking = logits.scatter(1, state.labels[:, None], torch.inf).argsort(descending=True, stable=True)
        all_rows = torch.arange(len(logits), device=logits.device)
        self.best_patches = PatchOptimizer(state, all_rows).sample_patches(1, state.labels[:, None])

    def run(self, rounds: tuple[PatchRound, ...]) -> None:
        state = self.state
        for patch_round in rounds:
            if patch_round is rounds[-1]:
                use_full_precision_search(state)
            rows = get_admitted_rows(state, self.clean_margins, self.best_patches.margins[:, 0], patch_round.max_gap)
            for optimizer in iterate_optimizers(state, rows):
                patches = patch_round.propose(self, optimizer)
                if patches is None:
                    break
                margin_optimizer = replace(optimizer, loss=compute_margin_loss)
                patches = self._refine(margin_optimizer, patches.select_diverse(patch_round.survivor_count))
                patches = self._polish(margin_optimizer, patches)
                self.best_patches[optimizer.rows] = self.best_patches[optimizer.rows].keep_better(patches)
        rows = state.start().rows
        best_patches = self.best_patches[rows]
        state.finish(rows, paste_patches(state.images[rows], best_patches.contents[:, 0], best_patches.locations[:, 0]))

    def propose_linearized(self, optimizer: PatchOptimizer, ranks: slice) -> Patches | None:
        """Return the optimum of the linearized model for each class at `ranks` of `class_ranking`."""
        if ranks.start >= self.class_ranking.shape[1]:
            return None
        return optimizer.solve_linearized(self.class_ranking[optimizer.rows, ranks])

    def propose_by_gradient(self, optimizer: PatchOptimizer) -> Patches | None:
        """Optimize the best few of the linearized optima in each cell, if a scan leaves gaps between patches."""
        if self.state.threat.size * SCAN_GRID_SIZE >= max(self.state.images.shape[2:]):
            return None
        target_classes = self.class_ranking[optimizer.rows, 1 : GRADIENT_SCAN_CLASS_COUNT + 1]
        shortlist = optimizer.solve_linearized(target_classes, SCREENING_GRID_SIZE).select_diverse(SHORTLIST_SIZE)
        return self.search_contents(optimizer, shortlist, SCREENING_STEPS, 1.0)

    def propose_by_scan(self, optimizer: PatchOptimizer, is_solid: bool) -> Patches:
        """Score a random patch in each cell of a fine grid, and optimize the best few."""
        patches = optimizer.sample_patches(SCAN_GRID_SIZE, self.state.labels[optimizer.rows, None])
        if is_solid:
            patches = replace(patches, contents=patches.contents[..., :1, :1].expand_as(patches.contents))
        shortlist = optimizer.score(patches).select_diverse(SHORTLIST_SIZE)
        return self.search_contents(optimizer, shortlist, SCREENING_STEPS, 1.0)

    def propose_by_screening(self, optimizer: PatchOptimizer, class_count: int) -> Patches:
        """Optimize a random patch in each cell of a coarse grid, untargeted or toward one of the closest classes."""
        patches = optimizer.sample_patches(SCREENING_GRID_SIZE, self.class_ranking[optimizer.rows, : class_count + 1])
        return self.search_contents(optimizer, patches, SCREENING_STEPS, 1.0)

    def propose_nearby(self, optimizer: PatchOptimizer) -> Patches:
        """Optimize new contents around the location of the best patch."""
        radius = max(self.state.threat.size // 2, 1)
        patches = optimizer.restart_nearby(self.best_patches[optimizer.rows], NEARBY_COUNT, radius)
        return self.search_contents(optimizer, patches, NEARBY_STEPS, 1.0)

    def _refine(self, optimizer: PatchOptimizer, patches: Patches) -> Patches:
        """Alternate between the contents and ever shorter moves. Return each image's best patch."""
        size = self.state.threat.size
        for distance, divisor in ((size // 2, 1), (size // 4, 2), (1, patches.count)):
            patches = self.search_contents(optimizer, patches, SCREENING_STEPS, 0.7)
            patches = optimizer.move_patches(patches, max(distance, 1))
            patches = patches.select_diverse(max(patches.count // divisor, 1))
        return patches

    def _polish(self, optimizer: PatchOptimizer, patches: Patches) -> Patches:
        indices = torch.arange(len(optimizer.rows), device=optimizer.rows.device)
        for steps, step_size in POLISHING_SCHEDULE:
            previous_margins = patches.margins[indices, 0]
            subset_optimizer = replace(optimizer, rows=optimizer.rows[indices])
            patches[indices] = self.search_contents(subset_optimizer, patches[indices], steps, step_size)
            margins = patches.margins[indices, 0]
            indices = indices[(margins < 0) & (margins - previous_margins > -MIN_POLISHING_GAIN * margins)]
            if not len(indices):
                break
        return patches


def iterate_optimizers(state: AttackState[Patch], rows: Tensor) -> Iterator[PatchOptimizer]:
    """Yield optimizers for groups of `rows` that are small enough for their candidates to fit in memory."""
    values_per_image = SCAN_GRID_SIZE**2 * state.images.shape[1] * state.threat.size**2
    for group_rows in rows.split(max(MAX_CANDIDATE_VALUES // values_per_image, 1)):
        if len(group_rows):
            yield PatchOptimizer(state, group_rows)
