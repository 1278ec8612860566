"""Equivalent replacements for the CPU kernels that are slow in bf16 or on channels-last feature maps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MAX_ATTENTION_LOGITS = 2**20  # for one head; above this, the memory that the fused kernel saves matters more
BF16_VECTOR_WIDTH = 32  # a bf16 softmax over fewer values is not vectorized


class CpuKernelOverrides(TorchFunctionMode):
    """Redirects attention, depthwise convolution, GELU and global pooling to faster equivalents."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3 and torch.is_autocast_enabled("cpu"):
            return _compute_attention(*args, **kwargs)
        if function is F.conv2d and _is_depthwise(args):
            return _compute_depthwise_conv(*args)
        if function is F.gelu and _has_channels_last_input(args):  # oneDNN accepts only contiguous tensors
            return F.gelu(args[0].permute(0, 2, 3, 1), *args[1:], **kwargs).permute(0, 3, 1, 2)
        if function is Tensor.mean and _has_channels_last_input(args) and _is_spatial_mean(args, kwargs):
            return global_avg_pool(args[0])
        return function(*args, **kwargs)


def global_avg_pool(features: Tensor) -> Tensor:
    """Pool (N, C, H, W) to (N, C, 1, 1) with a channels-last gradient. torch's is not, which slows earlier layers."""
    return features.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None]


def _has_channels_last_input(args: Any) -> bool:
    return bool(args) and args[0].is_contiguous(memory_format=torch.channels_last)


def _is_spatial_mean(args: Any, kwargs: dict[str, Any]) -> bool:
    return args[1:] == ((2, 3),) and kwargs == {"keepdim": True}


def _is_depthwise(args: Any) -> bool:
    if len(args) != 7:  # nn.Conv2d passes all seven arguments by position
        return False
    _, weight, *_, groups = args
    return groups > 1 and weight.shape[1] == 1


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **options: Any) -> Tensor:
    """Compute attention with explicit matrix products, unless it is large or has a mask, dropout or other option."""
    has_options = any(isinstance(option, Tensor) or option for option in options.values())
    if has_options or query.shape[-2] * key.shape[-2] > MAX_ATTENTION_LOGITS:
        return F.scaled_dot_product_attention(query, key, value, scale=scale, **options)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    logits = (query * scale) @ key.mT
    dtype = logits.dtype
    if key.shape[-2] < BF16_VECTOR_WIDTH:
        logits = logits.float()
    return logits.softmax(-1).to(dtype) @ value


def _compute_depthwise_conv(
    features: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Convolve in fp32 if there is a stride, or a trainable kernel larger than 3.

    The weight gradient is several times slower on a feature map that is smaller than such a kernel, so that feature
    map is padded first.
    """
    kernel_size = weight.shape[-1]
    trains_large_kernel = kernel_size > 3 and weight.requires_grad
    if trains_large_kernel and features.shape[-1] < kernel_size and isinstance(padding, tuple) and len(padding) == 2:
        features = F.pad(features, (padding[1], padding[1], padding[0], padding[0]))
        padding = 0
    is_slow_in_bf16 = trains_large_kernel or stride not in (1, (1, 1))
    if is_slow_in_bf16 and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(features.to(weight.dtype), weight, bias, stride, padding, dilation, groups).bfloat16()
    return F.conv2d(features, weight, bias, stride, padding, dilation, groups)
