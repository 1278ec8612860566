"""Layers that several architectures use. Tokens are (B, N, C), a feature map is (B, C, H, W) and a grid is (H, W)."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from timm.layers import DropPath, Mlp, SEModule
from torch import Tensor, nn
from torch.nn import functional as F

type Grid = tuple[int, int]

INIT_STD = 0.02
REDUCTION_RATIO = 16  # of the hidden layer in SE and SK units
MIN_FUSED_HEAD_WIDTH = 8  # for narrower heads, the CPU's fused attention kernel is slower than matrix products


class Window(NamedTuple):
    """The geometry of a convolution or pooling layer, in the order of `nn.Conv2d`'s arguments."""

    kernel_size: int
    stride: int
    padding: int


def to_tokens(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def to_feature_map(tokens: Tensor, grid: Grid) -> Tensor:
    """Return a channels-last view of `tokens`, without a copy."""
    return tokens.unflatten(1, grid).permute(0, 3, 1, 2)


def get_grid(feature_map: Tensor) -> Grid:
    return feature_map.shape[2], feature_map.shape[3]


def compute_output_grid(grid: Grid, window: Window) -> Grid:
    kernel_size, stride, padding = window
    height, width = ((size + 2 * padding - kernel_size) // stride + 1 for size in grid)
    return height, width


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_count: int,
    *,
    scale: float | None = None,
    gate: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return the multi-head attention (B, N, C) of `query` (B, N, C) over `key` and `value` (B, M, C).

    The logits (B, head_count, N, M) are multiplied by `gate`, and then `bias` is added. The fused kernel is not used
    with a `gate`, which it cannot apply, nor where it is slower: on a CPU, for narrow heads or a `bias` that requires
    a gradient.
    """
    query, key, value = (part.unflatten(2, (head_count, -1)).transpose(1, 2) for part in (query, key, value))
    head_width = query.shape[-1]
    if bias is not None and not torch.is_grad_enabled():
        bias = bias.detach()
    has_trainable_bias = bias is not None and bias.requires_grad
    is_fused_slower = query.is_cpu and (head_width < MIN_FUSED_HEAD_WIDTH or has_trainable_bias)

    if gate is None and not is_fused_slower:
        output = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)
    else:
        logits = (query * (scale or head_width**-0.5)) @ key.mT
        if gate is not None:
            logits = logits * gate
        if bias is not None:
            logits.add_(bias)
        output = logits.softmax(-1) @ value
    return output.transpose(1, 2).flatten(2)


def make_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1, bias: bool = False
) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=bias)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def make_se_unit(width: int, min_hidden_width: int = 1) -> nn.Module:
    """Return a squeeze-and-excitation unit without biases: equations 3 to 5 of the ResNet-SE-ViT paper."""
    return SEModule(width, rd_channels=max(width // REDUCTION_RATIO, min_hidden_width), bias=False)


def make_embedding(*shape: int) -> nn.Parameter:
    """Return a learned class token or position embedding."""
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=INIT_STD))


def init_linear_layers(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=INIT_STD)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def init_conv_layers(network: nn.Module, mode: Literal["fan_in", "fan_out"]) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode=mode)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def get_drop_path_rates(max_rate: float, block_count: int) -> list[float]:
    """Return `block_count` evenly spaced rates from 0 to `max_rate`, inclusive."""
    return [max_rate * index / max(block_count - 1, 1) for index in range(block_count)]


class PooledBatchNorm(nn.BatchNorm1d):
    """BatchNorm on (B, C). A batch of one has no variance, so it uses the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[0] > 1:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class SelectiveKernel(nn.Module):
    """An SK unit on a feature map: equations 1 to 6 of the ASK-ViT paper. With `groups=0` it is depthwise."""

    def __init__(self, width: int, groups: int = 32) -> None:
        super().__init__()
        groups = math.gcd(width, groups or width)
        hidden_width = max(width // REDUCTION_RATIO, 32)  # equation 4
        self.near = make_conv_bn(width, width, 3, groups=groups)
        self.far = make_conv_bn(width, width, 5, groups=groups)
        self.fuse = nn.Sequential(nn.Linear(width, hidden_width, bias=False), PooledBatchNorm(hidden_width), nn.ReLU())
        self.select = nn.Linear(hidden_width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        branch_3x3 = to_tokens(self.near(x)).relu()
        branch_5x5 = to_tokens(self.far(x)).relu()
        channel_means = branch_3x3.mean(1) + branch_5x5.mean(1)  # equations 1 and 2
        descriptor = self.fuse(channel_means)  # equation 3
        branch_logits = self.select(descriptor).unflatten(1, (2, 1, -1))  # (B, 2, 1, C)
        weight_3x3, weight_5x5 = branch_logits.softmax(1).to(branch_3x3.dtype).unbind(1)  # equation 5
        tokens = torch.addcmul(weight_3x3 * branch_3x3, weight_5x5, branch_5x5)  # equation 6
        return to_feature_map(tokens, get_grid(x))


class FeedForward(Mlp):
    """timm's MLP, with the call signature that `Block` uses."""

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        return super().forward(x)


class SelfAttention(nn.Module):
    """Self-attention. If `scaled_token_count` is not 0, RVT's position-aware scaling gates the logits."""

    def __init__(self, width: int, head_count: int, qkv_bias: bool = True, scaled_token_count: int = 0) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)
        self.position_scale = None
        if scaled_token_count:
            self.position_scale = nn.Parameter(torch.zeros(head_count, scaled_token_count, scaled_token_count))

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=2)
        gate = None
        if self.position_scale is not None:
            gate = self.position_scale.sigmoid()
        return self.proj(compute_attention(query, key, value, self.head_count, gate=gate))


class Block(nn.Module):
    """A pre-norm transformer block on tokens. `attention_args` are passed on to `attn`."""

    def __init__(
        self, width: int, attn: nn.Module, mlp: nn.Module, drop_path_rate: float, norm_layer: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.norm1 = norm_layer(width)
        self.attn = attn
        self.norm2 = norm_layer(width)
        self.mlp = mlp
        self.drop_path = DropPath(drop_path_rate)

    def forward_attention(self, x: Tensor, grid: Grid, *attention_args: Tensor) -> Tensor:
        return x + self.drop_path(self.attn(self.norm1(x), grid, *attention_args))

    def forward(self, x: Tensor, grid: Grid, *attention_args: Tensor) -> Tensor:
        x = self.forward_attention(x, grid, *attention_args)
        return x + self.drop_path(self.mlp(self.norm2(x), grid))
