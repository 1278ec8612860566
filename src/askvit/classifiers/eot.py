"""Expectation over transformation (EOT): the mean output of a stochastic model."""

from collections.abc import Callable

import torch
from torch import Tensor

EOT_SAMPLES = 20  # as in AutoAttack's version "rand"
REPEAT_COUNT = 2
REPEAT_TOLERANCE = 1e-4  # relative; smaller differences come from nondeterministic kernels


def is_stochastic(compute_logits: Callable[[Tensor], Tensor], images: Tensor, first_logits: Tensor) -> bool:
    """Return whether repeated calls on `images` give other logits than `first_logits`."""
    repeated_logits = [compute_logits(images) for _ in range(REPEAT_COUNT)]
    tolerance = REPEAT_TOLERANCE * first_logits.norm()
    return any((logits - first_logits).norm() > tolerance for logits in repeated_logits)


def compute_mean_logits(sample_logits: Callable[[Tensor], Tensor], images: Tensor, sample_count: int) -> Tensor:
    """Return the mean of `sample_count` calls of `sample_logits(images)`. It is differentiable."""
    if sample_count == 1:
        return sample_logits(images)
    return torch.stack([sample_logits(images) for _ in range(sample_count)]).mean(0)
