"""A square patch of any content, at any location."""

from typing import Any

import torch
from torch import Tensor

from askvit.errors import InputError, format_option
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import register_threat_model

DEFAULT_SIZE_DIVISOR = 8  # of the image's shorter side


@register_threat_model
class Patch(ThreatModel):
    """The images that differ from the clean image only within a square of side `eps`. The parameters are the images."""

    norm = "patch"
    eps_setting = "size"
    default_eps = 4
    description = "one square of that many pixels, anywhere in the image, may be replaced by any content"

    @classmethod
    def get_default_settings(cls, shape: Shape) -> dict[str, Any]:
        return {"eps": max(min(shape[1:]) // DEFAULT_SIZE_DIVISOR, 1)}

    def validate(self, shape: Shape) -> None:
        _, height, width = shape
        if self.eps != self.size or self.size > min(height, width):
            raise InputError(
                f"The size of a patch is its side in pixels, an integer of at most {min(height, width)} for images of "
                f"{height} x {width}, got {self.eps:g}. For example: {format_option('threat', 'patch:size=1')}."
            )

    def __str__(self) -> str:
        return f"Patch {self.size} x {self.size}"

    @property
    def size(self) -> int:
        return int(self.eps)

    def sample_parameters(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        fractions = torch.rand(len(clean), 2, generator=generator, device=clean.device)
        locations = self.scale_locations(fractions, clean)
        return paste_patches(clean, self.sample_contents(len(clean), clean, generator), locations)

    def render_images(self, parameters: Tensor, clean: Tensor) -> Tensor:
        return parameters

    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        """Return the side (N,) of the smallest square that covers the changed pixels."""
        is_changed = (parameters != clean).any(1)
        return _compute_extent(is_changed.any(2)).maximum(_compute_extent(is_changed.any(1))).to(clean.dtype)

    def scale_locations(self, fractions: Tensor, like: Tensor) -> Tensor:
        """Map `fractions` (..., 2) of the valid range to top left corners (y, x) in the images `like` (N, C, H, W)."""
        counts = fractions.new_tensor(like.shape[2:]) - self.size + 1
        return (fractions * counts).minimum(counts - 1).long()

    def sample_contents(self, count: int, like: Tensor, generator: torch.Generator) -> Tensor:
        """Return `count` contents (count, C, size, size) for the images `like`: grids of cells with values 0 or 1.

        The number of cells along a side is log-uniform, from one solid color to one cell for each pixel.
        """
        shape = (count, like.shape[1], self.size, self.size)
        colors = like.new_empty(shape).bernoulli_(generator=generator)
        exponents = torch.rand(count, 1, generator=generator, device=like.device)
        cell_counts = ((self.size + 1) ** exponents).long().clamp_max(self.size)
        cell_indices = torch.arange(self.size, device=like.device) * cell_counts // max(self.size, 1)
        colors = colors.gather(2, cell_indices[:, None, :, None].expand(shape))
        return colors.gather(3, cell_indices[:, None, None, :].expand(shape))


def paste_patches(images: Tensor, contents: Tensor, locations: Tensor) -> Tensor:
    """Return `images` (N, C, H, W) with `contents` (N, C, S, S) at the top left corners `locations` (N, 2)."""
    patched_images = images.clone()
    patched_images[_get_window_index(locations, contents.shape[-1])] = contents.permute(0, 2, 3, 1)
    return patched_images


def crop_patches(images: Tensor, locations: Tensor, size: int) -> Tensor:
    """Return the squares (N, C, size, size) of `images` (N, C, H, W) at the top left corners `locations` (N, 2)."""
    return images[_get_window_index(locations, size)].permute(0, 3, 1, 2)


def _get_window_index(locations: Tensor, size: int) -> tuple[Tensor, slice, Tensor, Tensor]:
    """Return the index that selects (N, size, size, C) values from images (N, C, H, W)."""
    rows = torch.arange(len(locations), device=locations.device)
    y, x = (locations[:, :, None] + torch.arange(size, device=locations.device)).unbind(1)
    return rows[:, None, None], slice(None), y[:, :, None], x[:, None, :]


def _compute_extent(mask: Tensor) -> Tensor:
    """Return the length (N,) of the range from the first to the last true entry in each row of `mask` (N, L)."""
    is_after_first = mask.cumsum(1) > 0
    is_before_last = mask.flip(1).cumsum(1).flip(1) > 0
    return (is_after_first & is_before_last).sum(1)
