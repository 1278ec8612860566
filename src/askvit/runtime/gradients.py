"""Surrogate gradients for values that are computed without one."""

from torch import Tensor


def replace_gradient(values: Tensor, surrogate: Tensor) -> Tensor:
    """Return a tensor with exactly the entries of `values` and the gradient of `surrogate`."""
    return values.detach() + (surrogate - surrogate.detach())
