"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def perturb_weights(parameters: Sequence[Tensor], relative_size: float) -> Iterator[None]:
    """Within the block, move each matrix or convolution along its `.grad` by `relative_size` times its norm.

    The weights are restored from copies, since subtracting the perturbation would round, and would keep a NaN.
    """
    backups = []
    with torch.no_grad():
        for parameter in parameters:
            if parameter.ndim > 1 and parameter.grad is not None:
                backups.append((parameter, parameter.clone()))
                scale = relative_size * parameter.norm() / parameter.grad.norm().clamp_min(1e-20)
                parameter.addcmul_(parameter.grad, scale)
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, backup in backups:
                parameter.copy_(backup)
