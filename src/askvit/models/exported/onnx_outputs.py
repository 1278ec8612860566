"""Finds the logits behind the outputs of an ONNX graph."""

from dataclasses import dataclass

import onnx
from onnx import helper

# These change a tensor's shape or its number format, and nothing else.
FORMAT_OPERATORS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Reshape", "Flatten", "Squeeze")
SOFTMAX_OPERATORS = ("Softmax", "QLinearSoftmax", "ArgMax")
SIGMOID_OPERATORS = ("Sigmoid", "QLinearSigmoid")


@dataclass(frozen=True)
class LogitSource:
    """The input of the softmax, argmax or sigmoid that an output of the file ends in."""

    value_name: str
    op_type: str


def expose_logits(graph: onnx.GraphProto) -> dict[str, LogitSource]:
    """Add the logits behind each output of `graph` as a further output. Return them by the original's name.

    Probabilities underflow, and in 8 or 16 bits most of them are 0, which leaves an attack nothing to increase.
    """
    producers = {name: node for node in graph.node for name in node.output}
    sources = {}
    for output in list(graph.output):
        node = _find_activation(producers, output.name)
        if node is None:
            continue
        source = LogitSource(f"{output.name}/askvit_logits", node.op_type)
        if node.op_type.startswith("QLinear"):
            graph.node.append(helper.make_node("DequantizeLinear", node.input[:3], [source.value_name]))
        else:
            graph.node.append(helper.make_node("Identity", node.input[:1], [source.value_name]))
        graph.output.append(onnx.ValueInfoProto(name=source.value_name))
        sources[output.name] = source
    return sources


def _find_activation(producers: dict[str, onnx.NodeProto], name: str) -> onnx.NodeProto | None:
    """Return the first of the softmax, argmax and sigmoid nodes that the value `name` ends in, or None."""
    activation = None
    for _ in producers:  # bounds the walk, since the graph is not yet known to be acyclic
        node = producers.get(name)
        if node is None or not node.input:
            break
        default_axis = 0 if node.op_type == "ArgMax" else -1
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), default_axis)
        if node.op_type in SOFTMAX_OPERATORS + SIGMOID_OPERATORS and axis != 0:
            activation = node
        elif node.op_type not in FORMAT_OPERATORS:
            break
        name = node.input[0]
    return activation
