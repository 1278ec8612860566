"""ResNet-SE-ViT and its backbone CvT. docs/resnet-se-vit.md maps the paper to this file."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from timm.layers import QuickGELU, to_2tuple
from torch import Tensor, nn

from askvit.errors import require_choice
from askvit.models.architectures.layers import (
    Block,
    FeedForward,
    Grid,
    Window,
    compute_attention,
    compute_output_grid,
    get_drop_path_rates,
    get_grid,
    init_linear_layers,
    make_conv_bn,
    make_embedding,
    make_se_unit,
    to_feature_map,
    to_tokens,
)
from askvit.models.architectures.network import ImageSize, Network, Switches, register, rename_keys, validate_stages

DOWNSAMPLING_WINDOW = Window(3, 2, 1)  # the token embedding of every stage but the first

# From the keys of official CvT checkpoints to askvit's.
CVT_KEY_RULES = (
    (r"^stage(\d)\.", r"stages.\1."),
    (r"patch_embed\.proj", "embed"),
    (r"patch_embed\.norm", "norm"),
    (r"conv_proj_(\w)\.conv", r"spatial.\1.0"),
    (r"conv_proj_(\w)\.bn", r"spatial.\1.1"),
    (r"proj_([qkv])\.", r"linear.\1."),
)


def _make_downsampling(stride: int) -> nn.Module:
    """Return a layer without parameters whose output has the grid of a 3 x 3 convolution with `stride`."""
    if stride > 1:
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    return nn.Identity()


class ResidualProjection(nn.Module):
    """A full-width residual bottleneck on a feature map, gated by an SE unit if `has_se`."""

    def __init__(self, width: int, stride: int, has_se: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            make_conv_bn(width, width, 1),
            nn.ReLU(inplace=True),
            make_conv_bn(width, width, 3, stride),
            nn.ReLU(inplace=True),
            make_conv_bn(width, width, 1),
        )
        self.se = make_se_unit(width) if has_se else nn.Identity()
        self.shortcut = _make_downsampling(stride)
        self.act = nn.ReLU(inplace=True)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.shortcut(x) + self.se(self.body(x))
        return self.bn(self.act(x))


# Each factory takes a width and a stride.
PROJECTIONS: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet-se": partial(ResidualProjection, has_se=True),
    "resnet": partial(ResidualProjection, has_se=False),
    "se": lambda width, stride: nn.Sequential(make_se_unit(width), _make_downsampling(stride)),
    "depthwise": lambda width, stride: make_conv_bn(width, width, 3, stride, groups=width),
}


class ProjectedAttention(nn.Module):
    """Attention with a spatial projection before each of its three linear ones. A class token bypasses those."""

    def __init__(self, width: int, head_count: int, projection: str, kv_stride: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.scale = width**-0.5  # CvT scales by the total width, not by the width of a head
        strides = {"q": 1, "k": kv_stride, "v": kv_stride}
        self.spatial = nn.ModuleDict({name: PROJECTIONS[projection](width, stride) for name, stride in strides.items()})
        self.linear = nn.ModuleDict({name: nn.Linear(width, width) for name in strides})
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        patch_count = grid[0] * grid[1]
        cls_token = None
        if x.shape[1] > patch_count:
            cls_token, x = x.split([1, patch_count], dim=1)
        feature_map = to_feature_map(x.contiguous(), grid)
        query = self._project_tokens("q", feature_map, cls_token)
        key = self._project_tokens("k", feature_map, cls_token)
        value = self._project_tokens("v", feature_map, cls_token)
        return self.proj(compute_attention(query, key, value, self.head_count, scale=self.scale))

    def _project_tokens(self, name: str, feature_map: Tensor, cls_token: Tensor | None) -> Tensor:
        tokens = to_tokens(self.spatial[name](feature_map))
        if cls_token is not None:
            tokens = torch.cat([cls_token, tokens], dim=1)
        return self.linear[name](tokens)


class Stage(nn.Module):
    """A convolutional token embedding, then blocks. It has a position embedding unless `position_count` is 0."""

    def __init__(self, embed: nn.Conv2d, blocks: Sequence[Block], has_cls_token: bool, position_count: int) -> None:
        super().__init__()
        width = embed.out_channels
        self.embed = embed
        self.norm = nn.LayerNorm(width)
        self.cls_token = make_embedding(1, 1, width) if has_cls_token else None
        self.pos_embed = make_embedding(1, position_count, width) if position_count else None
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output as a feature map, and as tokens with any class token first."""
        x = self.embed(x)
        grid = get_grid(x)
        tokens = self.norm(to_tokens(x))
        if self.pos_embed is not None:
            tokens = tokens + self.pos_embed
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), tokens], dim=1)
        for block in self.blocks:
            tokens = block(tokens, grid)
        if self.cls_token is not None:
            return to_feature_map(tokens[:, 1:], grid), tokens
        return to_feature_map(tokens, grid), tokens


