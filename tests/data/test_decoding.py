import struct
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps
from synthetic_images import make_photos, write_images
from torch import nn

import askvit
from askvit import InputError
from askvit.data import decoding
from askvit.data.decoding import ImageDecodeError, decode_image
from askvit.data.files import list_unlabelled_images
from askvit.data.splits import load_evaluation_split
from askvit.models import Model, ModelMetadata
from askvit.runtime.pixel_conversion import to_float, to_pil
from askvit.runtime.preprocess_config import PreprocessConfig

PREPROCESSING = PreprocessConfig((3, 32, 32))
CROPPING_PREPROCESSING = PreprocessConfig((3, 32, 32), crop_pct=0.8, crop_mode="center", always_resize=True)


def write_photo(name, size, **save_options):
    to_pil(make_photos(1, size)[0]).save(name, **save_options)
    return list_unlabelled_images([Path(name)])


def test_heic_decodes_to_its_pixels():
    photo = make_photos(1, 64)
    pillow_heif.from_pillow(to_pil(photo[0])).save("photo.heic", quality=90)

    assert (decode_image("photo.heic", "photo.heic").float() - photo).abs().mean() < 2


def test_heic_is_rotated_once():
    picture = Image.new("RGB", (96, 64))
    exif = picture.getexif()
    exif[0x0112] = 6
    pillow_heif.register_heif_opener()
    picture.save("photo.heic", exif=exif.tobytes())

    assert decode_image("photo.heic", "photo.heic").shape == (1, 3, 96, 64)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("int32.tiff", np.array([[0, 51, 255]], np.int32), [0, 0.2, 1]),
        ("int32.tiff", np.array([[0, 13107, 65535]], np.int32), [0, 0.2, 1]),
        ("uint16.tiff", np.array([[0, 255]], np.uint16), [0, 255 / 65535]),
        ("uint16.pgm", np.array([[0, 255]], np.uint16), [0, 255 / 65535]),
    ],
)
def test_wide_integers_are_scaled_by_their_full_scale(name, values, expected):
    Image.fromarray(values).save(name)

    assert to_float(decode_image(name, name)).flatten().tolist() == pytest.approx(expected)


def test_corrupt_avif_is_named_and_skipped_on_request():
    write_images("data", make_photos(4), ".avif")
    path = Path("data/a/000.avif")
    content = path.read_bytes()
    payload_start = content.index(b"mdat") + 4
    path.write_bytes(content[:payload_start].ljust(len(content), b"\xff"))

    with pytest.raises(InputError, match=r"skip_unreadable.*000\.avif"):
        load_evaluation_split("data").scan(PREPROCESSING)
    assert len(load_evaluation_split("data").drop_unreadable()) == 3


@pytest.mark.parametrize("error_type", [IndexError, TypeError, struct.error])
def test_any_error_from_the_exif_parser_names_the_file(error_type, monkeypatch):
    def raise_error(*args, **kwargs):
        raise error_type("corrupt tag")

    write_photo("photo.jpg", 16)
    monkeypatch.setattr(ImageOps, "exif_transpose", raise_error)

    error = decode_image("photo.jpg", "photo.jpg")

    assert isinstance(error, ImageDecodeError)
    assert str(error) == "photo.jpg (corrupt tag)"


@pytest.mark.parametrize(("size", "expected_size"), [(127, 127), (128, 64), (1024, 128)])
def test_jpeg_is_reduced_from_four_times_the_target_size(size, expected_size):
    scan = write_photo("photo.jpg", size).scan(PREPROCESSING)

    assert scan.descriptors.source_sizes.tolist() == [[expected_size, expected_size]]


def test_reduced_jpeg_is_close_to_the_fully_decoded_one():
    photo = write_photo("photo.jpg", 512)

    difference = photo.read(PREPROCESSING).float() - photo.read(replace(PREPROCESSING, allow_draft=False))

    assert difference.abs().mean() < 1


def test_preprocessing_stored_by_0_4_2_decodes_in_full():
    preprocessing = PreprocessConfig.from_dict(
        {"shape": [3, 32, 32], "crop_share": 1.0, "interpolation": "bicubic", "processor": None}
    )

    assert torch.equal(
        write_photo("photo.jpg", 512).read(preprocessing), preprocessing(decode_image("photo.jpg", "photo.jpg"))
    )


def test_shapes_keeps_at_most_two_decoded_images(monkeypatch):
    write_images("data", make_photos(10))
    references = []
    live_counts = []

    def track_decode(*args):
        image = decode_image(*args)
        references.append(weakref.ref(image))
        live_counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(decoding, "decode_image", track_decode)

    load_evaluation_split("data").sample_shapes()

    assert max(live_counts) <= 2


@pytest.mark.parametrize("max_cache_bytes", [0, 2**20])
def test_photo_at_the_input_size_is_cropped_exactly_once(max_cache_bytes):
    data = write_photo("photo.png", 32).scan(CROPPING_PREPROCESSING, max_cache_bytes).data

    assert torch.equal(data.read(CROPPING_PREPROCESSING), CROPPING_PREPROCESSING.preprocess_photo(make_photos(1)))


def test_example_set_is_not_cropped_again():
    write_images("data", make_photos(2))
    model = Model(
        nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2)),
        ModelMetadata("linear", preprocessing=CROPPING_PREPROCESSING),
    )

    examples = askvit.attack(model, "data", out="examples", attacks="fgsm")

    assert torch.equal(
        examples.clean.read(CROPPING_PREPROCESSING), CROPPING_PREPROCESSING.preprocess_photo(make_photos(2))
    )
