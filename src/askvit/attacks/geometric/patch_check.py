"""The checks for gradient masking under a patch, which count their failures in `state.diagnostics`."""

from dataclasses import replace

from torch import Tensor

from askvit.attacks.geometric.patch_candidates import Patches
from askvit.attacks.geometric.patch_optimizer import PatchOptimizer, compute_margin_loss
from askvit.attacks.geometric.patch_search import iterate_optimizers
from askvit.attacks.gradient import gradient_check
from askvit.attacks.state import AttackState
from askvit.attacks.suites.gradient_search import use_surrogate_gradients
from askvit.threat_models.lp import Linf
from askvit.threat_models.patch import Patch

GRID_SIZE = 3
ASCENT_STEPS = 10
QUERY_COUNT = 40
RESTART_COUNT = 8
# The gains of random search over ascent, in the mean margin and in the best, relative to the gain of both together.
MAX_MEAN_GAIN = 0.3
MAX_BEST_GAIN = 0.1
MIN_GAIN = 0.02  # relative to the remaining margin; a smaller gain does not matter


def check_patch_gradients(state: AttackState[Patch]) -> None:
    use_surrogate_gradients(state)
    gradient_check.check_unbounded(state, Linf(1.0))  # a patch that covers the image
    state.diagnostics[gradient_check.GRADIENT_FREE_RAN] += len(state.images)
    with state.record_stage(gradient_check.CHECK_STAGE):
        for optimizer in iterate_optimizers(state, state.start().rows):
            _check_gradient_free(replace(optimizer, loss=compute_margin_loss))


def _check_gradient_free(optimizer: PatchOptimizer) -> None:
    """After ascent on informative gradients, random search at the same location adds little to the margin."""
    state = optimizer.state
    patches = optimizer.sample_patches(GRID_SIZE, state.labels[optimizer.rows, None])
    patches = optimizer.score(patches).select_diverse(1)
    is_suspect = _find_gains(optimizer, patches)
    if is_suspect.any():
        # One ascent may end at a lower local maximum, so a gain counts only if it recurs over many starts.
        optimizer = replace(optimizer, rows=optimizer.rows[is_suspect])
        restarts = optimizer.restart_nearby(patches[is_suspect], RESTART_COUNT, radius=0)
        is_failed = _find_gains(optimizer, optimizer.score(restarts))
        state.diagnostics[gradient_check.GRADIENT_FREE_FAILED] += int(is_failed.sum())


def _find_gains(optimizer: PatchOptimizer, starts: Patches) -> Tensor:
    """Return the robust images (N,) on which random search gains much after ascent. Count those that it breaks."""
    state = optimizer.state
    ascended = optimizer.ascend_contents(starts, ASCENT_STEPS)
    was_robust = ~state.is_successful[optimizer.rows]
    mutated = optimizer.mutate_contents(ascended, QUERY_COUNT)
    is_robust = ~state.is_successful[optimizer.rows]
    for key in (gradient_check.GRADIENT_FREE_FAILED, gradient_check.GRADIENT_FREE_SUCCEEDED):
        state.diagnostics[key] += int((was_robust & ~is_robust).sum())
    gains = (mutated.margins - ascended.margins).mean(1)
    total_gains = (mutated.margins - starts.margins).mean(1)
    best_gains = mutated.margins.amax(1) - ascended.margins.amax(1)
    is_relevant = gains > -MIN_GAIN * ascended.margins.mean(1)
    is_large = (gains > MAX_MEAN_GAIN * total_gains) & (best_gains > MAX_BEST_GAIN * total_gains)
    return is_robust & is_relevant & is_large
