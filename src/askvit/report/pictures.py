"""Stores a few adversarial examples for the report's gallery."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from askvit.runtime.pixel_conversion import to_pil, to_uint8
from askvit.storage.serialization import write_atomically

PICTURES_FILE = "pictures.safetensors"
MAX_PICTURES = 8
# The fields of a caption, and under "triple" the clean image, perturbation and adversarial image as (3, C, H, W).
type Picture = dict[str, Any]


def make_picture(index: int, attack_name: str, clean: Tensor, adversarial: Tensor, predicted_label: int) -> Picture:
    """Return the picture of two images (C, H, W). Their difference is scaled by "gain" to fill [0, 1]."""
    perturbation = adversarial - clean
    gain = 0.5 / max(float(perturbation.abs().max()), 1e-12)
    images = torch.stack([clean, (0.5 + gain * perturbation).clamp(0, 1), adversarial])
    channel_count = 3 if len(clean) >= 3 else 1
    images = to_uint8(images[:, :channel_count]).cpu().contiguous()
    return {"image": index, "attack": attack_name, "predicted": predicted_label, "gain": gain, "triple": images}


def write_pictures(directory: Path, pictures: list[Picture]) -> list[dict[str, Any]]:
    """Write the images of `pictures`, and return their captions."""
    images_by_index = {str(picture["image"]): picture["triple"] for picture in pictures}
    write_atomically(directory / PICTURES_FILE, safetensors.torch.save(images_by_index))
    return [{name: value for name, value in picture.items() if name != "triple"} for picture in pictures]


def read_pictures(directory: Path) -> dict[int, list[str]]:
    """Map each image index to the data URLs of its clean image, perturbation and adversarial image."""
    images_by_index = safetensors.torch.load_file(directory / PICTURES_FILE)
    return {int(index): [_to_data_url(image) for image in images] for index, images in images_by_index.items()}


def _to_data_url(image: Tensor) -> str:
    buffer = BytesIO()
    to_pil(image).save(buffer, "PNG")
    return f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"
