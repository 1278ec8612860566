"""Generated images for the tests of copy detection, as uint8 (N, C, H, W)."""

from io import BytesIO
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F

from askvit.data.decoding import decode_image
from askvit.runtime.pixel_conversion import to_pil


def make_photos(count, size=32, seed=0):
    """Return unrelated images whose power falls with frequency, as that of photos does."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.full((count, 3, size, size), 128.0)
    for resolution, amplitude in ((4, 35), (8, 20), (16, 8)):
        luma = torch.randn(count, 1, resolution, resolution, generator=generator)
        images += amplitude * F.interpolate(luma, size, mode="bicubic")
    images += 20 * torch.randn(count, 3, 1, 1, generator=generator)
    return images.clamp(0, 255).byte()


def make_parts(count, max_shift, noise_std, size=32):
    """Return images of one square part on one background. Every second part has a defect of 2 x 3 pixels."""
    generator = torch.Generator().manual_seed(0)
    background = 60 + 80 * F.interpolate(torch.rand(1, 3, 8, 8, generator=generator), size, mode="bicubic")
    images = background.repeat(count, 1, 1, 1)
    for index, image in enumerate(images):
        top, left = (size // 4 + torch.randint(-max_shift, max_shift + 1, (2,), generator=generator)).tolist()
        part = image[:, top : top + size // 2, left : left + size // 2].fill_(190)
        if index % 2:
            row, column = torch.randint(size // 2 - 3, (2,), generator=generator).tolist()
            part[:, row : row + 2, column : column + 3] = 60
    images += noise_std * torch.randn(images.shape, generator=generator)
    return images.clamp(0, 255).round().byte()


def make_copies(images, size_divisor=1, file_format="JPEG"):
    """Return `images` after they were reduced by `size_divisor` and saved, a JPEG at quality 75."""
    copies = []
    for pil_image in map(to_pil, images):
        file = BytesIO()
        size = (pil_image.width // size_divisor, pil_image.height // size_divisor)
        pil_image.resize(size, Image.Resampling.BICUBIC).save(file, file_format, quality=75)
        copies.append(decode_image(file, "copy"))
    return torch.cat(copies)


def write_images(directory, images, suffix=".png"):
    """Write `images` alternately into the class directories a and b."""
    for index, image in enumerate(images):
        path = Path(directory, "ab"[index % 2], f"{index:03}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        to_pil(image).save(path)
