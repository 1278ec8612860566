"""Resizes and crops images to a model's input shape."""

import json
import math
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from askvit.errors import InputError, require_package
from askvit.runtime.pixel_conversion import to_float, to_pil, to_uint8

type Shape = tuple[int, int, int]  # channels, height, width
MAX_ASPECT_RATIO = 256  # a longer image is trimmed before it is resized for a center crop, to bound memory
# Their settings name files to open or download, and the settings may come from an untrusted model file.
FILE_READING_PROCESSORS = ("Auto", "OneFormer", "Pix2Struct")


@dataclass(frozen=True)
class PreprocessConfig:
    """The geometric preprocessing that brings images to a model's input shape. Pixel-wise steps belong in the model.

    The fields are stored with runs, example sets and exports. Records of 0.4.2 have only the first four.
    """

    shape: Shape
    crop_pct: float = 1.0  # stored as "crop_share"
    interpolation: str = "bicubic"
    processor: str | None = None  # the settings of a transformers image processor, which then does the resizing
    crop_mode: str | None = None  # timm's "center", "squash" or "border"; None is a center crop that rounds sizes down
    border_color: tuple[int, ...] | None = None  # the padding of crop_mode="border", in 0..255 for each channel
    undo_channel_flip: bool = False  # whether `processor` returns BGR, which is reverted since the model flips too
    always_resize: bool = False  # whether `preprocess_photo` also resizes and crops images that are at `shape`
    allow_draft: bool = True  # whether a large JPEG may be decoded at a reduced scale, which changes pixels slightly

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {"allow_draft": False}
        for name, value in record.items():
            fields[name] = tuple(value) if isinstance(value, list) else value
        if "crop_share" in fields:
            fields["crop_pct"] = fields.pop("crop_share")
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        stored_keys = {"crop_pct": "crop_share"}
        return {stored_keys.get(name, name): value for name, value in asdict(self).items()}

    def to_legacy(self) -> PreprocessConfig:
        """Return the preprocessing that 0.4.2 applied for the same model, with which its unfinished jobs resume."""
        return PreprocessConfig(self.shape, self.crop_pct, self.interpolation, self.processor, allow_draft=False)

    def __call__(self, images: Tensor) -> Tensor:
        """Return `images` (N, C, H, W) at `shape`. Idempotent: images that are at `shape` are returned unchanged."""
        images = self._convert_channels(images)
        if images.shape[2:] == self.shape[1:]:
            return images
        return self._resize_batch(images)

    def preprocess_photo(self, images: Tensor) -> Tensor:
        """Apply the library's whole geometric pipeline to freshly decoded `images` (N, C, H, W). Not idempotent."""
        if self.always_resize:
            return self._resize_batch(self._convert_channels(images))
        return self(images)

    def get_min_source_size(self) -> tuple[int, int]:
        """Return the (height, width) that a source image must cover so that it is not upsampled."""
        _, height, width = self.shape
        if not self.processor:
            return math.floor(height / self.crop_pct), math.floor(width / self.crop_pct)
        settings = json.loads(self.processor)
        lengths = [length for length in settings.get("size", {}).values() if length]
        length = math.ceil(max(height, width, *lengths) / (settings.get("crop_pct") or 0.875))
        return length, length

    def _convert_channels(self, images: Tensor) -> Tensor:
        channel_count = self.shape[0]
        if images.shape[1] == channel_count:
            return images
        if {images.shape[1], channel_count} != {1, 3}:
            raise InputError(f"The images have {images.shape[1]} channels, but the model takes {channel_count}.")
        if channel_count == 3:
            return images.expand(-1, 3, -1, -1)
        gray: Tensor = TF.rgb_to_grayscale(to_float(images)).clamp(0, 1)
        return to_uint8(gray) if images.dtype == torch.uint8 else gray

    def _resize_batch(self, images: Tensor) -> Tensor:
        if self.processor:
            resized = _apply_processor(images, self.processor)
            return resized.flip(1) if self.undo_channel_flip else resized
        if self.crop_mode in (None, "center"):
            images = _trim_long_edge(images)
        return torch.stack([self._resize_and_crop(image) for image in images])

    def _resize_and_crop(self, image: Tensor) -> Tensor:
        """8-bit images are resized by Pillow, as in the pipelines that pretrained models were evaluated with."""
        scaled_size = self._get_scaled_size(*image.shape[1:])
        interpolation = InterpolationMode(self.interpolation)
        if image.dtype == torch.uint8 and len(image) in (1, 3):
            scaled = TF.pil_to_tensor(TF.resize(to_pil(image), scaled_size, interpolation))
        else:
            scaled = TF.resize(to_float(image), scaled_size, interpolation).clamp(0, 1)
        cropped: Tensor = TF.center_crop(scaled, self.shape[1:])  # pads with zeros where `scaled` is smaller
        if self.border_color is None:
            return cropped
        is_content = TF.center_crop(torch.ones_like(scaled, dtype=torch.bool), self.shape[1:])
        color = torch.tensor(self.border_color, dtype=torch.uint8, device=image.device).view(-1, 1, 1)
        return cropped.where(is_content, color if cropped.dtype == torch.uint8 else to_float(color))

    def _get_scaled_size(self, height: int, width: int) -> list[int]:
        """Return the size before cropping, rounded as in timm's `transforms_imagenet_eval`."""
        target_height, target_width = self.get_min_source_size()
        if self.crop_mode == "squash":
            return [target_height, target_width]
        ratios = (height / target_height, width / target_width)
        if self.crop_mode == "border":
            return [max(round(length / max(ratios)), 1) for length in (height, width)]
        if self.crop_mode == "center" and target_height != target_width:
            return [round(length / min(ratios)) for length in (height, width)]
        return [int(length / min(ratios) + 1e-6) for length in (height, width)]


def _trim_long_edge(images: Tensor) -> Tensor:
    """Cut `images` (N, C, H, W) to about `MAX_ASPECT_RATIO`, equally at both ends so that the center stays."""
    height, width = images.shape[2:]
    top = max(height - MAX_ASPECT_RATIO * width, 0) // 2
    left = max(width - MAX_ASPECT_RATIO * height, 0) // 2
    return images[:, :, top : height - top, left : width - left]


def _apply_processor(images: Tensor, settings: str) -> Tensor:
    processor = _build_processor(settings)
    if processor.size.get("shortest_edge"):
        images = _trim_long_edge(images)
    options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
    resized: Tensor = processor(list(images), return_tensors="pt", **options)["pixel_values"]
    if images.dtype == torch.uint8:
        return resized.float().round().clamp(0, 255).byte()
    return resized.clamp(0, 1)


@cache
def _build_processor(settings: str) -> Any:
    record = json.loads(settings)
    class_name = str(record["image_processor_type"])
    if "ImageProcessor" not in class_name or class_name.startswith(FILE_READING_PROCESSORS):
        raise InputError(f"{class_name} is not an image processor that a transformers classifier uses.")
    return getattr(require_package("transformers", "hf: models"), class_name).from_dict(record)
