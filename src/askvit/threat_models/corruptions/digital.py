"""The digital corruptions. Each takes float32 images (N, C, H, W)."""

from collections.abc import Callable
from functools import lru_cache
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from askvit.runtime.pixel_conversion import to_float, to_uint8
from askvit.threat_models.corruptions.context import RenderContext

ELASTIC_TRUNCATION = 3  # in standard deviations
ANCHOR_DIRECTIONS = ((1, 1), (1, -1), (-1, -1))  # (x, y) from the center


def reduce_contrast(images: Tensor, context: RenderContext, factor: float) -> Tensor:
    return images.mean((2, 3), keepdim=True).lerp(images, factor)


def apply_elastic_transform(
    images: Tensor, context: RenderContext, amplitude: float, sigma: float, max_shift: float
) -> Tensor:
    """Apply a random affine map, then smooth random displacements. The constants are fractions of the short side."""
    height, width = images.shape[2:]
    side_length = min(height, width)
    warped = _warp_affine(images, context, max_shift * side_length)
    if not amplitude:
        return warped
    row_filter = _make_gaussian_matrix(height, sigma * side_length).to(images.device)
    column_filter = _make_gaussian_matrix(width, sigma * side_length).to(images.device)
    noise = context.sample_uniform(2, height, width, low=-amplitude * side_length, high=amplitude * side_length)
    coordinates = (row_filter @ noise @ column_filter.T).add_(_make_pixel_grid(images))
    return _sample_bilinear(warped, coordinates, align_corners=False)


def pixelate_images(images: Tensor, context: RenderContext, factor: float) -> Tensor:
    def pixelate_image(image: Image.Image) -> Image.Image:
        reduced_size = (int(image.width * factor), int(image.height * factor))
        return image.resize(reduced_size, Image.Resampling.BOX).resize(image.size, Image.Resampling.BOX)

    return _map_pillow_images(pixelate_image, images)


def compress_jpeg(images: Tensor, context: RenderContext, quality: int) -> Tensor:
    def compress_image(image: Image.Image) -> Image.Image:
        file = BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _map_pillow_images(compress_image, images)


def _map_pillow_images(function: Callable[[Image.Image], Image.Image], images: Tensor) -> Tensor:
    """Apply `function` to each RGB image, or else to each channel as a grayscale image."""
    pixels = to_uint8(images).cpu()
    is_rgb = images.shape[1] == 3
    arrays = (pixels.permute(0, 2, 3, 1) if is_rgb else pixels.flatten(0, 1)).contiguous().numpy()
    outputs = torch.from_numpy(np.stack([np.asarray(function(Image.fromarray(array))) for array in arrays]))
    outputs = outputs.permute(0, 3, 1, 2).contiguous() if is_rgb else outputs.view(images.shape)
    return to_float(outputs.to(images.device))


def _warp_affine(images: Tensor, context: RenderContext, max_shift: float) -> Tensor:
    """Apply the affine map that moves three anchors around the center by up to `max_shift` pixels on each axis."""
    height, width = images.shape[2:]
    anchor_distance = min(height, width) // 3
    anchors = images.new_tensor(ANCHOR_DIRECTIONS)
    moved_anchors = anchors + context.sample_uniform(3, 2, low=-max_shift, high=max_shift) / anchor_distance
    # The pseudoinverse stays finite if the moved anchors are collinear.
    inverse_maps = F.pad(moved_anchors, [0, 1], value=1).cpu().pinverse().to(images.device) @ anchors  # (N, 3, 2)
    coordinates = inverse_maps[:, :2].mT @ _make_pixel_grid(images).flatten(1)
    coordinates += inverse_maps[:, 2, :, None] * anchor_distance
    return _sample_bilinear(images, coordinates.view(-1, 2, height, width), align_corners=True)


def _make_pixel_grid(images: Tensor) -> Tensor:
    """Return the x and y coordinates (2, H, W) of the pixels, relative to the center of the image."""
    rows, columns = (torch.arange(size).sub((size - 1) / 2).to(images) for size in images.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))


def _sample_bilinear(images: Tensor, coordinates: Tensor, align_corners: bool) -> Tensor:
    """Sample at `coordinates` (N, 2, H, W) from the center. Reflection repeats the edge unless `align_corners`."""
    height, width = images.shape[2:]
    half_sizes = (images.new_tensor([width, height]) - int(align_corners)) / 2
    grid = (coordinates / half_sizes.view(2, 1, 1)).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=align_corners)


@lru_cache(16)
def _make_gaussian_matrix(size: int, sigma: float) -> Tensor:
    """Return the matrix (`size`, `size`) of a Gaussian filter of any width, with reflected borders."""
    from scipy.ndimage import gaussian_filter1d  # slow to import, and every command imports the threat models

    identity = np.eye(size, dtype=np.float32)
    return torch.from_numpy(gaussian_filter1d(identity, sigma, axis=0, mode="reflect", truncate=ELASTIC_TRUNCATION))
