"""The convolutions and the zoom that several corruptions share. Images are float32 (N, C, H, W)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

GAUSSIAN_TRUNCATION = 4  # in standard deviations, as in scikit-image
MOTION_TRUNCATION = 5  # in standard deviations; later taps weigh under 1e-6 together


def make_gaussian_kernel(sigma: float, radius: int) -> Tensor:
    """Return the normalized kernel (2 * `radius` + 1, 2 * `radius` + 1)."""
    offsets = torch.arange(-radius, radius + 1, dtype=torch.float32)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(0)
    return weights.outer(weights)


def filter_images(images: Tensor, kernel: Tensor, padding_mode: str) -> Tensor:
    """Return the cross-correlation of `images` with the centered square `kernel`, at the size of `images`."""
    padded = F.pad(images, [len(kernel) // 2] * 4, padding_mode)
    return _correlate(padded, kernel.to(images.device))


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    kernel = make_gaussian_kernel(sigma, radius=int(GAUSSIAN_TRUNCATION * sigma + 0.5))
    return filter_images(images, kernel, "replicate")


def blur_along_angles(images: Tensor, angles: Tensor, radius: float, sigma: float) -> Tensor:
    """Blur each image with a one-sided Gaussian of 2 * `radius` + 1 taps, and replicate the edges.

    `angles` (N,) are in degrees from the x axis, between -45 and 45.
    """
    length = round(min(2 * radius, MOTION_TRUNCATION * sigma))
    max_row_offset = math.ceil(length / math.sqrt(2))
    distances = torch.arange(length + 1, dtype=torch.float32, device=images.device)
    weights = (-0.5 * (distances / sigma) ** 2).softmax(0)
    radians = angles.deg2rad()[:, None]
    rows = (distances * radians.sin()).round().long() + max_row_offset
    columns = (distances * radians.cos()).round().long()

    kernels = images.new_zeros(len(images), 1, 2 * max_row_offset + 1, length + 1)
    kernels.view(len(images), -1).scatter_add_(1, rows * (length + 1) + columns, weights.expand_as(rows))
    return _correlate(F.pad(images, [0, length, max_row_offset, max_row_offset], "replicate"), kernels)


def zoom_center(images: Tensor, factor: float) -> Tensor:
    """Enlarge the center by `factor`, with the rounding and the bilinear grid of `scipy.ndimage.zoom`."""
    height, width = images.shape[2:]
    crop_height = math.ceil(height / factor)
    crop_width = math.ceil(width / factor)
    crop = images.narrow(2, (height - crop_height) // 2, crop_height).narrow(3, (width - crop_width) // 2, crop_width)
    size = (round(crop_height * factor), round(crop_width * factor))
    zoomed: Tensor = F.interpolate(crop, size, mode="bilinear", align_corners=True)
    return zoomed[:, :, :height, :width]


def _correlate(padded: Tensor, kernels: Tensor) -> Tensor:
    """Return the valid cross-correlation with `kernels`, (h, w) or (N, 1, h, w). The FFT's cost ignores their size."""
    from scipy.fft import next_fast_len  # slow to import, and every command imports the threat models

    height, width = padded.shape[2:]
    fft_size = (next_fast_len(height, real=True), next_fast_len(width, real=True))
    spectrum = torch.fft.rfft2(padded, fft_size).mul_(torch.fft.rfft2(kernels, fft_size).conj_physical_())
    correlation: Tensor = torch.fft.irfft2(spectrum, fft_size)
    return correlation[:, :, : height - kernels.shape[-2] + 1, : width - kernels.shape[-1] + 1]
