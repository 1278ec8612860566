"""Builds a `Graph` from the JSON form of an exported program, which torch/_export/serde/schema.py defines.

Names in the file are only ever dictionary keys. Its shape expressions and its guards, which are Python, are ignored.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from askvit.errors import InputError
from askvit.models.exported.graph import (
    Device,
    Graph,
    Operation,
    Value,
    are_constants,
    make_batch_norm,
    make_conv,
    make_linear,
    widen_dtype,
)
from askvit.models.exported.pt2_archive import DTYPES
from askvit.models.exported.pt2_operators import IGNORED_NAMES, SIZE_FUNCTIONS, get_aten_name, resolve_aten_operator

type Record = dict[str, Any]

KEYWORD_ARGUMENT = 2  # a value of ArgumentKind
MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
LAYOUTS = {7: torch.strided}
LITERAL_TYPES = {"as_int": int, "as_float": float, "as_bool": bool, "as_string": str}
UNION_KINDS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
# Their bodies run without the context manager: with gradients, and in float32.
CONTEXT_TARGETS = ("torch.ops.higher_order.wrap_with_set_grad_enabled", "torch.ops.higher_order.wrap_with_autocast")
CONDITIONAL_TARGET = "torch.ops.higher_order.cond"


class Conditional(nn.Module):
    def __init__(self, true_branch: Graph, false_branch: Graph) -> None:
        super().__init__()
        self.true_branch = true_branch
        self.false_branch = false_branch

    def forward(self, predicate: Any, operands: list[Any]) -> Any:
        return self.true_branch(*operands) if predicate else self.false_branch(*operands)


class GraphReader:
    """Appends the nodes of the serialized graph `record` to `graph`."""

    def __init__(self, record: Record, graph: Graph) -> None:
        self.record = record
        self.graph = graph
        self.values: dict[str, Any] = {}

    def read_nodes(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs, given a `Value`, tensor or literal for each of the serialized inputs."""
        for argument, value in zip(self.record["inputs"], inputs, strict=True):
            self._assign_value(argument, value)
        for node in self.record["nodes"]:
            self._read_node(node)
        return [self._read_argument(argument) for argument in self.record["outputs"]]

    def _read_node(self, node: Record) -> None:
        target = node["target"]
        if get_aten_name(target) in IGNORED_NAMES:
            return
        arguments = [self._read_argument(entry["arg"]) for entry in node["inputs"]]
        outputs = node["outputs"]
        if target in CONTEXT_TARGETS:
            body_index = next(index for index, argument in enumerate(arguments) if isinstance(argument, dict))
            result: Any = GraphReader(arguments[body_index], self.graph).read_nodes(arguments[body_index + 1 :])
        elif target == CONDITIONAL_TARGET:
            predicate, *branch_records, operands = arguments
            branches = [_read_branch(record) for record in branch_records]
            result = self.graph.add_call(Conditional(*branches), predicate, operands)
        else:
            result = self._add_operator(node, arguments)
            if len(outputs) == 1:
                result = [result]
        self._assign_items(outputs, result)

    def _add_operator(self, node: Record, arguments: list[Any]) -> Value:
        target = node["target"]
        if target in SIZE_FUNCTIONS:
            return self.graph.add_call(SIZE_FUNCTIONS[target], *arguments)
        function = resolve_aten_operator(target)
        named_arguments = {entry["name"]: argument for entry, argument in zip(node["inputs"], arguments, strict=True)}
        if layer := self._make_layer(node, named_arguments):
            return self.graph.add_call(layer, arguments[0])
        keywords = [entry["name"] for entry in node["inputs"] if entry.get("kind") == KEYWORD_ARGUMENT]
        args = [argument for name, argument in named_arguments.items() if name not in keywords]
        kwargs = {name: named_arguments[name] for name in keywords}
        if not getattr(function, "is_view", False):
            function = Operation(function)
        return self.graph.add_call(function, *args, **kwargs)

    def _make_layer(self, node: Record, arguments: dict[str, Any]) -> nn.Module | None:
        """Return the standard layer that `node` computes, which layer fusion can recognize, or None."""
        name = get_aten_name(node["target"]) or ""
        weight = arguments.get("weight")
        bias = arguments.get("bias")
        if "batch_norm" in name and arguments.get("training") and arguments.get("running_mean") is not None:
            raise InputError(
                "it was exported in training mode, so BatchNorm uses the statistics of each batch. Call eval() on the "
                "model before the export."
            )
        if name == "relu":
            return nn.ReLU()
        if name == "adaptive_avg_pool2d" and arguments["output_size"] == [1, 1]:
            return nn.AdaptiveAvgPool2d(1)
        if not isinstance(weight, Tensor) or not are_constants(bias):
            return None
        if name in ("conv2d", "convolution") and weight.ndim == 4 and not arguments.get("transposed"):
            settings = {key: arguments[key] for key in ("stride", "padding", "dilation", "groups") if key in arguments}
            return make_conv(weight, bias, **settings)
        if name == "linear" and weight.ndim == 2:
            return make_linear(weight, bias)
        if name in ("batch_norm", "_native_batch_norm_legit_no_training") and not arguments.get("training"):
            statistics = (arguments["running_mean"], arguments["running_var"])
            input_name = node["inputs"][0]["arg"]["as_tensor"]["name"]
            if len(self.record["tensor_values"][input_name]["sizes"]) == 4 and are_constants(*statistics):
                layer = make_batch_norm(weight, bias, *statistics, arguments["eps"])
                return layer if len(node["outputs"]) == 1 else nn.Sequential(layer, Operation(_pad_outputs))
        return None

    def _read_argument(self, argument: Record) -> Any:
        ((kind, content),) = argument.items()
        if kind in LITERAL_TYPES:
            return LITERAL_TYPES[kind](content)
        if kind in UNION_KINDS:
            return self._read_argument(content)
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return self.values[content["name"]]
            case "as_name":
                return self.values[content]
            case "as_scalar_type":
                return widen_dtype(DTYPES[content])
            case "as_memory_format":
                return MEMORY_FORMATS[content]
            case "as_layout":
                return LAYOUTS[content]
            case "as_device":
                return Device
            case "as_complex":
                return complex(float(content["real"]), float(content["imag"]))
            case "as_graph":
                return dict(content["graph"])
        if isinstance(content, list) and kind.endswith("s"):  # such as "as_ints", a list of "as_int"
            return [self._read_argument({kind[:-1]: item}) for item in content]
        raise InputError(f"it has an argument of the unsupported type {kind!r}.")

    def _assign_value(self, argument: Record, value: Any) -> None:
        """Bind the names in `argument` to `value`. A literal has no name."""
        ((kind, content),) = argument.items()
        if kind == "as_tensor":
            self.values[content["name"]] = value
        elif kind == "as_name":
            self.values[content] = value
        elif kind in UNION_KINDS:
            self._assign_value(content, value)
        elif isinstance(content, list):
            self._assign_items([{kind[:-1]: item} for item in content], value)

    def _assign_items(self, arguments: list[Record], sequence: Value | list[Any]) -> None:
        for index, argument in enumerate(arguments):
            if isinstance(sequence, Value):
                self._assign_value(argument, self.graph.add_call(operator.getitem, sequence, index))
            else:
                self._assign_value(argument, sequence[index])


def _read_branch(record: Record) -> Graph:
    graph = Graph(len(record["inputs"]))
    graph.set_output(GraphReader(record, graph).read_nodes(graph.inputs))
    return graph


def _pad_outputs(normalized: Tensor) -> tuple[Tensor, None, None]:
    """The decomposed form of BatchNorm also returns two tensors, which are empty in eval mode."""
    return normalized, None, None
