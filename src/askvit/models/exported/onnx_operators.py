"""Rules for the ONNX operators that take most of a classifier's time, or that onnx2pytorch converts incorrectly.

A rule takes the converter, the node's attributes and its inputs. It returns the result, or `NotImplemented` to leave
the node to onnx2pytorch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn import functional as F

from askvit.models.exported.graph import Operation, are_constants, make_batch_norm, make_conv, make_linear

if TYPE_CHECKING:
    from askvit.models.exported.onnx_conversion import OnnxConverter

type Attributes = dict[str, Any]
type Rule = Callable[..., Any]

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def make_function_rule(function: Callable[..., Tensor]) -> Rule:
    """Return the rule of an operator that has no attributes."""
    return lambda converter, attributes, *operands: converter.call(Operation(function), *operands)


def convert_constant(converter: OnnxConverter, attributes: Attributes) -> Any:
    return attributes.get("value", NotImplemented)


def convert_cast(converter: OnnxConverter, attributes: Attributes, x: Any) -> Any:
    return converter.call(Tensor.float, x) if attributes["to"] in FLOAT_TYPES else NotImplemented


def convert_conv(converter: OnnxConverter, attributes: Attributes, x: Any, weight: Any, bias: Any = None) -> Any:
    has_explicit_pads = attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not are_constants(weight, bias) or weight.ndim != 4 or not has_explicit_pads:
        return NotImplemented
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    padding = (top, left)
    if padding != (bottom, right):
        x = converter.call(F.pad, x, (left, right, top, bottom))
        padding = (0, 0)
    stride = attributes.get("strides", 1)
    dilation = attributes.get("dilations", 1)
    return converter.call(make_conv(weight, bias, stride, padding, dilation, attributes.get("group", 1)), x)


def convert_batch_norm(converter: OnnxConverter, attributes: Attributes, x: Any, *tensors: Any) -> Any:
    """After a convolution it is the standard layer, which layer fusion recognizes."""
    weight, bias, mean, variance = tensors
    eps = attributes.get("epsilon", 1e-5)
    if attributes.get("training_mode"):  # as in weight standardization; the other outputs are running statistics
        return converter.call(Operation(F.batch_norm), x, None, None, weight, bias, True, 0.0, eps), None, None
    if are_constants(*tensors) and isinstance(converter.graph.get_target(x), nn.Conv2d):
        return converter.call(make_batch_norm(weight, bias, mean, variance, eps), x)
    return converter.call(Operation(F.batch_norm), x, mean, variance, weight, bias, False, 0.0, eps)


def convert_matmul(converter: OnnxConverter, attributes: Attributes, left: Any, right: Any) -> Any:
    if are_constants(right) and right.ndim == 2 and right.is_floating_point():
        return converter.call(make_linear(right.T.contiguous()), left)
    return converter.call(Operation(torch.matmul), left, right)


def convert_gemm(converter: OnnxConverter, attributes: Attributes, left: Any, right: Any, addend: Any = None) -> Any:
    if attributes.get("transA"):
        left = converter.call(torch.t, left)
    if attributes.get("transB"):
        right = converter.call(torch.t, right)
    product = convert_matmul(converter, {}, left, converter.call(torch.mul, right, attributes.get("alpha", 1)))
    if addend is None:
        return product
    return converter.call(torch.add, product, converter.call(torch.mul, addend, attributes.get("beta", 1)))


def convert_layer_norm(converter: OnnxConverter, attributes: Attributes, x: Any, weight: Any, bias: Any = None) -> Any:
    if not are_constants(weight, bias) or attributes.get("axis", -1) != -weight.ndim:
        return NotImplemented
    return converter.call(Operation(F.layer_norm), x, weight.shape, weight, bias, attributes.get("epsilon", 1e-5))


def convert_gelu(converter: OnnxConverter, attributes: Attributes, x: Any) -> Any:
    return converter.call(nn.GELU(attributes.get("approximate", "none")), x)


def convert_transpose(converter: OnnxConverter, attributes: Attributes, x: Any) -> Any:
    return converter.call(torch.permute, x, attributes["perm"]) if "perm" in attributes else NotImplemented


def convert_reshape(converter: OnnxConverter, attributes: Attributes, x: Any, shape: Any) -> Any:
    return converter.call(_reshape_tensor, x, converter.call(Tensor.tolist, shape), attributes.get("allowzero"))


def convert_gather(converter: OnnxConverter, attributes: Attributes, x: Any, indices: Any) -> Any:
    if are_constants(indices) and not indices.ndim:
        return converter.call(torch.select, x, attributes.get("axis", 0), int(indices))
    return converter.call(_gather_slices, x, indices, attributes.get("axis", 0))


def convert_slice(converter: OnnxConverter, attributes: Attributes, x: Any, *operands: Any) -> Any:
    """Before opset 10, the attributes hold what the operands do."""
    bounds = [attributes.get(name) for name in ("starts", "ends", "axes", "steps")]
    for index, operand in enumerate(operands):
        if operand is not None:
            bounds[index] = converter.call(Tensor.tolist, operand)
    return converter.call(_slice_tensor, x, *bounds)


def convert_shape(converter: OnnxConverter, attributes: Attributes, x: Any) -> Any:
    return converter.call(_get_shape, x, attributes.get("start"), attributes.get("end"))


def make_axis_rule(function: Callable[[Tensor, int], Tensor]) -> Rule:
    """Return the rule of Squeeze or Unsqueeze for a single constant axis."""

    def convert_operator(converter: OnnxConverter, attributes: Attributes, x: Any, axes: Any = None) -> Any:
        axes = axes.flatten().tolist() if isinstance(axes, Tensor) else attributes.get("axes", ())
        return converter.call(function, x, axes[0]) if len(axes) == 1 else NotImplemented

    return convert_operator


def _get_shape(x: Tensor, start: int | None, end: int | None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


def _slice_tensor(
    x: Tensor, starts: list[int], ends: list[int], dims: list[int] | None, steps: list[int] | None
) -> Tensor:
    for dim, start, end, step in zip(dims or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True):
        if step < 0:  # torch has no negative steps
            x = x.flip(dim)
            start, end, step = ~start, ~end, -step
        clamped_slice = slice(*slice(start, end, step).indices(x.shape[dim]))  # torch warns about the int64 limits
        x = x[(slice(None),) * (dim % x.ndim) + (clamped_slice,)]
    return x


def _reshape_tensor(x: Tensor, shape: list[int], allows_zero: bool) -> Tensor:
    """Unless `allows_zero`, a size of 0 stands for that of `x`."""
    return x.reshape([size if size or allows_zero else x.shape[dim] for dim, size in enumerate(shape)])


def _gather_slices(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (indices.long(),)]


RULES: dict[str, Rule] = {
    "Add": make_function_rule(torch.add),
    "Sub": make_function_rule(torch.sub),
    "Mul": make_function_rule(torch.mul),
    "Erf": make_function_rule(torch.erf),
    "Sigmoid": make_function_rule(torch.sigmoid),
    "Identity": lambda converter, attributes, x: x,
    "Relu": lambda converter, attributes, x: converter.call(nn.ReLU(), x),
    "Concat": lambda converter, attributes, *parts: converter.call(torch.cat, parts, attributes["axis"]),
    "Squeeze": make_axis_rule(torch.squeeze),
    "Unsqueeze": make_axis_rule(torch.unsqueeze),
    "Slice": convert_slice,
    "Shape": convert_shape,
    "Constant": convert_constant,
    "Cast": convert_cast,
    "Conv": convert_conv,
    "BatchNormalization": convert_batch_norm,
    "MatMul": convert_matmul,
    "Gemm": convert_gemm,
    "LayerNormalization": convert_layer_norm,
    "Gelu": convert_gelu,
    "Transpose": convert_transpose,
    "Reshape": convert_reshape,
    "Gather": convert_gather,
}
