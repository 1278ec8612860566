"""T2T-ViT (Yuan et al., 2021): a ViT whose tokens are built by unfolding and linear attention."""

import torch
from timm.layers import Mlp, to_2tuple
from torch import Tensor, nn
from torch.nn import functional as F

from askvit.models.architectures.layers import (
    Block,
    FeedForward,
    SelfAttention,
    Window,
    compute_output_grid,
    get_drop_path_rates,
    get_grid,
    init_linear_layers,
    make_embedding,
    to_feature_map,
    to_tokens,
)
from askvit.models.architectures.network import ImageSize, Network, register, validate_stages

TOKEN_WIDTH = 64
RANDOM_FEATURE_COUNT = 32
WINDOWS = (Window(7, 4, 2), Window(3, 2, 1), Window(3, 2, 1))


class Performer(nn.Module):
    """Unfolds each window of a feature map into a token, and applies attention that is linear in the token count."""

    def __init__(self, in_channels: int, window: Window) -> None:
        super().__init__()
        self.window = window
        unfolded_width = in_channels * window.kernel_size**2
        self.norm1 = nn.LayerNorm(unfolded_width)
        self.kqv = nn.Linear(unfolded_width, 3 * TOKEN_WIDTH)
        directions = nn.init.orthogonal_(torch.empty(RANDOM_FEATURE_COUNT, TOKEN_WIDTH), RANDOM_FEATURE_COUNT**0.5)
        self.directions = nn.Parameter(directions, requires_grad=False)
        self.proj = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)
        self.drop = nn.Dropout(0.1)
        self.norm2 = nn.LayerNorm(TOKEN_WIDTH)
        self.mlp = Mlp(TOKEN_WIDTH, drop=(0, 0.1))

    def forward(self, x: Tensor) -> Tensor:
        kernel_size, stride, padding = self.window
        patches = F.unfold(x, kernel_size, stride=stride, padding=padding).mT
        key, query, value = self.kqv(self.norm1(patches)).to(self.directions.dtype).chunk(3, dim=2)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):  # the exponentials need full precision
            key = self._compute_random_features(key)
            query = self._compute_random_features(query)
            numerator = query @ (key.mT @ value)
            denominator = query @ key.sum(1)[:, :, None] + 1e-8
            attention_output = numerator / denominator
        tokens = value + self.drop(self.proj(attention_output))
        tokens = tokens + self.mlp(self.norm2(tokens))
        return to_feature_map(tokens, compute_output_grid(get_grid(x), self.window))

    def _compute_random_features(self, x: Tensor) -> Tensor:
        """Return (B, N, RANDOM_FEATURE_COUNT) features whose inner products estimate the softmax kernel."""
        projections = x @ self.directions.T
        squared_norms = (x * x).sum(2, keepdim=True)
        return (projections - squared_norms / 2).exp() / RANDOM_FEATURE_COUNT**0.5


def make_sinusoidal_embedding(token_count: int, width: int) -> Tensor:
    """Return a fixed position embedding (1, token_count, width)."""
    frequencies = 10_000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(token_count)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[None, :, :width].float()


class T2TVit(Network):
    def __init__(
        self,
        *,
        width: int,
        depth: int,
        heads: int,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        drop_path_rate: float = 0.1,
    ) -> None:
        validate_stages(widths=[width], depths=[depth], heads=[heads])
        super().__init__(img_size, in_chans, num_classes, width)
        grid = to_2tuple(img_size)
        for window in WINDOWS:
            grid = compute_output_grid(grid, window)
        token_count = 1 + grid[0] * grid[1]

        self.performers = nn.Sequential(Performer(in_chans, WINDOWS[0]), Performer(TOKEN_WIDTH, WINDOWS[1]))
        self.embed = nn.Conv2d(TOKEN_WIDTH, width, *WINDOWS[2])  # equivalent to unfolding and a linear layer
        self.cls_token = make_embedding(1, 1, width)
        self.pos_embed = nn.Parameter(make_sinusoidal_embedding(token_count, width), requires_grad=False)
        self.blocks = nn.ModuleList()
        for rate in get_drop_path_rates(drop_path_rate, depth):
            attn = SelfAttention(width, heads, qkv_bias=False)
            mlp = FeedForward(width, 3 * width)
            self.blocks.append(Block(width, attn, mlp, rate, nn.LayerNorm))
        self.norm = nn.LayerNorm(width)
        init_linear_layers(self)

    def features(self, x: Tensor) -> Tensor:
        x = self.embed(self.performers(x))
        cls_tokens = self.cls_token.expand(x.shape[0], -1, -1)
        tokens = torch.cat([cls_tokens, to_tokens(x)], dim=1) + self.pos_embed
        for block in self.blocks:
            tokens = block(tokens, get_grid(x))
        return tokens

    def pool(self, features: Tensor) -> Tensor:
        return self.norm(features[:, 0])


register(
    T2TVit,
    {
        "t2t_vit_14": {"width": 384, "depth": 14, "heads": 6},
        "t2t_vit_19": {"width": 448, "depth": 19, "heads": 7},
        "t2t_vit_24": {"width": 512, "depth": 24, "heads": 8},
    },
)
