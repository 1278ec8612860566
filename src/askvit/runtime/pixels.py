"""Validates, concatenates and hashes images.

Images have the shape (N, C, H, W) and float values in [0, 1]. 8-bit images are kept as uint8 until they are used.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from askvit.errors import InputError
from askvit.runtime.pixel_conversion import to_float, to_uint8

DIGEST_BYTES = 12
PIXEL_TOLERANCE = 1e-5  # the rounding error by which a float pixel may lie outside [0, 1]


def concat_images(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate `batches`. The result is uint8 only if every batch is."""
    if len(batches) == 1:
        return batches[0]
    if len({batch.dtype for batch in batches}) > 1:
        batches = [to_float(batch) for batch in batches]
    return torch.cat(list(batches))


def validate_pixel_range(images: Tensor, source_name: str) -> Tensor:
    """Return `images` as uint8, or as floats clamped to [0, 1], the range in which `eps` is defined.

    Raises:
        InputError: If a value is NaN, or is outside [0, 1] by more than `PIXEL_TOLERANCE`. Integers in [0, 255] pass.
    """
    if images.dtype == torch.uint8:
        return images
    min_value, max_value = map(float, images.aminmax())
    if not images.is_floating_point() and min_value >= 0 and 1 < max_value <= 255:
        return images.to(torch.uint8)

    message = f"The pixels of {source_name} must lie in 0..1, got min={min_value:.4g}, max={max_value:.4g}."
    if math.isnan(min_value):
        raise InputError(f"{message} Remove the images that contain NaN.")
    if min_value < -PIXEL_TOLERANCE:
        raise InputError(f"{message} Remove the normalization from the data and put it inside the model.")
    if max_value > 1 + PIXEL_TOLERANCE:
        raise InputError(f"{message} Divide them by their full scale, such as 255.")

    if images.dtype != torch.float64:
        images = images.float()
    if min_value < 0 or max_value > 1:
        images = images.clamp(0, 1)
    return images


def hash_images(images: Tensor) -> list[bytes]:
    """Return a digest of each image's 8-bit pixel values, which does not depend on its file format."""
    arrays = to_uint8(images).contiguous().numpy()
    return [hashlib.sha256(array).digest()[:DIGEST_BYTES] for array in arrays]


def hash_dataset(image_digests: Sequence[bytes], labels: Tensor) -> str:
    """Return one digest of a data set, from the result of `hash_images` and the `labels` (N,)."""
    return hashlib.sha256(b"".join(image_digests) + labels.numpy().tobytes()).hexdigest()[:24]
