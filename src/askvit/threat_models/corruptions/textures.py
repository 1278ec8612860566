"""The random textures of fog and frost."""

import math
from functools import cache

import torch
from torch import Tensor

from askvit.runtime.rng import make_generator
from askvit.threat_models.corruptions.context import RenderContext

# The mean RGB color and the standard deviation of each of the five photographs that the published frost crops.
FROST_COLORS = ((0.31, 0.58, 0.65), (0.77, 0.79, 0.82), (0.78, 0.80, 0.83), (0.57, 0.63, 0.68), (0.40, 0.44, 0.49))
FROST_STDS = (0.07, 0.085, 0.085, 0.11, 0.15)
FROST_TEXTURE_SIZE = 512
NEEDLE_COUNT = 6000
MAX_NEEDLE_LENGTH = 40
NEEDLE_VARIANCE_FRACTION = 0.25  # the remainder is haze
HAZE_EXPONENT = 1.1  # of its 1/f spectrum; with the needles it gives the autocorrelation of the photographs


def sample_plasma(context: RenderContext, height: int, width: int, decay: float) -> Tensor:
    """Return crops (N, 1, `height`, `width`) of periodic diamond-square fractals that span [0, 1].

    The amplitude of the noise is divided by `decay` squared whenever the resolution doubles.
    """
    plasma = torch.zeros(len(context.seeds), 1, 1, dtype=torch.float32, device=context.device)
    amplitude = 1.0
    while (size := plasma.shape[1]) < max(height, width):
        noise = context.sample_uniform(3, size, size, low=-amplitude, high=amplitude)
        column_sums = plasma + plasma.roll(-1, 1)
        row_sums = plasma + plasma.roll(-1, 2)
        centers = noise[:, 0] + (column_sums + column_sums.roll(-1, 2)) / 4
        refined = plasma.new_empty(len(plasma), 2 * size, 2 * size)
        refined[:, ::2, ::2] = plasma
        refined[:, 1::2, 1::2] = centers
        refined[:, ::2, 1::2] = noise[:, 1] + (row_sums + centers + centers.roll(1, 1)) / 4
        refined[:, 1::2, ::2] = noise[:, 2] + (column_sums + centers + centers.roll(1, 2)) / 4
        plasma = refined
        amplitude /= decay**2
    plasma -= plasma.amin((1, 2), keepdim=True)
    return plasma[:, None, :height, :width] / plasma.amax((1, 2)).view(-1, 1, 1, 1)


def sample_frost(context: RenderContext, height: int, width: int, stride: float) -> Tensor:
    """Return tinted crops (N, 3, `height`, `width`) of the frost texture, which is read every `stride` pixels."""
    device = context.device
    origins = context.sample_integers(2, 1, high=FROST_TEXTURE_SIZE)
    offsets = (torch.arange(max(height, width), device=device) * stride).long()
    rows = (origins[:, 0] + offsets[:height]) % FROST_TEXTURE_SIZE
    columns = (origins[:, 1] + offsets[:width]) % FROST_TEXTURE_SIZE
    crops = _make_frost_texture().to(device)[rows[:, :, None], columns[:, None]]

    style_indices = context.sample_integers(high=len(FROST_COLORS))
    colors = crops.new_tensor(FROST_COLORS)[style_indices].view(-1, 3, 1, 1)
    stds = crops.new_tensor(FROST_STDS)[style_indices].view(-1, 1, 1, 1)
    return (crops[:, None] * stds + colors).clamp_(0, 1)


@cache
def _make_frost_texture() -> Tensor:
    """Return a fixed periodic texture of mean 0 and variance 1: ice needles at random angles, over a 1/f haze."""
    size = FROST_TEXTURE_SIZE
    generator = make_generator(0)
    rows, columns, angles, lengths, intensities = torch.rand(5, NEEDLE_COUNT, 1, generator=generator)
    distances = torch.arange(MAX_NEEDLE_LENGTH)
    rows = (rows * size + distances * (math.tau * angles).sin()).floor().long() % size
    columns = (columns * size + distances * (math.tau * angles).cos()).floor().long() % size
    weights = intensities * (distances < lengths * MAX_NEEDLE_LENGTH)
    needles = (rows * size + columns).flatten().bincount(weights.flatten(), size**2).view(size, size)

    frequencies = torch.fft.fftfreq(size)[:, None].hypot(torch.fft.rfftfreq(size))
    spectrum = torch.fft.rfft2(torch.randn(size, size, generator=generator))
    haze = torch.fft.irfft2(spectrum / frequencies.clamp_min(2 / size) ** HAZE_EXPONENT)

    needle_weight = math.sqrt(NEEDLE_VARIANCE_FRACTION)
    haze_weight = math.sqrt(1 - NEEDLE_VARIANCE_FRACTION)
    return (needle_weight * _standardize(needles) + haze_weight * _standardize(haze)).float()


def _standardize(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std()
