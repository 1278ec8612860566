"""Backward pass differentiable approximation (Athalye, Carlini and Wagner, 2018)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from askvit.errors import InputError
from askvit.runtime.gradients import replace_gradient


class BPDA(nn.Module):
    """Runs a non-differentiable `function` in the forward pass, and differentiates `surrogate` in its place.

    Args:
        function: Takes a detached batch and returns a tensor or a NumPy array.
        surrogate: A differentiable approximation of `function`. By default the identity.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], surrogate: Callable[[Tensor], Tensor] | None = None):
        super().__init__()
        self.function = function
        self.surrogate = surrogate or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            outputs = torch.as_tensor(self.function(inputs.detach().clone())).to(inputs)
        approximation = self.surrogate(inputs)
        if approximation.shape != outputs.shape:
            raise InputError(
                f"BPDA's function returns shape {tuple(outputs.shape)}, but its surrogate returns shape "
                f"{tuple(approximation.shape)}. Pass a surrogate with the same output shape."
            )
        return replace_gradient(outputs, approximation)
