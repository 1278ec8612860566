"""The weather corruptions. Each takes float32 images (N, C, H, W), and may return values outside [0, 1]."""

import torch
from torch import Tensor

from askvit.threat_models.corruptions import filters
from askvit.threat_models.corruptions.context import RenderContext
from askvit.threat_models.corruptions.textures import sample_frost, sample_plasma

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
MAX_SNOW_ANGLE = 45  # from the vertical


def add_snow(
    images: Tensor,
    context: RenderContext,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
) -> Tensor:
    """Whiten `images`, and add flakes: Gaussian noise that is enlarged, thresholded and motion-blurred."""
    scale = context.length_scale
    noise = context.sample_normal(1, *images.shape[2:], mean=mean, std=std)
    flakes = torch.threshold(filters.zoom_center(noise, max(zoom * scale, 1)), threshold, 0).clamp_max_(1)
    angles = context.sample_uniform(low=-MAX_SNOW_ANGLE, high=MAX_SNOW_ANGLE)
    streaks = filters.blur_along_angles(flakes.mT, angles, radius * scale, sigma * scale).mT.contiguous()
    whitened = images.maximum(_to_grayscale(images) * 1.5 + 0.5)
    return whitened.lerp_(images, image_weight).add_(streaks + streaks.flip(2, 3))


def add_frost(
    images: Tensor, context: RenderContext, image_weight: float, frost_weight: float, texture_stride: float
) -> Tensor:
    """Add a procedural texture, which replaces the photographs of the published corruption."""
    height, width = images.shape[2:]
    frost = sample_frost(context, height, width, stride=texture_stride / context.length_scale)
    if images.shape[1] != frost.shape[1]:
        frost = _to_grayscale(frost)
    return (images * image_weight).add_(frost, alpha=frost_weight)


def add_fog(images: Tensor, context: RenderContext, amplitude: float, decay: float) -> Tensor:
    height, width = images.shape[2:]
    plasma = sample_plasma(context, height, width, decay)
    max_values = images.amax((1, 2, 3), keepdim=True)
    return images.add(plasma, alpha=amplitude).mul_(max_values / (max_values + amplitude))


def raise_brightness(images: Tensor, context: RenderContext, increment: float) -> Tensor:
    """Add `increment` to the HSV value. With hue and saturation fixed, that scales all channels by one factor."""
    shifted = images + torch.finfo(images.dtype).eps ** 2  # black has no saturation, and becomes gray
    values = shifted.amax(1, keepdim=True)
    return shifted.mul_((values + increment).clamp_max_(1).div_(values))


def _to_grayscale(images: Tensor) -> Tensor:
    """Return (N, 1, H, W): the luma of RGB images, and otherwise the mean of the channels."""
    if images.shape[1] != len(LUMA_WEIGHTS):
        return images.mean(1, keepdim=True)
    return (images * images.new_tensor(LUMA_WEIGHTS).view(-1, 1, 1)).sum(1, keepdim=True)
