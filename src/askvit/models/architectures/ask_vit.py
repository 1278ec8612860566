"""ASK-ViT and its backbone RVT. docs/ask-vit.md maps the paper to this file."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from askvit.errors import InputError, require_choice
from askvit.models.architectures.layers import (
    Block,
    FeedForward,
    Grid,
    SelectiveKernel,
    SelfAttention,
    Window,
    compute_output_grid,
    get_grid,
    make_conv_bn,
    make_se_unit,
    to_feature_map,
    to_tokens,
)
from askvit.models.architectures.network import ImageSize, Network, Switches, register, rename_keys, validate_stages

make_layer_norm = partial(nn.LayerNorm, eps=1e-6)

# For each patch size, the strides of the stem's convolution, max-pooling and token embedding. Weight shapes are equal.
STEM_STRIDES = {16: (2, 2, 4), 8: (2, 2, 2), 4: (2, 1, 2), 2: (1, 1, 2)}
STEM_WIDTH = 32
MIN_GRID_SIZE = 7  # the default patch size is the largest that leaves this many tokens on the shorter side
MIN_SE_HIDDEN_WIDTH = 8
DOWNSAMPLING_WINDOW = Window(3, 2, 1)  # between stages

# From the keys of official RVT checkpoints to askvit's.
RVT_KEY_RULES = (
    (r"^patch_embed\.proj\.0", "stem.conv"),
    (r"^patch_embed\.proj\.1", "stem.bn"),
    (r"^patch_embed\.proj\.3", "stem.embed"),
    (r"^transformers\.(\d)\.blocks", r"stages.\1"),
    (r"^pools\.(\d)\.conv", r"pools.\1"),
    (r"att_mask$", "position_scale"),
)
# For `ConvFeedForward` only; `FeedForward` keeps fc1 and fc2.
RVT_CONV_FFN_KEY_RULES = (
    (r"mlp\.fc1", "mlp.expand.0"),
    (r"mlp\.bn1", "mlp.expand.1"),
    (r"mlp\.dwconv", "mlp.depthwise.0"),
    (r"mlp\.bn2", "mlp.depthwise.1"),
    (r"mlp\.fc2", "mlp.reduce.0"),
    (r"mlp\.bn3", "mlp.reduce.1"),
)


class Stem(nn.Module):
    """Convolution, squeeze-and-excitation, then the convolutional token embedding. `grid` is the output's."""

    def __init__(
        self, in_channels: int, width: int, image_size: Grid, patch_size: int, has_se: bool, is_light: bool
    ) -> None:
        super().__init__()
        conv_stride, pool_stride, embed_stride = STEM_STRIDES[patch_size]
        if is_light:
            conv_window = Window(3, conv_stride, 1)
        else:
            conv_window = Window(7, conv_stride, padding=2 if patch_size == 16 else 3)
        pool_window = Window(3, pool_stride, 1)
        embed_window = Window(4, embed_stride, padding=0 if embed_stride == 4 else 1)

        self.conv = nn.Conv2d(in_channels, STEM_WIDTH, *conv_window)
        self.bn = nn.BatchNorm2d(STEM_WIDTH)
        self.act = nn.GELU() if is_light else nn.Identity()
        self.pool = nn.Identity() if is_light and pool_stride == 1 else nn.MaxPool2d(*pool_window)
        self.se = make_se_unit(STEM_WIDTH, MIN_SE_HIDDEN_WIDTH) if has_se else nn.Identity()
        self.embed = nn.Conv2d(STEM_WIDTH, width, *embed_window)

        self.grid = image_size
        for window in (conv_window, pool_window, embed_window):
            self.grid = compute_output_grid(self.grid, window)
        if min(self.grid) < 1:
            raise InputError(f"img_size={image_size} is too small for {patch_size=}.")

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn(self.conv(x)))
        x = self.se(self.pool(x))
        return self.embed(x)


