"""The Lp verdict's main search: pruned gradient ascent, continued through the model's discrete steps."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from askvit.adaptive.surrogate import SurrogateModel
from askvit.attacks.gradient.decision_search import DecisionSearch
from askvit.attacks.gradient.expectation_search import run_expectation_search
from askvit.attacks.gradient.successive_halving import HalvingRound, ScreeningRound, SuccessiveHalvingSearch
from askvit.attacks.state import AttackState
from askvit.errors import get_first_line

logger = logging.getLogger(__name__)

# Gaps, gains and errors are all relative to the search's progress on the image.
WARMUP_STEPS = 3
FULL_SCREENING_ROUND = HalvingRound(math.inf, 1)
PREVIOUS_GAIN_FACTOR = 0.75  # a round admits gaps of at least this fraction of the previous round's largest gain
MAX_BF16_ERROR = 0.02  # of the median margin; above it, the search is repeated in full precision
# On a smooth loss, rounds of at least LONG_ROUND_STEPS steps gain at most MAX_SMOOTH_GAIN over the shorter ones.
LONG_ROUND_STEPS = 40
MAX_SMOOTH_GAIN = 0.03
SMALLEST_CALIBRATED_IMAGE = 28 * 28  # values

# Keys of `diagnostics` and `broken_by`, which are stored in result.json.
NON_SMOOTH_LOSS = "rugged"  # the robust images of the shards that exceeded MAX_SMOOTH_GAIN
LATE_SUCCESS = "broken late"  # the images of those shards that only the refinement rounds broke
REPEATED_IN_FP32 = "searched again in fp32"
GRADIENT_STAGE = "gradient search"
ADAPTIVE_STAGE = "adaptive search"


@dataclass(frozen=True)
class SearchPlan:
    screening_round: HalvingRound
    search_rounds: tuple[HalvingRound, ...]
    refinement_rounds: tuple[HalvingRound, ...]  # in full precision
    max_smooth_gain: float = MAX_SMOOTH_GAIN
    fallback: SearchPlan | None = None  # takes over once a round gains more than its max_gap


WIDE_PLAN = SearchPlan(
    FULL_SCREENING_ROUND,
    search_rounds=(
        HalvingRound(0.6, 4),
        HalvingRound(0.2, 15, relaxation=0.25),
        HalvingRound(0.05, 40, restarts=2, relaxation=0.3),
    ),
    refinement_rounds=(
        HalvingRound(0.015, 100, restarts=3, relaxation=0.3),
        HalvingRound(0.01, 50, initial_step_size=0.3, resume=True),
    ),
)
# The wide plan with tighter bounds in the early rounds, which suffice on a smooth loss.
DEFAULT_PLAN = replace(
    WIDE_PLAN,
    screening_round=ScreeningRound(1.1, 1),
    search_rounds=tuple(
        replace(wide_round, max_gap=max_gap)
        for wide_round, max_gap in zip(WIDE_PLAN.search_rounds, (0.35, 0.11, 0.035), strict=True)
    ),
    fallback=WIDE_PLAN,
)


def run_lp_search(state: AttackState, plan: SearchPlan = DEFAULT_PLAN) -> None:
    if state.search_model.is_differentiable:
        with state.record_stage(GRADIENT_STAGE):
            _run_gradient_search(state, plan)
    else:
        state.has_zero_gradient[:] = True
    if any(not step.is_bypassed for step in state.discrete_steps):
        with state.record_stage(ADAPTIVE_STAGE):
            _run_adaptive_search(state, plan)


def _run_gradient_search(state: AttackState, plan: SearchPlan) -> None:
    if state.reference_model.is_stochastic:
        run_expectation_search(state)
        return
    search = SuccessiveHalvingSearch(state)
    search.run_warmup(WARMUP_STEPS)
    search.run_round(plan.screening_round)
    gain = 0.0
    long_round_gain = 0.0
    early_broken_count = 0
    for halving_round in (*plan.search_rounds, *plan.refinement_rounds):
        if halving_round in plan.refinement_rounds and state.search_model.bf16:
            state.search_model = replace(state.search_model, bf16=False)
            if state.start() and search.recompute_margins().median() > MAX_BF16_ERROR:
                state.diagnostics[REPEATED_IN_FP32] += len(state.start())
                _run_gradient_search(state, plan)
                return
        if halving_round == plan.refinement_rounds[0]:
            early_broken_count = int(state.broken.sum())
        max_gap = max(halving_round.max_gap, PREVIOUS_GAIN_FACTOR * gain)
        gain = search.run_round(replace(halving_round, max_gap=max_gap))
        if plan.fallback and gain > halving_round.max_gap and state.start():
            _run_gradient_search(state, plan.fallback)
            return
        if halving_round.steps >= LONG_ROUND_STEPS:
            long_round_gain = max(long_round_gain, gain)
    if long_round_gain > plan.max_smooth_gain * compute_gain_tolerance(state):
        state.diagnostics[NON_SMOOTH_LOSS] = len(state.start())
        state.diagnostics[LATE_SUCCESS] += int(state.broken.sum()) - early_broken_count


def compute_gain_tolerance(state: AttackState) -> float:
    """Return the factor by which the thresholds on gains widen for tiny images.

    There one pixel is a large part of the progress, so even a smooth margin has local maxima of different heights.
    """
    return max(SMALLEST_CALIBRATED_IMAGE / state.images[0].numel(), 1) ** 1.5


def use_surrogate_gradients(state: AttackState[Any]) -> bool:
    """Make `state.search_model` pass gradients through the discrete steps (BPDA). Return whether it was replaced."""
    blocking_steps = [step for step in state.discrete_steps if not step.is_bypassed]
    if all(step.is_decision and step.key.operation != "topk" for step in blocking_steps):
        return False
    surrogate = replace(
        state.reference_model,
        module=SurrogateModel(state.reference_model.module, state.discrete_steps),
        is_differentiable=True,
    )
    try:
        surrogate.compute_gradient(state.images[:1], lambda logits: logits[:, 0])
    except RuntimeError as error:
        # A decision is expected to block gradients, and the decision search handles it.
        level = logging.DEBUG if any(step.is_decision for step in blocking_steps) else logging.WARNING
        logger.log(level, "No surrogate gradient passes through the model's discrete steps: %s", get_first_line(error))
        return False
    state.search_model = surrogate
    return True


def _run_adaptive_search(state: AttackState, plan: SearchPlan) -> None:
    if use_surrogate_gradients(state):
        state.has_zero_gradient[:] = False
        _run_gradient_search(state, plan)
    if any(step.is_decision for step in state.discrete_steps):
        DecisionSearch(state).run()
