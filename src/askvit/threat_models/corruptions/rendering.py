"""Applies one corruption at one severity to a batch of any size."""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from askvit.threat_models.corruptions.catalog import CORRUPTIONS, LARGE_SIZE, SMALL_SIZE
from askvit.threat_models.corruptions.context import RenderContext, truncate_to_8_bits

CPU_CHUNK_VALUES = 2**19  # the intermediate tensors of a chunk stay in the CPU's cache
GPU_CHUNK_VALUES = 2**24


def get_reference_size(height: int, width: int) -> int:
    """Return the published size whose constants apply: the one that is nearer to the short side by ratio."""
    if min(height, width) ** 2 < SMALL_SIZE * LARGE_SIZE:
        return SMALL_SIZE
    return LARGE_SIZE


def get_length_scale(height: int, width: int) -> float:
    """Return the factor for lengths in pixels. The 32 px lengths are about one pixel, so they are never reduced."""
    return max(min(height, width), SMALL_SIZE) / get_reference_size(height, width)


@torch.no_grad()
def corrupt_images(images: Tensor, name: str, severity: int, seeds: Sequence[int]) -> Tensor:
    """Return `images` (N, C, H, W) under the corruption `name`, rounded down to 8 bits, with their dtype and device.

    `seeds` has one entry for each image. Every corruption and severity derives another random stream from it.
    """
    corruption = CORRUPTIONS[name]
    height, width = images.shape[2:]
    arguments = corruption.get_arguments(get_reference_size(height, width), severity)
    length_scale = get_length_scale(height, width)
    seed_offset = zlib.crc32(f"{name} {severity}".encode())
    chunk_values = CPU_CHUNK_VALUES if images.is_cpu else GPU_CHUNK_VALUES
    chunk_size = max(chunk_values // math.prod(images.shape[1:]), 1)

    corrupted = images.new_empty(images.shape)
    for start in range(0, len(images), chunk_size):
        rows = slice(start, start + chunk_size)
        context = RenderContext([seed + seed_offset for seed in seeds[rows]], length_scale, images.device)
        chunk = images[rows].float().contiguous()
        with torch.autocast(images.device.type, enabled=False):
            corrupted[rows] = truncate_to_8_bits(corruption.function(chunk, context, *arguments))
    return corrupted
