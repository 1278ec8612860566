"""Decodes image files into pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps
from pillow_heif import register_heif_opener
from torch import Tensor

from askvit.errors import InputError, get_first_line
from askvit.runtime.pixels import validate_pixel_range

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "HEIF")
MAX_PIXELS = 89_000_000

_min_draft_size: ContextVar[int | None] = ContextVar("min_draft_size", default=None)


class ImageDecodeError(InputError):
    """An image that cannot be decoded."""


@contextmanager
def use_draft_mode(min_size: int | None) -> Iterator[None]:
    """Let `decode_image` reduce a JPEG by 2, 4 or 8 as long as both sides keep `min_size` pixels. None disables that.

    It is a context, and not a parameter, so that it holds for every `Source` and for those that one wraps.
    """
    token = _min_draft_size.set(min_size)
    try:
        yield
    finally:
        _min_draft_size.reset(token)


def decode_image(file: str | Path | BinaryIO, name: str) -> Tensor | ImageDecodeError:
    """Return the upright image in `file` as `picture_pixels` does, or the error, which names the image by `name`."""
    formats = _get_supported_formats()
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                return ImageDecodeError(f"{name} (more than {MAX_PIXELS:,} pixels)")
            min_size = _min_draft_size.get()
            if min_size and image.format in ("JPEG", "MPO"):  # for HEIF, `draft` would select an embedded thumbnail
                image.draft(None, (min_size, min_size))
            ImageOps.exif_transpose(image, in_place=True)
            return picture_pixels(image, name)
    except Image.UnidentifiedImageError:
        return ImageDecodeError(f"{name} (corrupt, or not one of {', '.join(formats)})")
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins and its EXIF parser raise almost any type on corrupt bytes
        return ImageDecodeError(f"{name} ({get_first_line(error)})")


@cache
def _get_supported_formats() -> list[str]:
    register_heif_opener()
    return [name for name in FORMATS if name in Image.registered_extensions().values()]


def picture_pixels(image: Image.Image, name: str) -> Tensor:
    """Return `image` as (1, C, H, W), gray or RGB: uint8, or floats in [0, 1] if it holds more than 8 bits.

    Raises:
        InputError: If a value is outside the range of its type.
    """
    if image.mode.startswith("I") or image.mode == "F":
        return _convert_wide_pixels(image, name)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:  # as a viewer shows it: the colors stored under transparent pixels are arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1)[None])


def _convert_wide_pixels(image: Image.Image, name: str) -> Tensor:
    """Convert a gray image of 16 or 32 bits. int32 states no full scale: it is 255 if the values fit, else 65535."""
    values = torch.from_numpy(np.array(image, dtype=np.float32))[None, None]
    if image.mode == "F":
        return validate_pixel_range(values, name)
    is_int32 = image.mode == "I" and image.format != "PPM"  # Pillow opens 16-bit PGM files in that mode too
    if is_int32 and values.min() >= 0 and values.max() <= 255:
        return values.byte()
    return validate_pixel_range(values / 65535, name)


@dataclass(frozen=True)
class FileSource:
    """A `Source` of image files."""

    paths: list[str]  # a Path takes several times the time and memory
    encoded = True

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        return (decode_image(self.paths[row], self.paths[row]) for row in rows)

    def get_name(self, row: int) -> str:
        return self.paths[row]
