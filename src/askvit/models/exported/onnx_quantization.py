"""Rules for ONNX's quantized operators, and those of the com.microsoft domain that onnxruntime's quantizer writes.

A quantized activation is a float tensor that holds integers, so that a straight-through gradient passes its rounding.
Each fused operator becomes its definition: dequantize, compute in float32, quantize.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.models.exported.graph import are_constants
from askvit.models.exported.onnx_operators import Attributes, Rule
from askvit.runtime.gradients import replace_gradient

if TYPE_CHECKING:
    from askvit.models.exported.onnx_conversion import OnnxConverter

CLAMP_MARGIN = 0.01  # in quantization steps: a calibrated extreme, such as a white pixel, keeps its gradient


def convert_quantize(
    converter: OnnxConverter, attributes: Attributes, x: Any, scale: Any, zero_point: Any = None
) -> Any:
    if zero_point is None:
        zero_point = torch.tensor(0, dtype=torch.uint8)
    limits = torch.iinfo(zero_point.dtype)
    axis = attributes.get("axis", 1)
    steps_below = limits.min - CLAMP_MARGIN - zero_point.float()
    steps_above = limits.max + CLAMP_MARGIN - zero_point.float()
    if are_constants(scale) and scale.numel() == 1:  # scalar bounds have a much faster backward pass
        x = converter.call(F.hardtanh, x, float(steps_below * scale), float(steps_above * scale))
    else:
        x = converter.call(_clamp_channels, x, steps_below * scale, steps_above * scale, axis)
    rounded = converter.call(_round_to_grid, x, scale, axis)
    return converter.call(_convert_to_integers, rounded, scale, zero_point, axis)


def convert_dequantize(
    converter: OnnxConverter, attributes: Attributes, x: Any, scale: Any, zero_point: Any = None
) -> Any:
    if converter.graph.get_target(x) is _convert_to_integers:
        rounded, *constants, _ = converter.graph.calls[x].args
        stored_parameters = [converter.graph.get_buffer(constant.name) for constant in constants]
        if zero_point is not None and all(map(torch.equal, stored_parameters, (scale, zero_point), strict=True)):
            return rounded
    return converter.call(_dequantize, x, scale, zero_point, attributes.get("axis", 1), attributes.get("block_size"))


def convert_dynamic_quantize(converter: OnnxConverter, attributes: Attributes, x: Any) -> Any:
    """The copy leaves `x` unquantized. Its range would come from the whole batch, and it is never clamped."""
    return x, torch.tensor(1.0), torch.tensor(0, dtype=torch.uint8)


def convert_integer_product(
    op_type: str, weight_axis: int, converter: OnnxConverter, attributes: Attributes, *operands: Any
) -> Any:
    x, weight, x_zero_point, weight_zero_point = (*operands, None, None)[:4]
    x = convert_dequantize(converter, {}, x, torch.tensor(1.0), x_zero_point)
    weight = convert_dequantize(converter, {"axis": weight_axis}, weight, torch.tensor(1.0), weight_zero_point)
    return converter.convert(op_type, x, weight, **attributes)


def convert_quantized_product(
    op_type: str, weight_axis: int, converter: OnnxConverter, attributes: Attributes, *operands: Any
) -> Any:
    """`operands` are the input and the weight, each with its scale and zero point; the output's two; and a bias."""
    factors = [
        convert_dequantize(converter, {}, *operands[:3]),
        convert_dequantize(converter, {"axis": weight_axis}, *operands[3:6]),
    ]
    if len(operands) > 8 and operands[8] is not None:
        factors.append(operands[8] * operands[1] * operands[4])
    result = converter.convert(op_type, *factors, **attributes)
    return result if operands[6] is None else convert_quantize(converter, {}, result, *operands[6:8])


def convert_quantized_gemm(converter: OnnxConverter, attributes: Attributes, *operands: Any) -> Any:
    bias, output_scale, output_zero_point = (*operands[6:], None, None, None)[:3]
    weight_axis = 0 if attributes.get("transB") else 1
    attributes = attributes | {"beta": attributes.get("alpha", 1.0)}
    reordered_operands = (*operands[:6], output_scale, output_zero_point, bias)
    return convert_quantized_product("Gemm", weight_axis, converter, attributes, *reordered_operands)


def convert_quantized_operator(op_type: str, converter: OnnxConverter, attributes: Attributes, *operands: Any) -> Any:
    """`operands` are each input with its scale and zero point, and then the output's scale and zero point."""
    if attributes.get("channels_last"):
        return NotImplemented
    attributes = {name: value for name, value in attributes.items() if name not in ("channels_last", "opset")}
    output_start = (len(operands) - 1) // 3 * 3
    inputs = [convert_dequantize(converter, {}, *operands[start : start + 3]) for start in range(0, output_start, 3)]
    return convert_quantize(converter, {}, converter.convert(op_type, *inputs, **attributes), *operands[output_start:])


def convert_quantized_concat(converter: OnnxConverter, attributes: Attributes, *operands: Any) -> Any:
    return convert_quantized_operator("Concat", converter, attributes, *operands[2:], *operands[:2])


def _clamp_channels(x: Tensor, lowest: Tensor, highest: Tensor, axis: int) -> Tensor:
    return x.clamp(_broadcast_parameter(lowest, x, axis), _broadcast_parameter(highest, x, axis))


def _round_to_grid(x: Tensor, scale: Tensor, axis: int) -> Tensor:
    scale = _broadcast_parameter(scale, x, axis)
    return replace_gradient((x / scale).round() * scale, x)


def _convert_to_integers(rounded: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    return rounded / _broadcast_parameter(scale, rounded, axis) + _broadcast_parameter(zero_point, rounded, axis)


def _dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int | None) -> Tensor:
    steps = x.float()
    if zero_point is not None:
        steps = steps - _broadcast_parameter(zero_point, x, axis, block_size)
    return steps * _broadcast_parameter(scale, x, axis, block_size)


def _broadcast_parameter(parameter: Tensor, x: Tensor, axis: int, block_size: int | None = None) -> Tensor:
    """`parameter` has one value for the tensor, for each index of `axis`, or for each block along `axis`."""
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if parameter.numel() == 1:
        return parameter.view(())
    return parameter.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


_WRAPPED_OPERATORS = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
QUANTIZATION_RULES: dict[str, Rule] = {
    "QuantizeLinear": convert_quantize,
    "DequantizeLinear": convert_dequantize,
    "DynamicQuantizeLinear": convert_dynamic_quantize,
    "ConvInteger": partial(convert_integer_product, "Conv", 0),
    "MatMulInteger": partial(convert_integer_product, "MatMul", -1),
    "QLinearConv": partial(convert_quantized_product, "Conv", 0),
    "QLinearMatMul": partial(convert_quantized_product, "MatMul", -1),
    "QGemm": convert_quantized_gemm,
    "QLinearConcat": convert_quantized_concat,
    **{f"QLinear{op_type}": partial(convert_quantized_operator, op_type) for op_type in _WRAPPED_OPERATORS},
}
