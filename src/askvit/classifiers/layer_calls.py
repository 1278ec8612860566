"""Records the inputs and outputs of a module's leaf layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from askvit.classifiers.external import trace_converted_copies


@dataclass(frozen=True)
class LayerCall:
    layer: nn.Module
    input: Any  # the first positional argument, or None
    output: Tensor


@contextmanager
def record_layer_calls(module: nn.Module) -> Iterator[list[LayerCall]]:
    """Yield a list that receives each call of a leaf layer of `module` that returns a tensor."""
    calls: list[LayerCall] = []

    def record_call(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append(LayerCall(layer, next(iter(inputs), None), output))

    with ExitStack() as hooks, trace_converted_copies():
        for layer in module.modules():
            is_leaf = next(layer.children(), None) is None
            if is_leaf and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(record_call))
        yield calls
