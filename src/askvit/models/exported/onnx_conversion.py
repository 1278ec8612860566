"""Converts an ONNX graph to a float32 `Graph`. Constant subexpressions are evaluated once, here."""

import operator
import warnings
from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.inliner import inline_local_functions
from onnx2pytorch import ConvertModel
from torch import Tensor, nn

from askvit.models.exported.graph import Graph, Value, find_values
from askvit.models.exported.onnx_operators import RULES
from askvit.models.exported.onnx_quantization import QUANTIZATION_RULES

type Operand = Value | Tensor | None  # None is an omitted optional input

STANDARD_DOMAINS = ("", "ai.onnx")
RANDOM_OPERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")


class OnnxConverter:
    """Frequent and quantized operators have rules of their own, and onnx2pytorch converts the others one by one."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.graph = Graph()

    def call(self, target: Callable[..., Any], *args: Any) -> Any:
        """Return `target(*args)` if `args` are constant, and otherwise the `Value` of a new call in the graph."""
        if find_values(args):
            return self.graph.add_call(target, *args)
        return target(*args)

    def convert(self, op_type: str, *operands: Operand, **attributes: Any) -> Any:
        """Return the result of a standard operator that has one output."""
        input_names = [f"input_{index}" for index in range(len(operands))]
        node = helper.make_node(op_type, input_names, ["output"], **attributes)
        return self.convert_node(node, dict(zip(input_names, operands, strict=True)))[0]

    def convert_node(self, node: onnx.NodeProto, values: dict[str, Operand]) -> Sequence[Operand]:
        """Return one result for each output of `node`, whose inputs are among `values`."""
        if rule := RULES.get(node.op_type) or QUANTIZATION_RULES.get(node.op_type):
            attributes = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
            result = rule(self, attributes, *(values[name] if name else None for name in node.input))
            if result is not NotImplemented:
                return result if isinstance(result, tuple) else [result]
        # onnx2pytorch would call any function of torch that an unknown operator is named after.
        if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
            raise NotImplementedError(f"the operator {node.domain}.{node.op_type} has no equivalent in torch")

        operands = {name: values[name] for name in _find_read_names(node) if values.get(name) is not None}
        layer = self._convert_with_library(node, operands)
        variables = [operand for operand in operands.values() if isinstance(operand, Value)]
        if node.op_type in RANDOM_OPERATORS:
            result = self.graph.add_call(layer, *variables)
        else:
            result = self.call(layer, *variables)
        if len(node.output) == 1:
            return [result]
        return [self.call(operator.getitem, result, index) for index in range(len(node.output))]

    def _convert_with_library(self, node: onnx.NodeProto, operands: dict[str, Operand]) -> nn.Module:
        """Return a layer that takes those of `operands` that are not constant."""
        inputs = [onnx.ValueInfoProto(name=name) for name, value in operands.items() if isinstance(value, Value)]
        constants = [
            numpy_helper.from_array(value.numpy(), name)
            for name, value in operands.items()
            if isinstance(value, Tensor)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        model = helper.make_model(
            helper.make_graph([node], node.op_type, inputs, outputs, constants),
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        _rename_values(model.graph, {})
        layer: nn.Module = ConvertModel(model).eval().requires_grad_(False)
        return layer


def convert_onnx_model(model: onnx.ModelProto, input_name: str, output_name: str) -> Graph:
    """Return the part of `model` that computes `output_name`. Any exception means that it cannot be converted."""
    if model.functions:
        model = inline_local_functions(model)
    converter = OnnxConverter(next(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS))
    values: dict[str, Operand] = {tensor.name: _read_tensor(tensor) for tensor in model.graph.initializer}
    values[input_name] = converter.graph.inputs[0]
    with warnings.catch_warnings(action="ignore"):
        for node in _sort_required_nodes(model.graph, output_name):
            values |= zip(node.output, converter.convert_node(node, values), strict=True)
    converter.graph.set_output(values[output_name], has_side_effects=False)
    return converter.graph


def _sort_required_nodes(graph: onnx.GraphProto, output_name: str) -> list[onnx.NodeProto]:
    """Return the nodes that `output_name` depends on, in topological order, which onnxruntime does not require."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    dependencies: dict[int, list[int]] = {}
    pending_indices = [producers[output_name]]
    while pending_indices:
        index = pending_indices.pop()
        if index not in dependencies:
            dependencies[index] = [producers[name] for name in _find_read_names(graph.node[index]) if name in producers]
            pending_indices += dependencies[index]
    return [graph.node[index] for index in TopologicalSorter(dependencies).static_order()]


def _find_read_names(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node`, and those of the nodes in its subgraphs, which may be from the outer scope."""
    names = list(node.input)
    for attribute in node.attribute:
        names += [name for inner_node in attribute.g.node for name in _find_read_names(inner_node)]
    return names


def _rename_values(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    """Give each value a plain name, since onnx2pytorch names its layers and buffers after them."""

    def rename_value(name: str) -> str:
        return name and new_names.setdefault(name, str(len(new_names)))

    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = rename_value(value.name)
    for node in graph.node:
        node.input[:] = [rename_value(name) for name in node.input]
        node.output[:] = [rename_value(name) for name in node.output]
        for attribute in node.attribute:
            _rename_values(attribute.g, new_names)


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _read_tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _read_tensor(tensor: onnx.TensorProto) -> Tensor | None:
    """Floats become float32, and so do the types that NumPy lacks, such as int4. Strings, as in labels, are dropped."""
    array = numpy_helper.to_array(tensor)
    if tensor.data_type == onnx.TensorProto.STRING:
        return None
    if array.dtype.kind not in "biu":
        array = array.astype(np.float32)
    return torch.tensor(array)
