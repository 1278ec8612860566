"""Modules that run outside torch, and have a converted copy for gradients, tracing and search."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from askvit.runtime.gradients import replace_gradient

is_tracing = ContextVar("is_tracing", default=False)


class ExternalModule(nn.Module):
    """Returns the outputs of another runtime, with the gradient of `converted`.

    Attributes:
        converted: The same function in torch, or None if there is none.
        is_exact: Whether `converted` differs by float32 rounding only, so that a search needs no other outputs.
        skips_runtime: Whether `converted` runs alone. It is set only on the copy that attacks search on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.converted: nn.Module | None = None
        self.is_exact = False
        self.skips_runtime = False

    def run_runtime(self, inputs: Tensor) -> Tensor:
        """Return the runtime's outputs for the detached `inputs`, on their device and in their dtype."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        if self.converted is not None and (self.skips_runtime or is_tracing.get()):
            converted_outputs: Tensor = self.converted(inputs)
            return converted_outputs
        with torch._C.DisableTorchFunction():  # the transfer to the runtime is not a discrete step of the model
            outputs = self.run_runtime(inputs.detach())
        if self.converted is None or not (torch.is_grad_enabled() and inputs.requires_grad):
            return outputs
        return replace_gradient(outputs, self.converted(inputs))


def find_external_modules(module: nn.Module) -> list[ExternalModule]:
    return [submodule for submodule in module.modules() if isinstance(submodule, ExternalModule)]


@contextmanager
def trace_converted_copies() -> Iterator[None]:
    """Make every `ExternalModule` run its converted copy alone, whose layers and operations can be intercepted."""
    token = is_tracing.set(True)
    try:
        yield
    finally:
        is_tracing.reset(token)
