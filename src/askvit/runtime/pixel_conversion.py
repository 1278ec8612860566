"""Converts images between uint8 in [0, 255], float in [0, 1] and Pillow."""

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional as TF


def to_float(images: Tensor) -> Tensor:
    if images.dtype != torch.uint8:
        return images
    return images.float().div_(255)


def to_uint8(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return (images * 255).round().to(torch.uint8)


def to_pil(image: Tensor) -> Image.Image:
    """Convert one `image` (C, H, W)."""
    pil_image: Image.Image = TF.to_pil_image(to_uint8(image).cpu())
    return pil_image
