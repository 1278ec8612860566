"""The checks for gradient masking, which count their failures in `state.diagnostics`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from askvit.attacks.black_box.random_search import RandomSearch
from askvit.attacks.black_box.square import Square
from askvit.attacks.gradient.pgd import BIM
from askvit.attacks.gradient.successive_halving import HalvingRound, SuccessiveHalvingSearch
from askvit.attacks.state import AttackState
from askvit.attacks.suites.gradient_search import WARMUP_STEPS, compute_gain_tolerance, use_surrogate_gradients
from askvit.threat_models.lp import LpThreatModel

CHECK_STAGE = "audit"
# Keys of `diagnostics`, which are stored in result.json.
GRADIENT_FREE_RAN = "audit ran"
GRADIENT_FREE_FAILED = "audit failed"
GRADIENT_FREE_SUCCEEDED = "audit broke"
UNBOUNDED_RAN = "unbounded ran"
UNBOUNDED_FAILED = "unbounded failed"

LOCAL_ASCENT = HalvingRound(math.inf, 15, initial_step_size=1, resume=True)
SCREENING_SEARCH = Square(queries=55, first_area=0.02, rescale=False)
RESTARTED_ASCENT = HalvingRound(math.inf, 60, relaxation=0.3)
RESTARTED_TARGET_COUNT = 3
FINAL_ASCENT = HalvingRound(math.inf, 40, initial_step_size=0.5, resume=True)
CONFIRMING_SEARCH = Square(queries=150, first_area=0.02, rescale=False)
MIN_GAIN = 0.001  # of a random search, in units of the gradient search's progress on the image
UNBOUNDED_ATTACK = BIM(steps=30, loss="margin")
UNBOUNDED_IMAGE_COUNT = 8


@dataclass(frozen=True)
class CheckPlan:
    local_ascent: HalvingRound = LOCAL_ASCENT
    screening_search: RandomSearch = SCREENING_SEARCH
    restarted_ascent: HalvingRound = RESTARTED_ASCENT
    confirming_search: RandomSearch = CONFIRMING_SEARCH
    min_gain: float = MIN_GAIN


DEFAULT_PLAN = CheckPlan()


def check_gradients(state: AttackState, plan: CheckPlan = DEFAULT_PLAN) -> None:
    use_surrogate_gradients(state)
    black_image = torch.zeros_like(state.images[:1])
    max_distance = state.threat.compute_distance(black_image + 1, black_image)
    check_unbounded(state, replace(state.threat, eps=float(max_distance)))
    with state.record_stage(CHECK_STAGE):
        _check_gradient_free(state, plan)


def check_unbounded(state: AttackState[Any], threat: LpThreatModel) -> None:
    """Under a `threat` that allows any image, informative gradients break every image."""
    images = state.images[:UNBOUNDED_IMAGE_COUNT]
    labels = state.labels[:UNBOUNDED_IMAGE_COUNT]
    unbounded_state = AttackState(
        images,
        labels,
        threat,
        reference_model=state.reference_model,
        search_model=state.search_model,
        generator=state.generator,
    )
    UNBOUNDED_ATTACK.run(unbounded_state)
    state.diagnostics[UNBOUNDED_RAN] += len(images)
    state.diagnostics[UNBOUNDED_FAILED] += int((~unbounded_state.broken).sum())


def _check_gradient_free(state: AttackState, plan: CheckPlan) -> None:
    """At a local maximum of a smooth margin, no random perturbation increases it."""
    search = SuccessiveHalvingSearch(state)
    search.run_warmup(WARMUP_STEPS)
    rows = state.start().rows
    search.ascend_top_targets(rows, 1, plan.local_ascent)
    suspect_rows, broken_count = _find_gains(search, rows, plan.screening_search, plan.min_gain)

    # The short ascent may have stopped below a maximum, so a gain counts only if it recurs after a long one.
    search.ascend_top_targets(suspect_rows, RESTARTED_TARGET_COUNT, plan.restarted_ascent)
    search.ascend_top_targets(suspect_rows, 1, FINAL_ASCENT)
    failed_rows, late_broken_count = _find_gains(search, suspect_rows, plan.confirming_search, plan.min_gain)

    broken_count += late_broken_count
    state.diagnostics[GRADIENT_FREE_RAN] += len(state.images)
    state.diagnostics[GRADIENT_FREE_FAILED] += len(failed_rows) + broken_count
    state.diagnostics[GRADIENT_FREE_SUCCEEDED] += broken_count


def _find_gains(
    search: SuccessiveHalvingSearch, rows: Tensor, random_search: RandomSearch, min_gain: float
) -> tuple[Tensor, int]:
    """Run `random_search` on `rows`. Return the robust rows whose margin it raised, and the count that it broke."""
    state = search.state
    rows = rows[~state.is_successful[rows]]
    min_gain *= compute_gain_tolerance(state)
    required_margins = (search.best_margins + min_gain * search.compute_progress())[rows]
    search.run_random_search(rows, random_search)
    is_broken = state.is_successful[rows]
    return rows[~is_broken & (search.best_margins[rows] > required_margins)], int(is_broken.sum())
