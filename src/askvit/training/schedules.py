"""Schedules are functions of progress in [0, 1], so that a run can be budgeted in epochs or in minutes."""

import math
from collections.abc import Callable

LR_WARMUP_FRACTION = 0.05
LINEAR_DECAY_FRACTION = 0.6
STEP_INTERVAL_FRACTION = 0.3
STEP_DECAY_FACTOR = 0.1


def _get_linear_factor(progress: float) -> float:
    return max(min(progress / LR_WARMUP_FRACTION, 1, (1 - progress) / LINEAR_DECAY_FRACTION), 0)


def _get_cosine_factor(progress: float) -> float:
    return min(progress / LR_WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)


def _get_step_factor(progress: float) -> float:
    return STEP_DECAY_FACTOR ** math.floor(progress / STEP_INTERVAL_FRACTION)


# Each maps progress to a fraction of the peak learning rate.
LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": _get_linear_factor,
    "cosine": _get_cosine_factor,
    "step": _get_step_factor,
}


def get_eps_fraction(progress: float, warmup: float) -> float:
    """Return the fraction of eps to attack with. Without a warm-up, a network can converge to a constant output."""
    if not warmup:
        return 1
    return min(progress / warmup, 1)


def get_ema_weight(previous_progress: float, progress: float, horizon: float) -> float:
    """Return the weight of one step in an exponential moving average over about the last `horizon` of the run.

    The horizon is at most a quarter of `progress`, so that the initial weights decay out of the average.
    """
    return min((progress - previous_progress) / min(horizon, progress / 4), 1)