def _get_default_patch_size(image_size: Grid) -> int:
    if min(image_size) >= 64:
        return 4
    if min(image_size) >= 16:
        return 2
    return 1


class ResNetSeVit(Network):
    """docs/resnet-se-vit.md describes the switches. Stages are numbered from 1."""

    def __init__(
        self,
        *,
        depths: Sequence[int],
        widths: Sequence[int] = (64, 192, 384),
        heads: Sequence[int] = (1, 3, 6),
        img_size: ImageSize = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        projection: str = "resnet-se",
        kv_stride: int | None = None,
        cls_stage: int | str = 3,
        pos_stage: int | str = "none",
        stem_kernel: int = 7,
        patch_size: int | None = None,
        drop_path_rate: float = 0.1,
    ) -> None:
        validate_stages(widths=widths, depths=depths, heads=heads)
        super().__init__(img_size, in_chans, num_classes, widths[-1])
        grid = to_2tuple(img_size)
        stage_numbers = range(1, len(depths) + 1)
        patch_size = patch_size or _get_default_patch_size(grid)
        if not kv_stride:
            kv_stride = 2 if projection == "depthwise" else 1
        require_choice("projection", projection, PROJECTIONS)
        require_choice("kv_stride", kv_stride, (1, 2))
        require_choice("cls_stage", cls_stage or "none", ("none", *stage_numbers))
        require_choice("pos_stage", pos_stage or "none", ("none", *stage_numbers))

        stages = []
        in_channels = in_chans
        window = Window(stem_kernel, patch_size, padding=2 if patch_size == 4 else stem_kernel // 2)
        for stage_number, width, depth, head_count in zip(stage_numbers, widths, depths, heads, strict=True):
            max_drop_path_rate = drop_path_rate if stage_number == len(depths) else 0.0
            blocks = []
            for rate in get_drop_path_rates(max_drop_path_rate, depth):
                attn = ProjectedAttention(width, head_count, projection, kv_stride)
                mlp = FeedForward(width, 4 * width, act_layer=QuickGELU)
                blocks.append(Block(width, attn, mlp, rate, nn.LayerNorm))
            grid = compute_output_grid(grid, window)
            has_cls_token = stage_number == cls_stage and depth > 0  # without a block, it is independent of the image
            position_count = grid[0] * grid[1] if stage_number == pos_stage else 0
            stages.append(Stage(nn.Conv2d(in_channels, width, *window), blocks, has_cls_token, position_count))
            in_channels = width
            window = DOWNSAMPLING_WINDOW

        self.stages = nn.ModuleList(stages)
        self.norm = nn.LayerNorm(widths[-1])
        self.uses_cls_token = stages[-1].cls_token is not None
        if self.uses_cls_token:  # the logits do not depend on the last block's spatial queries
            stages[-1].blocks[-1].get_submodule("attn.spatial.q").requires_grad_(False)
        init_linear_layers(self)

    def features(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x, tokens = stage(x)
        return tokens

    def pool(self, features: Tensor) -> Tensor:
        if self.uses_cls_token:
            return self.norm(features[:, 0])
        return self.norm(features).mean(1)

    def convert_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return rename_keys(state, CVT_KEY_RULES)


DEPTHS_13 = (1, 2, 10)
DEPTHS_21 = (1, 4, 16)
NANO_CONFIG: Switches = {
    "widths": (24, 64, 96),
    "depths": (1, 1, 2),
    "heads": (1, 2, 3),
    "stem_kernel": 5,
    "img_size": 32,
    "num_classes": 10,
    "drop_path_rate": 0.0,
}

register(
    ResNetSeVit,
    {
        "resnet_se_vit_nano": NANO_CONFIG,
        "resnet_se_vit_13": {"depths": DEPTHS_13},
        "resnet_se_vit_21": {"depths": DEPTHS_21},
        "resnet_se_vit_13_384": {"depths": DEPTHS_13, "img_size": 384},
        "resnet_se_vit_21_384": {"depths": DEPTHS_21, "img_size": 384},
        "cvt_13": {"depths": DEPTHS_13, "projection": "depthwise"},
        "cvt_21": {"depths": DEPTHS_21, "projection": "depthwise"},
    },
)
