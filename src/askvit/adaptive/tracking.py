"""Follows which tensors depend on a model's input, and intercepts the discrete steps that are applied to them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from askvit.adaptive.bpda import BPDA
from askvit.adaptive.calls import CAST_OPERATIONS, StepKind, TorchCall, get_tensors, is_discrete
from askvit.classifiers.external import trace_converted_copies

# These use no value of any argument but their first; the others are templates for a dtype or a shape.
TEMPLATE_OPERATIONS = CAST_OPERATIONS | {"expand_as", "view_as", "reshape_as"}


@dataclass(frozen=True)
class StepKey:
    """Identifies all the calls of one operation in one module."""

    kind: StepKind
    operation: str
    module: str  # the qualified name; empty for the root


class InputTracker(TorchFunctionMode):
    """Subclasses override the `run_` and `on_` methods. Torch calls inside those are not intercepted."""

    def __init__(self) -> None:
        super().__init__()
        self.is_input_dependent = WeakIdKeyDictionary()
        self.module_names = [""]
        self.bpda_depth = 0

    @contextmanager
    def track(self, model: nn.Module, images: Tensor) -> Iterator[None]:
        """Intercept a forward pass of `model` on `images`."""
        self.is_input_dependent[images] = True
        with ExitStack() as stack:
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter_module, name)))
                stack.enter_context(module.register_forward_hook(self._exit_module, always_call=True))
            with torch.compiler.set_stance("force_eager"), trace_converted_copies(), self:
                yield

    def run_step(self, key: StepKey, call: TorchCall) -> Any:
        """Run a quantizer, comparison, detach or export."""
        return call.run()

    def run_continuous(self, call: TorchCall) -> Any:
        """Run any other call that has an input-dependent argument."""
        return call.run()

    def on_discrete_output(self, key: StepKey, call: TorchCall, output: Any) -> Any:
        """Return the output of a selection or an integer cast, which `run_continuous` computed."""
        return output

    def on_call(self, call: TorchCall) -> TorchCall:
        """Return the call to run. Every call passes through here first, whatever its arguments depend on."""
        return call

    def on_bpda(self, key: StepKey) -> None:
        """A BPDA wrapper starts. Nothing inside it is intercepted."""

    def depends_on_input(self, tensor: Tensor) -> bool:
        # An unknown tensor with a gradient function is from code that cannot be intercepted, such as an extension.
        return bool(self.is_input_dependent.get(tensor, tensor.grad_fn is not None))

    def make_key(self, kind: StepKind, operation: str) -> StepKey:
        return StepKey(kind, operation, self.module_names[-1])

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = TorchCall(function, args, kwargs or {})
        if not self.bpda_depth:
            call = self.on_call(call)
        sources = [tensor for tensor in _get_value_sources(call) if self.depends_on_input(tensor)]
        output = self._dispatch(call, sources) if sources and not self.bpda_depth else call.run()

        written = get_tensors(call.operand if call.name == "__setitem__" else output)
        for tensor in written:
            if sources or tensor not in self.is_input_dependent:
                self.is_input_dependent[tensor] = bool(sources)
            if sources and tensor._base is not None:  # writing to a view changes its base
                self.is_input_dependent[tensor._base] = True
        return output

    def _dispatch(self, call: TorchCall, sources: list[Tensor]) -> Any:
        if all(map(is_discrete, sources)):
            return self.run_continuous(call)
        if call.operation in ("threshold", "hardshrink"):
            return self._run_as_comparison(call)
        if kind := call.get_kind_by_name():
            return self.run_step(self.make_key(kind, call.operation), call)
        output = self.run_continuous(call)
        if kind := call.get_kind_by_output(output):
            return self.on_discrete_output(self.make_key(kind, call.operation), call, output)
        return output

    def _run_as_comparison(self, call: TorchCall) -> Tensor:
        """Expose the comparison inside the two discontinuous activation functions."""
        inputs = call.operand
        if call.operation == "threshold":
            comparison = TorchCall(torch.gt, (inputs, call.get_argument(1, "threshold")), {})
            fill_value = call.get_argument(2, "value")
        else:
            comparison = TorchCall(torch.gt, (inputs.abs(), call.get_argument(1, "lambd", 0.5)), {})
            fill_value = 0.0
        is_kept = self.run_step(self.make_key(StepKind.COMPARISON, call.operation), comparison)
        output: Tensor = self.run_continuous(TorchCall(torch.where, (is_kept, inputs, fill_value), {}))
        is_inplace = call.is_inplace or call.get_argument(3, "inplace")
        return inputs.copy_(output) if is_inplace else output

    def _enter_module(self, name: str, module: nn.Module, inputs: Any) -> None:
        self.module_names.append(name)
        if isinstance(module, BPDA):
            self.on_bpda(self.make_key(StepKind.BPDA, "BPDA"))
            self.bpda_depth += 1

    def _exit_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.module_names.pop()
        self.bpda_depth -= isinstance(module, BPDA)


def _get_value_sources(call: TorchCall) -> list[Tensor]:
    """Return the arguments whose values, and not only their shape or dtype, reach the output."""
    if call.operation.endswith("_like"):
        return []
    if call.operation.startswith("new_"):
        return call.tensors[1:]
    if call.operation in TEMPLATE_OPERATIONS:
        return call.tensors[:1]
    return call.tensors