class ConvFeedForward(nn.Module):
    """RVT's feed-forward network, with a depthwise convolution between its two pointwise ones."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.expand = make_conv_bn(width, hidden_width, 1, bias=True)
        self.depthwise = make_conv_bn(hidden_width, hidden_width, 3, groups=hidden_width, bias=True)
        self.reduce = make_conv_bn(hidden_width, width, 1, bias=True)
        self.act = nn.GELU()

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        x = self.act(self.expand(to_feature_map(x, grid)))
        x = self.act(self.depthwise(x))
        return to_tokens(self.reduce(x))


class Mixer(nn.Module):
    """Applies an SE or SK unit to tokens, and scales its output by a per-channel `gain`."""

    def __init__(self, unit: nn.Module, width: int) -> None:
        super().__init__()
        self.unit = unit
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        return self.gain * to_tokens(self.unit(to_feature_map(x, grid)))


class MixerBlock(Block):
    """A block with a `mixer` before, after or parallel to its attention, as `placement` selects."""

    def __init__(
        self, width: int, attn: nn.Module, mlp: nn.Module, drop_path_rate: float, mixer: Mixer, placement: str
    ) -> None:
        super().__init__(width, attn, mlp, drop_path_rate, make_layer_norm)
        self.mixer = mixer
        self.placement = placement

    def forward_attention(self, x: Tensor, grid: Grid, *attention_args: Tensor) -> Tensor:
        if self.placement == "after":
            x = super().forward_attention(x, grid)
            return x + self.drop_path(self.mixer(x, grid))
        normalized = self.norm1(x)
        mixer_output = self.mixer(normalized, grid)
        if self.placement == "before":
            return x + self.drop_path(self.attn(normalized + mixer_output, grid))
        return x + self.drop_path(self.attn(normalized, grid) + mixer_output)


def _get_default_patch_size(image_size: Grid) -> int:
    valid_sizes = [patch_size for patch_size in STEM_STRIDES if min(image_size) >= MIN_GRID_SIZE * patch_size]
    return max(valid_sizes, default=min(STEM_STRIDES))


def _is_missing_in_rvt(key: str) -> bool:
    return ".mixer." in key or ".se." in key


class AskVit(Network):
    """docs/ask-vit.md describes the switches."""

    def __init__(
        self,
        *,
        widths: Sequence[int],
        depths: Sequence[int],
        heads: Sequence[int],
        img_size: ImageSize = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        mixer: str = "sk",
        placement: str = "before",
        se_stem: bool = True,
        sk_groups: int = 32,
        scaled_blocks: int = 0,
        patch_size: int | None = None,
        light_stem: bool = False,
        conv_ffn: bool = True,
        mlp_ratio: float = 4,
        drop_path_rate: float = 0.1,
    ) -> None:
        validate_stages(widths=widths, depths=depths, heads=heads)
        super().__init__(img_size, in_chans, num_classes, widths[-1])
        image_size = to_2tuple(img_size)
        patch_size = patch_size or _get_default_patch_size(image_size)
        require_choice("mixer", mixer, ("sk", "se", "none"))
        require_choice("placement", placement, ("before", "after", "parallel"))
        require_choice("patch_size", patch_size, STEM_STRIDES)
        self.conv_ffn = conv_ffn
        mlp_layer = ConvFeedForward if conv_ffn else FeedForward

        def make_block(block_index: int, width: int, head_count: int, grid: Grid) -> Block:
            scaled_token_count = grid[0] * grid[1] if block_index < scaled_blocks else 0
            attn = SelfAttention(width, head_count, scaled_token_count=scaled_token_count)
            mlp = mlp_layer(width, int(width * mlp_ratio))
            rate = drop_path_rate * block_index / sum(depths)
            if mixer == "none":
                return Block(width, attn, mlp, rate, make_layer_norm)
            unit = SelectiveKernel(width, sk_groups) if mixer == "sk" else make_se_unit(width, MIN_SE_HIDDEN_WIDTH)
            return MixerBlock(width, attn, mlp, rate, Mixer(unit, width), placement)

        self.stem = Stem(in_chans, widths[0], image_size, patch_size, se_stem, light_stem)
        self.stages = nn.ModuleList()
        grid = self.stem.grid
        first_block_index = 0
        for width, depth, head_count in zip(widths, depths, heads, strict=True):
            block_indices = range(first_block_index, first_block_index + depth)
            self.stages.append(nn.ModuleList(make_block(index, width, head_count, grid) for index in block_indices))
            first_block_index += depth
            grid = compute_output_grid(grid, DOWNSAMPLING_WINDOW)
        self.pools = nn.ModuleList()
        for in_channels, out_channels in pairwise(widths):
            groups = math.gcd(in_channels, out_channels)
            self.pools.append(nn.Conv2d(in_channels, out_channels, *DOWNSAMPLING_WINDOW, groups=groups))
        self.norm = make_layer_norm(widths[-1])

    def features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for stage_index, blocks in enumerate(self.stages):
            if stage_index > 0:
                x = self.pools[stage_index - 1](x)
            grid = get_grid(x)
            tokens = to_tokens(x)
            for block in blocks.children():
                tokens = block(tokens, grid)
            x = to_feature_map(tokens, grid)
        return tokens

    def pool(self, features: Tensor) -> Tensor:
        return self.norm(features.mean(1))

    def convert_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert an RVT state dict. The units that RVT lacks are initialized so that the logits stay the same."""
        state = rename_keys(state, RVT_KEY_RULES)
        if self.conv_ffn:
            state = rename_keys(state, RVT_CONV_FFN_KEY_RULES)
        if any(map(_is_missing_in_rvt, state)):
            return state

        added_state = {key: value for key, value in self.state_dict().items() if _is_missing_in_rvt(key)}
        for key, value in added_state.items():
            if key.endswith(("gain", "stem.se.fc2.weight")):
                added_state[key] = torch.zeros_like(value)
        if "stem.se.fc2.weight" in added_state and "stem.embed.weight" in state:
            added_state["stem.embed.weight"] = 2 * state["stem.embed.weight"]  # the SE gate is sigmoid(0) = 1/2
        return state | added_state


NANO_CONFIG: Switches = {
    "widths": (64, 192),
    "depths": (1, 3),
    "heads": (2, 6),
    "img_size": 32,
    "mlp_ratio": 2,
    "num_classes": 10,
    "light_stem": True,
    "sk_groups": 0,
    "drop_path_rate": 0.0,
}
TINY_CONFIG: Switches = {"widths": (192, 384), "depths": (10, 2), "heads": (6, 12)}
SMALL_CONFIG: Switches = {"widths": (384,), "depths": (12,), "heads": (6,)}
BASE_CONFIG: Switches = {"widths": (768,), "depths": (12,), "heads": (12,), "conv_ffn": False}
SIZE_CONFIGS: dict[str, Switches] = {
    "tiny": TINY_CONFIG,
    "small": SMALL_CONFIG,
    "base": BASE_CONFIG,
    "tiny_plus": TINY_CONFIG | {"scaled_blocks": 10},
    "small_plus": SMALL_CONFIG | {"scaled_blocks": 5},
    "base_plus": BASE_CONFIG | {"scaled_blocks": 5},
}
RVT_SWITCHES: Switches = {"mixer": "none", "se_stem": False}

register(AskVit, {"ask_vit_nano": NANO_CONFIG})
register(AskVit, {f"ask_vit_{size}": config for size, config in SIZE_CONFIGS.items()})
register(AskVit, {f"rvt_{size}": config | RVT_SWITCHES for size, config in SIZE_CONFIGS.items()})
