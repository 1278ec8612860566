"""PyramidTNT (Han et al., 2022): outer tokens in four stages, each with a 4 x 4 tile of inner tokens."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn
from torch.nn import functional as F

from askvit.errors import InputError, format_option
from askvit.models.architectures.layers import (
    Block,
    FeedForward,
    Grid,
    compute_attention,
    get_drop_path_rates,
    get_grid,
    init_conv_layers,
    init_linear_layers,
    make_conv_bn,
    make_embedding,
    to_feature_map,
    to_tokens,
)
from askvit.models.architectures.network import ImageSize, Network, register, validate_stages

TILE_SIZE = 4
TOKENS_PER_TILE = TILE_SIZE**2
STEM_STRIDE = 8  # pixels for each outer token of the first stage
TOTAL_STRIDE = 64  # and of the last stage
WIDTH_MULTIPLIERS = (1, 2, 4, 4)  # of each stage's widths and head counts
KV_REDUCTIONS = (4, 2, 1, 1)  # the pooling stride of each stage's keys and values


class ReducedAttention(nn.Module):
    """Attention whose keys and values come from a grid that is average-pooled by `reduction`."""

    def __init__(self, width: int, head_count: int, reduction: int = 1) -> None:
        super().__init__()
        self.head_count = head_count
        self.reduction = reduction
        self.q = nn.Linear(width, width, bias=False)
        self.kv = nn.Linear(width, 2 * width, bias=False)
        self.pooled = None
        if reduction > 1:
            self.pooled = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, grid: Grid, bias: Tensor | None = None) -> Tensor:
        context = x
        if self.pooled is not None:
            pooled_map = F.avg_pool2d(to_feature_map(x, grid), self.reduction)
            context = self.pooled(to_tokens(pooled_map))
        key, value = self.kv(context).chunk(2, dim=2)
        return self.proj(compute_attention(self.q(x), key, value, self.head_count, bias=bias))


class TileNorm(nn.LayerNorm):
    """Normalizes each tile (TOKENS_PER_TILE, C) as one vector."""

    def __init__(self, width: int) -> None:
        super().__init__(TOKENS_PER_TILE * width)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1)).view_as(x)


class OuterBlock(nn.Module):
    """A block on the outer tokens. Unless `inner_width` is 0, the output of a block on the tiles is added first."""

    def __init__(
        self,
        width: int,
        head_count: int,
        reduction: int,
        inner_width: int,
        inner_head_count: int,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.inner = None
        if inner_width:
            inner_attn = ReducedAttention(inner_width, inner_head_count)
            inner_mlp = FeedForward(inner_width, 4 * inner_width)
            self.inner = Block(inner_width, inner_attn, inner_mlp, drop_path_rate, TileNorm)
            tile_width = TOKENS_PER_TILE * inner_width
            self.lift = nn.Sequential(
                nn.LayerNorm(tile_width), nn.Linear(tile_width, width, bias=False), nn.LayerNorm(width)
            )
        attn = ReducedAttention(width, head_count, reduction)
        mlp = FeedForward(width, 4 * width)
        self.outer = Block(width, attn, mlp, drop_path_rate, nn.LayerNorm)

    def forward(self, tiles: Tensor, tokens: Tensor, grid: Grid, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated `tiles` (B * N, TOKENS_PER_TILE, inner_width) and outer `tokens` (B, N, width)."""
        if self.inner is not None:
            tiles = self.inner(tiles, (TILE_SIZE, TILE_SIZE))
            tokens = tokens + self.lift(tiles.reshape(tokens.shape[0], tokens.shape[1], -1))
        return tiles, self.outer(tokens, grid, bias)


