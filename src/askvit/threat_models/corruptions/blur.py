"""The blur corruptions. Each takes float32 images (N, C, H, W)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.threat_models.corruptions import filters
from askvit.threat_models.corruptions.context import RenderContext, truncate_to_8_bits

MIN_DISK_GRID_RADIUS = 8
MAX_MOTION_ANGLE = 45


def apply_defocus_blur(images: Tensor, context: RenderContext, radius: float, sigma: float) -> Tensor:
    kernel = _make_disk_kernel(radius * context.length_scale, sigma * context.length_scale)
    return filters.filter_images(images, kernel, "reflect")


def apply_glass_blur(
    images: Tensor, context: RenderContext, sigma: float, max_offset: int, iteration_count: int
) -> Tensor:
    sigma *= context.length_scale
    max_offset = max(round(max_offset * context.length_scale), 1)
    channel_count, height, width = images.shape[1:]
    pixels = truncate_to_8_bits(filters.apply_gaussian_blur(images, sigma)).flatten(2)
    for _ in range(iteration_count):
        offsets = context.sample_integers(2, height - 2 * max_offset, width - 2 * max_offset, high=2 * max_offset)
        sources = resolve_pixel_copies(offsets.sub_(max_offset), max_offset)
        pixels = pixels.gather(2, sources[:, None].expand(-1, channel_count, -1))
    return filters.apply_gaussian_blur(pixels.view(images.shape), sigma)


def apply_motion_blur(images: Tensor, context: RenderContext, radius: int, sigma: float) -> Tensor:
    angles = context.sample_uniform(low=-MAX_MOTION_ANGLE, high=MAX_MOTION_ANGLE)
    return filters.blur_along_angles(images, angles, radius * context.length_scale, sigma * context.length_scale)


def apply_zoom_blur(images: Tensor, context: RenderContext, stop: float, step: float) -> Tensor:
    """Return the mean of `images` and their zooms by `numpy.arange(1, stop, step)`, whose rounding is published."""
    factors = np.arange(1, stop, step).tolist()
    # Interpolation is vectorized over the channels, so the batch becomes the channels of one image.
    planes = images.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    total = planes * 2  # the first factor is 1
    for factor in factors[1:]:
        total += filters.zoom_center(planes, factor)
    return total.div_(len(factors) + 1).contiguous().view(images.shape)


def resolve_pixel_copies(offsets: Tensor, max_offset: int) -> Tensor:
    """Return (N, H * W): the index of the pixel whose value each pixel has after one iteration of glass blur.

    The published loop visits the pixels from last to first, and overwrites each with a neighbor, which it may have
    overwritten already. Pointer jumping resolves these chains in a logarithmic number of steps.

    Args:
        offsets: The row and column offsets (N, 2, H - 2 * `max_offset`, W - 2 * `max_offset`) of the neighbors.
        max_offset: The loop starts at row H - `max_offset` and ends at row `max_offset` + 1, and likewise for columns.
    """
    width = offsets.shape[3] + 2 * max_offset
    index_offsets = offsets[:, 1].add(offsets[:, 0], alpha=width)
    index_offsets = F.pad(index_offsets, [max_offset + 1, max_offset - 1] * 2).flatten(1)
    indices = torch.arange(index_offsets.shape[1], device=offsets.device)
    links = index_offsets.clamp_min(0).add_(indices)  # only a neighbor with a higher index was overwritten already
    while not torch.equal(next_links := links.gather(1, links), links):
        links = next_links
    return index_offsets.add_(indices).gather(1, links)


def _make_disk_kernel(radius: float, sigma: float) -> Tensor:
    """Return a disk that is smoothed by a small Gaussian.

    As published, a disk of radius 8 or more touches the reflecting border of its grid, and so sums to about 1.01.
    """
    smoothing_radius = 2 if radius > MIN_DISK_GRID_RADIUS else 1
    grid_radius = max(int(radius), MIN_DISK_GRID_RADIUS)
    squared_offsets = torch.arange(-grid_radius, grid_radius + 1) ** 2
    disk = (squared_offsets[:, None] + squared_offsets <= radius**2).float()
    gaussian_kernel = filters.make_gaussian_kernel(sigma, smoothing_radius)
    kernel = filters.filter_images(disk[None, None] / disk.sum(), gaussian_kernel, "reflect")[0, 0]
    zero_margin = max(grid_radius - int(radius) - smoothing_radius, 0)
    return F.pad(kernel, [-zero_margin] * 4)
