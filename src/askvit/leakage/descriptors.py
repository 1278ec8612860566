"""Short descriptions of images that change little under re-encoding and resizing. They are held in memory only.

Every sum is over integers below 2**53 in float64. It is therefore exact, and equal on every machine.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from askvit.runtime.pixel_conversion import to_uint8

# The stored codes depend on these five values: a change makes existing runs lose their near copies.
FREQUENCY_COUNT = 6  # luma DCT coefficients (u, v) are kept where u + v < FREQUENCY_COUNT
CHROMA_FREQUENCY_COUNT = 2  # the same for chroma, which JPEG quantizes more coarsely
UNITS_PER_GRAY_LEVEL = 1024
BASIS_SCALE = 1024
RGB_TO_YCBCR = ((77, 150, 29), (-43, -85, 128), (128, -107, -21))  # in 256ths

LUMA_COEFFICIENT_COUNT = FREQUENCY_COUNT * (FREQUENCY_COUNT + 1) // 2
COEFFICIENT_COUNT = LUMA_COEFFICIENT_COUNT + CHROMA_FREQUENCY_COUNT * (CHROMA_FREQUENCY_COUNT + 1)


@dataclass(frozen=True)
class Descriptors:
    """Descriptions of N images.

    Attributes:
        spectra: (N, COEFFICIENT_COUNT) int32 low-frequency DCT coefficients, luma first. The distance between two rows
            is the RMS difference between the low-pass filtered images, in `UNITS_PER_GRAY_LEVEL`, at any resolution.
        source_sizes: (N, 2) int32 height and width as decoded, before preprocessing.
    """

    spectra: Tensor
    source_sizes: Tensor

    def __len__(self) -> int:
        return len(self.spectra)

    def __getitem__(self, indices: Tensor) -> Descriptors:
        return Descriptors(self.spectra[indices], self.source_sizes[indices])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([part.spectra for part in parts]), torch.cat([part.source_sizes for part in parts]))


def compute_descriptors(images: Tensor, source_sizes: Tensor | None = None) -> Descriptors:
    """Describe `images` (N, C, H, W). `source_sizes` (N, 2) defaults to (H, W) for every image."""
    image_count, channel_count, height, width = images.shape
    if source_sizes is None:
        source_sizes = torch.tensor([height, width], dtype=torch.int32).expand(image_count, 2)
    pixels = to_uint8(images).double()
    color_matrix = _get_color_matrix(channel_count)

    channel_spectra = _get_dct_basis(height) @ (pixels @ _get_dct_basis(width).T)
    channel_spectra *= UNITS_PER_GRAY_LEVEL / (BASIS_SCALE**2 * height * width)
    ycbcr_spectra = torch.einsum("kc,ncuv->nkuv", color_matrix, channel_spectra.round())
    frequencies = torch.arange(FREQUENCY_COUNT)
    frequency_limits = torch.tensor([FREQUENCY_COUNT, CHROMA_FREQUENCY_COUNT, CHROMA_FREQUENCY_COUNT])
    is_kept = frequencies[:, None] + frequencies < frequency_limits[:, None, None]
    spectra = ycbcr_spectra[:, is_kept] / color_matrix[0].sum()
    return Descriptors(spectra.round().int(), source_sizes)


def get_fixed_integers(name: str, *shape: int) -> Tensor:
    """Return pseudorandom int64 values in [0, 2**32) that depend on `name` alone, not on a library's generator."""
    random_bytes = hashlib.shake_256(name.encode()).digest(4 * math.prod(shape))
    return torch.from_numpy(np.frombuffer(random_bytes, "<u4").astype(np.int64)).view(shape)


def get_fixed_directions(name: str, count: int) -> Tensor:
    """Return (COEFFICIENT_COUNT, count) float64 values of -1 and 1, onto which spectra are projected."""
    bits = get_fixed_integers(name, COEFFICIENT_COUNT, count) % 2
    return (2 * bits - 1).double()


def _get_color_matrix(channel_count: int) -> Tensor:
    """Return (3, channel_count) integer weights. Without RGB, luma is the channel mean and chroma is zero."""
    if channel_count == 3:
        return torch.tensor(RGB_TO_YCBCR, dtype=torch.float64)
    return torch.tensor([[1], [0], [0]], dtype=torch.float64).repeat(1, channel_count)


@cache
def _get_dct_basis(length: int) -> Tensor:
    """Return (FREQUENCY_COUNT, length) integer DCT-II rows of RMS `BASIS_SCALE`; zero above the Nyquist frequency."""
    frequencies = torch.arange(FREQUENCY_COUNT, dtype=torch.float64)
    positions = (torch.arange(length, dtype=torch.float64) + 0.5) / length
    basis = math.sqrt(2) * torch.cos(math.pi * frequencies[:, None] * positions)
    basis[0] = 1
    basis[length:] = 0
    return (BASIS_SCALE * basis).round()