class Merge(nn.Module):
    """Halves the grid of the tokens, and changes their width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels)
        self.conv = nn.Conv2d(in_channels, out_channels, 3, 2, 1)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        return to_tokens(self.conv(to_feature_map(self.norm(tokens), grid)))


def _make_stem_layer(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return nn.Sequential(make_conv_bn(in_channels, out_channels, 3, stride, bias=True), nn.ReLU(inplace=True))


def _split_tiles(feature_map: Tensor) -> Tensor:
    """Return the N tiles of each feature map, as (B * N, TOKENS_PER_TILE, C)."""
    batch_size, channel_count, height, width = feature_map.shape
    shape = (batch_size, height // TILE_SIZE, TILE_SIZE, width // TILE_SIZE, TILE_SIZE, channel_count)
    return to_tokens(feature_map).reshape(shape).transpose(2, 3).reshape(-1, TOKENS_PER_TILE, channel_count)


def _group_tiles(tiles: Tensor, grid: Grid) -> Tensor:
    """Join each 2 x 2 group of `tiles` into one grid of tokens, as (B * N / 4, 4 * TOKENS_PER_TILE, C)."""
    channel_count = tiles.shape[-1]
    groups = tiles.reshape(-1, grid[0] // 2, 2, grid[1] // 2, 2, TILE_SIZE, TILE_SIZE, channel_count)
    return groups.permute(0, 1, 3, 2, 5, 4, 6, 7).reshape(-1, 4 * TOKENS_PER_TILE, channel_count)


class PyramidTnt(Network):
    MEAN = (0.5, 0.5, 0.5)
    STD = (0.5, 0.5, 0.5)

    def __init__(
        self,
        *,
        width: int,
        heads: int,
        inner_heads: int,
        depths: Sequence[int],
        img_size: ImageSize = 256,
        in_chans: int = 3,
        num_classes: int = 1000,
        drop_path_rate: float = 0.1,
    ) -> None:
        widths = [width * multiplier for multiplier in WIDTH_MULTIPLIERS]
        head_counts = [heads * multiplier for multiplier in WIDTH_MULTIPLIERS]
        validate_stages(widths=widths, depths=depths, heads=head_counts)
        super().__init__(img_size, in_chans, num_classes, widths[-1])
        image_height, image_width = to_2tuple(img_size)
        if image_height % TOTAL_STRIDE or image_width % TOTAL_STRIDE:
            raise InputError(
                f"PyramidTNT needs a height and width that are multiples of {TOTAL_STRIDE}, got {img_size=}. Set "
                f"{format_option('image_size')}."
            )
        inner_width = width // TOKENS_PER_TILE
        token_count = image_height * image_width // STEM_STRIDE**2

        self.shared_stem = _make_stem_layer(in_chans, 2 * inner_width, stride=2)
        self.inner_stem = _make_stem_layer(2 * inner_width, inner_width, stride=1)
        self.outer_stem = nn.Sequential(
            _make_stem_layer(2 * inner_width, 4 * inner_width, stride=2),
            _make_stem_layer(4 * inner_width, 8 * inner_width, stride=2),
            _make_stem_layer(8 * inner_width, width, stride=1),
        )
        self.inner_pos = make_embedding(1, TOKENS_PER_TILE, inner_width)
        self.outer_pos = make_embedding(1, token_count, width)

        drop_path_rates = iter(get_drop_path_rates(drop_path_rate, sum(depths)))
        self.stages = nn.ModuleList()
        self.biases = nn.ParameterList()
        for stage_index, depth in enumerate(depths):
            multiplier = WIDTH_MULTIPLIERS[stage_index]
            reduction = KV_REDUCTIONS[stage_index]
            inner_block_count = 2 if depth > 6 else 1
            blocks = nn.ModuleList()
            for block_index in range(depth):
                block = OuterBlock(
                    widths[stage_index],
                    head_counts[stage_index],
                    reduction,
                    inner_width=inner_width * multiplier if block_index < inner_block_count else 0,
                    inner_head_count=inner_heads * multiplier,
                    drop_path_rate=next(drop_path_rates),
                )
                blocks.append(block)
            self.stages.append(blocks)
            query_count = token_count // 4**stage_index
            key_count = query_count // reduction**2
            self.biases.append(torch.randn(1, head_counts[stage_index], query_count, key_count))

        inner_widths = [stage_width // TOKENS_PER_TILE for stage_width in widths]
        self.inner_merges = nn.ModuleList(Merge(*channels) for channels in pairwise(inner_widths))
        self.outer_merges = nn.ModuleList(Merge(*channels) for channels in pairwise(widths))
        self.norm = nn.LayerNorm(widths[-1])
        init_linear_layers(self)
        init_conv_layers(self, "fan_out")

    def features(self, x: Tensor) -> Tensor:
        shared_map = self.shared_stem(x)
        outer_map = self.outer_stem(shared_map)
        grid = get_grid(outer_map)
        tokens = to_tokens(outer_map) + self.outer_pos
        tiles = _split_tiles(self.inner_stem(shared_map)) + self.inner_pos
        for stage_index, blocks in enumerate(self.stages):
            if stage_index > 0:
                tiles = self.inner_merges[stage_index - 1](_group_tiles(tiles, grid), (2 * TILE_SIZE, 2 * TILE_SIZE))
                tokens = self.outer_merges[stage_index - 1](tokens, grid)
                grid = (grid[0] // 2, grid[1] // 2)
            for block in blocks.children():
                tiles, tokens = block(tiles, tokens, grid, self.biases[stage_index])
        return tokens

    def pool(self, features: Tensor) -> Tensor:
        return self.norm(features).mean(1)


register(
    PyramidTnt,
    {
        "pyramid_tnt_ti": {"width": 80, "heads": 2, "inner_heads": 1, "depths": (2, 6, 3, 2), "img_size": 192},
        "pyramid_tnt_s": {"width": 128, "heads": 4, "inner_heads": 2, "depths": (2, 8, 4, 2)},
        "pyramid_tnt_m": {"width": 192, "heads": 4, "inner_heads": 2, "depths": (2, 8, 6, 2)},
        "pyramid_tnt_b": {"width": 256, "heads": 4, "inner_heads": 2, "depths": (2, 10, 6, 2)},
    },
)
