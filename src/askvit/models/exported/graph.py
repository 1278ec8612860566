"""A module that interprets a list of calls. Both file formats are read into it, and no code is generated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


class Value:
    """Refers to an input or to the result of a call."""


@dataclass(frozen=True)
class Constant:
    """Refers to a buffer of the graph."""

    name: str


class Device:
    """As an argument, the class stands for the device of the graph's first input."""


@dataclass(frozen=True)
class Call:
    target: Callable[..., Any] | str  # a function, or the name of a layer, which layer fusion may replace
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    released_values: tuple[Value, ...] = ()  # those that no later call reads


class Operation(nn.Module):
    """A function as a leaf layer, so that its output counts toward the activations that decide the batch size."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Graph(nn.Module):
    """Built with `add_call` and `set_output`. An argument is a `Value`, a tensor, a literal or a list of those."""

    def __init__(self, input_count: int = 1) -> None:
        super().__init__()
        self.inputs = [Value() for _ in range(input_count)]
        self.calls: dict[Value, Call] = {}  # by their results, in execution order
        self.output: Any = None

    def add_call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        """Append a call of the function or layer `target`, and return a reference to its result."""
        result = Value()
        stored_target: Callable[..., Any] | str = target
        if isinstance(target, nn.Module):
            stored_target = f"layer_{len(self.calls)}"
            self.add_module(stored_target, target)
        stored_kwargs = {name: self._store_tensors(argument) for name, argument in kwargs.items()}
        self.calls[result] = Call(stored_target, self._store_tensors(args), stored_kwargs)
        return result

    def get_target(self, value: Any) -> Any:
        """Return the function or layer whose result is `value`, or None if `value` is an input or a constant."""
        if value not in self.calls:
            return None
        target = self.calls[value].target
        return self._modules[target] if isinstance(target, str) else target

    def set_output(self, output: Any, has_side_effects: bool = True) -> None:
        """Finish the graph. Without `has_side_effects`, the calls that `output` does not depend on are removed."""
        self.output = self._store_tensors(output)
        needed_values = find_values(self.output)
        for result, call in reversed(list(self.calls.items())):
            if result not in needed_values and not has_side_effects:
                del self.calls[result]
                continue
            used_values = find_values((result, call.args, tuple(call.kwargs.values())))
            self.calls[result] = replace(call, released_values=tuple(used_values - needed_values))
            needed_values |= used_values

    def forward(self, *inputs: Any) -> Any:
        values: dict[Any, Any] = dict(zip(self.inputs, inputs, strict=True))
        values[Device] = inputs[0].device
        for result, call in self.calls.items():
            kwargs = {name: self._resolve(argument, values) for name, argument in call.kwargs.items()}
            values[result] = self.get_target(result)(*self._resolve(call.args, values), **kwargs)
            for value in call.released_values:
                del values[value]
        return self._resolve(self.output, values)

    def _resolve(self, argument: Any, values: dict[Any, Any]) -> Any:
        if isinstance(argument, Value) or argument is Device:
            return values[argument]
        if isinstance(argument, Constant):
            return self._buffers[argument.name]
        if isinstance(argument, list | tuple):
            return [self._resolve(item, values) for item in argument]
        return argument

    def _store_tensors(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(self._store_tensors(item) for item in argument)
        if not isinstance(argument, Tensor):
            return argument
        name = next((name for name, buffer in self._buffers.items() if buffer is argument), None)
        if name is None:
            name = f"constant_{len(self._buffers)}"
            self.register_buffer(name, argument)
        return Constant(name)


def find_values(argument: Any) -> set[Value]:
    if isinstance(argument, list | tuple):
        return {value for item in argument for value in find_values(item)}
    return {argument} if isinstance(argument, Value) else set()


def are_constants(*arguments: Any) -> bool:
    """Return whether each of `arguments` is a tensor or None, and so can be a layer's weight."""
    return all(argument is None or isinstance(argument, Tensor) for argument in arguments)


def make_conv(
    weight: Tensor, bias: Tensor | None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> nn.Conv2d:
    output_count, group_size, height, width = weight.shape
    layer = nn.Conv2d(
        group_size * groups, output_count, (height, width), stride, padding, dilation, groups, device="meta"
    )
    return _set_parameters(layer, weight, bias)


def make_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    return _set_parameters(nn.Linear(weight.shape[1], weight.shape[0], device="meta"), weight, bias)


def make_batch_norm(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(len(mean), eps).eval()
    layer.running_mean = mean
    layer.running_var = variance
    return _set_parameters(layer, weight, bias)


def _set_parameters[T: nn.Module](layer: T, *tensors: Tensor | None) -> T:
    for name, tensor in zip(("weight", "bias"), tensors, strict=True):
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
    return layer


def widen_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a floating-point type of fewer bits, and otherwise `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
