"""Projected gradient ascent: the loop of PGD, of the verdict's searches and of adversarial training."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from askvit.attacks.state import ActiveSet
from askvit.threat_models.base import GradientThreatModel
from askvit.threat_models.lp import normalize_per_sample

RELAXED_STEP_FRACTION = 0.6  # of a cosine schedule's steps, over which a relaxed eps decays to its nominal value


@dataclass(frozen=True)
class AscentStep:
    threat: GradientThreatModel  # the set onto which the step is projected
    size: float | Tensor  # in the unit of eps


def run_projected_ascent(
    active: ActiveSet, schedule: Iterable[AscentStep], compute_direction: Callable[[int], Tensor]
) -> None:
    """Advance `active.x` by one projected step of steepest ascent for each entry of `schedule`.

    The loop causes no host synchronization and draws no random numbers. Without early stopping, as in training:

        active = ActiveSet(x=start, clean=center)
        schedule = [AscentStep(threat, step_size)] * step_count
        run_projected_ascent(active, schedule, lambda _: classifier.compute_gradient(active.x, loss, labels)[1])
        adversarial_images = active.x

    Args:
        active: Holds the iterate `x` and the center of the projection `clean`, both (N, C, H, W). The center need not
            be the clean image: N-FGSM passes its random start. No tensor is modified in place.
        schedule: The threat model and the step size of each step.
        compute_direction: Takes the step index, and returns the gradient (or the momentum) at `active.x`. It may
            remove images from `active`, and then returns the rows of those that remain. The loop ends when none does.
    """
    for step_index, step in enumerate(schedule):
        if not active:
            return
        direction = compute_direction(step_index)
        active.x = step.threat.step(active.x, direction, step.size, active.clean)


def make_cosine_schedule(
    threat: GradientThreatModel, step_count: int, initial_step_size: float, relaxation: float = 0.0
) -> list[AscentStep]:
    """Return steps whose size decays along a cosine from `initial_step_size`, in multiples of eps, toward 0.

    The first step is projected onto a ball of radius `(1 + relaxation) * eps`, which then shrinks linearly to eps.
    """
    schedule = []
    for step_index in range(step_count):
        progress = step_index / step_count
        eps = threat.eps * (1 + relaxation * max(1 - progress / RELAXED_STEP_FRACTION, 0))
        step_size = initial_step_size * threat.eps * (1 + math.cos(math.pi * progress)) / 2
        schedule.append(AscentStep(replace(threat, eps=eps), step_size))
    return schedule


def accumulate_momentum(velocity: Tensor, gradient: Tensor, decay: float, order: float = 2) -> Tensor:
    """Return `decay * velocity` plus `gradient` (N, C, H, W) normalized per sample in the norm of `order`."""
    return normalize_per_sample(gradient, order).add_(velocity, alpha=decay)
