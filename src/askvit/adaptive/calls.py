"""One intercepted torch call, and the kind of discrete step that it is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class StepKind(StrEnum):
    QUANTIZER = "quantizer"  # rounding, or a cast to an integer type
    COMPARISON = "comparison"
    SELECTION = "selection"  # argmax, top-k and any other operation that returns indices
    DETACH = "detach"  # also torch.no_grad
    EXPORT = "export"  # to NumPy or to a Python number
    BPDA = "bpda"  # the user's own wrapper


ROUNDING_OPERATIONS = {"round", "floor", "ceil", "trunc", "fix", "floor_divide", "floordiv"}
CAST_OPERATIONS = {"to", "type", "type_as", "byte", "char", "short", "int", "long", "bool", "float", "double"}
ABOVE_OPERATIONS = {"gt", "ge", "greater", "greater_equal", "sign", "sgn"}
BELOW_OPERATIONS = {"lt", "le", "less", "less_equal", "signbit"}
COMPARISON_OPERATIONS = ABOVE_OPERATIONS | BELOW_OPERATIONS | {"eq", "ne"}
EXPORT_NAMES = {"numpy", "__array__", "__dlpack__", "tolist", "item", "__float__", "__int__", "__bool__"}
DETACH_OPERATIONS = {"detach", "data", "tensor"}
VALIDITY_OPERATIONS = {"isnan", "isinf", "isfinite"}
# For each operation that ranks values: the position of `dim` among its arguments, and its default.
RANKING_DIM_ARGUMENTS = {
    **dict.fromkeys(("argmax", "argmin", "max", "min"), (1, None)),
    **dict.fromkeys(("sort", "argsort"), (1, -1)),
    "topk": (2, -1),
}


def get_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in nested tuples and lists. It runs for every torch call, so it avoids pytree."""
    if isinstance(tree, tuple | list):
        return [tensor for item in tree for tensor in get_tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


@dataclass(frozen=True)
class TorchCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        if name == "__get__":  # a property such as Tensor.data
            return str(self.function.__self__.__name__)  # type: ignore[attr-defined]
        return name.partition(".")[0]  # an exported program calls overloads such as round.default

    @cached_property
    def operation(self) -> str:
        """The name without the underscores of its operator and in-place forms."""
        return self.name.strip("_")

    @property
    def is_inplace(self) -> bool:
        return self.name == f"{self.operation}_"

    @cached_property
    def tensors(self) -> list[Tensor]:
        return get_tensors((*self.args, *self.kwargs.values()))

    @property
    def operand(self) -> Tensor:
        return self.tensors[0]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Self:
        args, kwargs = tree_map_only(Tensor, transform, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def get_argument(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, default)

    def get_kind_by_name(self) -> StepKind | None:
        """Return the kind of a call on floating-point input, where the function alone decides it."""
        if self.name in EXPORT_NAMES:
            return StepKind.EXPORT
        if self.operation in ROUNDING_OPERATIONS or self.kwargs.get("rounding_mode"):
            return StepKind.QUANTIZER
        if self.operation in COMPARISON_OPERATIONS:
            return StepKind.COMPARISON
        if self.operation in DETACH_OPERATIONS:
            return StepKind.DETACH
        return None

    def get_kind_by_output(self, output: Any) -> StepKind | None:
        """Return the kind of any other call on floating-point input."""
        tensors = get_tensors(output)
        if self.operation in VALIDITY_OPERATIONS or not tensors:
            return None
        if any(map(is_discrete, tensors)):
            return StepKind.QUANTIZER if self.operation in CAST_OPERATIONS else StepKind.SELECTION
        return None

    def compute_comparison_margin(self) -> Tensor:
        """Return a continuous value, shaped like the output, that is positive where the comparison holds."""
        difference: Tensor = self.get_argument(0, "input") - self.get_argument(1, "other", 0)
        if self.operation in ABOVE_OPERATIONS:
            return difference
        if self.operation in BELOW_OPERATIONS:
            return -difference
        return difference.abs() if self.operation == "ne" else -difference.abs()

    def get_ranking_dim(self) -> int | None:
        dim: int | None = self.get_argument(RANKING_DIM_ARGUMENTS[self.operation][0], "dim")
        return RANKING_DIM_ARGUMENTS[self.operation][1] if dim is None else dim

    def compute_option_scores(self, kind: StepKind) -> Tensor | None:
        """Return the scores (..., options) of which the call selects the highest, or None if it has none."""
        if kind == StepKind.COMPARISON:
            margin = self.compute_comparison_margin()
            return torch.stack([torch.zeros_like(margin), margin], dim=-1)
        if kind != StepKind.SELECTION or self.operation not in RANKING_DIM_ARGUMENTS:
            return None
        dim = self.get_ranking_dim()
        scores = self.operand.flatten() if dim is None else self.operand.movedim(dim, -1)
        return scores if self._selects_highest() else -scores

    def _selects_highest(self) -> bool:
        if self.operation == "topk":
            return bool(self.get_argument(3, "largest", True))
        if self.operation in ("sort", "argsort"):
            return bool(self.get_argument(2, "descending", False))
        return self.operation in ("argmax", "max")
