"""What a corruption needs besides its images and constants, and the 8-bit rounding that all corruptions share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

MAX_LEVEL = 255
TRUNCATION_TOLERANCE = 0.01  # in 8-bit levels: float32 rounding must not lower an integer by one level


@dataclass(frozen=True)
class RenderContext:
    """Each image has a random stream of its own on the CPU, so its draws depend on neither its batch nor the device.

    Attributes:
        seeds: One for each image.
        length_scale: The factor for the constants that are lengths in pixels.
        device: Where the draws are returned.
    """

    seeds: Sequence[int]
    length_scale: float
    device: torch.device

    def sample_uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        """Return floats (N, *shape) in [low, high)."""
        return self._sample(shape, lambda row, generator: row.uniform_(low, high, generator=generator))

    def sample_normal(self, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        """Return floats (N, *shape)."""
        return self._sample(shape, lambda row, generator: row.normal_(mean, std, generator=generator))

    def sample_integers(self, *shape: int, high: int) -> Tensor:
        """Return int64 (N, *shape) in [0, high). Scaling floats is faster than `torch.randint`."""
        return self.sample_uniform(*shape, high=high).long()

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self.seeds]

    def _sample(self, shape: Sequence[int], fill_row: Callable[[Tensor, torch.Generator], Tensor]) -> Tensor:
        values = torch.empty(len(self.seeds), *shape, dtype=torch.float32)
        for row, generator in zip(values, self._generators, strict=True):
            fill_row(row, generator)
        return values.to(self.device)


def truncate_to_8_bits(images: Tensor) -> Tensor:
    """Return `images` clipped to [0, 1] and rounded down to multiples of 1/255, as the published sets were."""
    levels = images.mul(MAX_LEVEL).add_(TRUNCATION_TOLERANCE).floor_()
    return levels.clamp_(0, MAX_LEVEL).div_(MAX_LEVEL)
