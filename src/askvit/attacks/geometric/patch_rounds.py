"""The rounds of the patch verdict: with gradients, without them, and after a failed check for gradient masking."""

import math
from functools import partial

from askvit.attacks.geometric.patch_candidates import Patches
from askvit.attacks.geometric.patch_optimizer import PatchOptimizer
from askvit.attacks.geometric.patch_search import PatchRound, PatchSearch
from askvit.attacks.state import AttackState
from askvit.attacks.suites.gradient_search import ADAPTIVE_STAGE, GRADIENT_STAGE, use_surrogate_gradients
from askvit.threat_models.patch import Patch

SOLID_SCAN = partial(PatchSearch.propose_by_scan, is_solid=True)
PATTERN_SCAN = partial(PatchSearch.propose_by_scan, is_solid=False)
UNTARGETED_SCREENING = partial(PatchSearch.propose_by_screening, class_count=0)
TARGETED_SCREENING = partial(PatchSearch.propose_by_screening, class_count=9)

GRADIENT_ROUNDS = (
    PatchRound(math.inf, partial(PatchSearch.propose_linearized, ranks=slice(1, 2))),
    PatchRound(math.inf, SOLID_SCAN),
    PatchRound(math.inf, partial(PatchSearch.propose_linearized, ranks=slice(2, 21)), survivor_count=1),
    PatchRound(2.0, PatchSearch.propose_by_gradient),
    PatchRound(1.5, UNTARGETED_SCREENING),
    PatchRound(0.7, PATTERN_SCAN),
    PatchRound(0.5, TARGETED_SCREENING),
    PatchRound(0.5, partial(PatchSearch.propose_linearized, ranks=slice(21, 101)), survivor_count=1),
    PatchRound(0.35, SOLID_SCAN),
    PatchRound(0.25, UNTARGETED_SCREENING),
    PatchRound(0.12, PatchSearch.propose_nearby),
)
RANDOM_SEARCH_ROUNDS = (
    PatchRound(math.inf, SOLID_SCAN),
    PatchRound(math.inf, PATTERN_SCAN),
    PatchRound(3.0, UNTARGETED_SCREENING),
    PatchRound(2.0, SOLID_SCAN),
    PatchRound(1.0, PATTERN_SCAN),
    PatchRound(0.5, UNTARGETED_SCREENING),
    PatchRound(0.3, PatchSearch.propose_nearby),
)
# The queries of random search that replace one gradient step. A larger patch has more pixels to decide.
MIN_QUERIES_PER_STEP = 10
MAX_QUERIES_PER_STEP = 25


def run_patch_search(state: AttackState[Patch]) -> None:
    if state.search_model.is_differentiable:
        with state.record_stage(GRADIENT_STAGE):
            PatchSearch(state, PatchOptimizer.ascend_contents).run(GRADIENT_ROUNDS)
    else:
        state.has_zero_gradient[:] = True
    if use_surrogate_gradients(state):
        state.has_zero_gradient[:] = False
        with state.record_stage(ADAPTIVE_STAGE):
            PatchSearch(state, PatchOptimizer.ascend_contents).run(GRADIENT_ROUNDS)


def run_patch_random_search(state: AttackState[Patch]) -> None:
    PatchSearch(state, _mutate_contents).run(RANDOM_SEARCH_ROUNDS)


def run_patch_escalation(state: AttackState[Patch]) -> None:
    use_surrogate_gradients(state)
    PatchSearch(state, _ascend_and_mutate_contents).run(RANDOM_SEARCH_ROUNDS)


def _mutate_contents(optimizer: PatchOptimizer, patches: Patches, steps: int, step_size: float) -> Patches:
    queries_per_step = min(max(optimizer.state.threat.size, MIN_QUERIES_PER_STEP), MAX_QUERIES_PER_STEP)
    return optimizer.mutate_contents(patches, steps * queries_per_step)


def _ascend_and_mutate_contents(optimizer: PatchOptimizer, patches: Patches, steps: int, step_size: float) -> Patches:
    return _mutate_contents(optimizer, optimizer.ascend_contents(patches, steps, step_size), steps, step_size)
