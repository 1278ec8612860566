"""The noise corruptions. Each takes float32 images (N, C, H, W), and may return values outside [0, 1]."""

from functools import cache

import torch
from torch import Tensor

from askvit.threat_models.corruptions.context import MAX_LEVEL, RenderContext

QUANTILE_COUNT = 2048


def add_gaussian_noise(images: Tensor, context: RenderContext, std: float) -> Tensor:
    return context.sample_normal(*images.shape[1:], std=std).add_(images)


def add_shot_noise(images: Tensor, context: RenderContext, photon_count: int) -> Tensor:
    """Return Poisson(`photon_count` * images) / `photon_count`, sampled from a table of quantiles."""
    quantiles = _compute_poisson_quantiles(photon_count).to(images.device)
    levels = (images * MAX_LEVEL).round_().clamp_(0, MAX_LEVEL)
    columns = context.sample_uniform(*images.shape[1:], high=QUANTILE_COUNT).floor_()
    indices = columns.add_(levels, alpha=QUANTILE_COUNT).int()
    return quantiles.view(-1).index_select(0, indices.view(-1)).view(images.shape)


def add_impulse_noise(images: Tensor, context: RenderContext, fraction: float) -> Tensor:
    """Set `fraction` of the channel values to 0 or 1, with equal probability."""
    draws = context.sample_uniform(*images.shape[1:])
    # The offset is -1 for the lowest `fraction / 2` of the draws, 1 for the highest, and otherwise 0.
    offsets = draws.sub_(fraction / 2).div_(1 - fraction).floor_()
    return offsets.add_(images)


@cache
def _compute_poisson_quantiles(photon_count: int) -> Tensor:
    """Return (256, `QUANTILE_COUNT`): for each 8-bit level, the quantiles of its noisy value, clipped at 1."""
    rates = torch.arange(MAX_LEVEL + 1) * photon_count / MAX_LEVEL
    counts = torch.arange(photon_count)
    cumulative_probabilities = torch.special.gammaincc(counts + 1.0, rates[:, None])
    probabilities = (torch.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    quantiles = torch.searchsorted(cumulative_probabilities, probabilities.repeat(len(rates), 1))
    return quantiles.float() / photon_count
