"""Reading, validating and streaming the images of an `ImageSet`."""

import multiprocessing
import shutil
import struct
import zlib
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, encode_png, write_classes, write_parquet
from PIL import ExifTags, Image
from pyarrow.parquet import ParquetFile
from torchvision import transforms
from torchvision.datasets import ImageFolder

import askvit
from askvit import InputError
from askvit.data.decoding import decode_image
from askvit.data.splits import load_evaluation_split
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.preprocess_config import PreprocessConfig

PREPROCESSING = PreprocessConfig((3, 8, 8))


def read_pixels(data, preprocessing=PREPROCESSING):
    return to_float(load_evaluation_split(data).read(preprocessing))


def save_and_decode(image, file_name, **save_options):
    image.save(file_name, **save_options)
    return to_float(decode_image(Path(file_name), file_name))[0]


def train_small_model(data, output_directory, epochs):
    return askvit.train(data=data, out=output_directory, epochs=epochs, switches=TINY_SWITCHES).state_dict()


@pytest.fixture
def corrupt_data(tmp_path):
    """Five blue and five red images, of which blue/1.png is empty and red/0.png is truncated."""
    root = write_classes(tmp_path / "data", {"blue": CLASS_COLORS["blue"], "red": CLASS_COLORS["red"]}, count=5, seed=1)
    (root / "red/0.png").write_bytes((root / "red/0.png").read_bytes()[:100])
    (root / "blue/1.png").write_bytes(b"")
    return root


def test_scan_names_all_unreadable_files(corrupt_data):
    with pytest.raises(InputError, match=r"2 of the images.*blue.1\.png.*red.0\.png"):
        load_evaluation_split(corrupt_data).scan(PREPROCESSING)


@pytest.mark.parametrize("command", ["evaluate", "predict", "train"])
def test_command_rejects_unreadable_files(command, run, corrupt_data):
    model = "ask_vit_nano" if command == "train" else run

    with pytest.raises(InputError, match=r"2 of the images.*skip_unreadable=True.*1\.png.*0\.png"):
        getattr(askvit, command)(model, corrupt_data)


def test_evaluate_skips_unreadable_files_on_request(run, corrupt_data):
    result = askvit.evaluate(run, corrupt_data, eps=0, skip_unreadable=True)

    assert result.image_count == 8
    assert result.clean_accuracy == 1
    assert "2 images cannot be read" in " ".join(result.notes)


def test_predict_marks_unreadable_files_on_request(run, corrupt_data):
    class_names = [row.class_name for row in askvit.predict(run, corrupt_data, skip_unreadable=True)]

    assert class_names == ["blue", "(unreadable)", *["blue"] * 3, "(unreadable)", *["red"] * 4]


def test_decode_scales_16_bit_gray():
    image = Image.fromarray(np.array([[0, 32768, 65535]], dtype=np.uint16))

    assert save_and_decode(image, "gray.png").flatten().tolist() == pytest.approx([0, 0.5, 1], abs=1e-4)


def test_decode_applies_exif_orientation():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6

    assert save_and_decode(Image.new("RGB", (6, 2)), "rotated.jpg", exif=exif).shape == (3, 6, 2)


@pytest.mark.parametrize(("mode", "file_name"), [("CMYK", "red.jpg"), ("P", "red.png"), ("RGBA", "red.png")])
def test_decode_converts_mode_to_rgb(mode, file_name):
    pixels = save_and_decode(Image.new("RGB", (8, 8), "red").convert(mode), file_name)

    assert pixels[:, 0, 0].tolist() == pytest.approx([1, 0, 0], abs=0.02)


def test_decode_composites_transparency_over_white():
    assert save_and_decode(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "transparent.png").min() == 1


@pytest.mark.parametrize("image_size", [10_000, 60_000])
def test_decode_rejects_oversized_image_from_header(image_size):
    content = bytearray(encode_png(np.zeros((1, 1, 3), np.uint8)))
    content[16:24] = struct.pack(">II", image_size, image_size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))

    assert "pixels" in str(decode_image(BytesIO(content), "huge.png"))


def test_resizing_matches_torchvision():
    write_classes(Path("data"), CLASS_COLORS, count=1, size=(37, 53))
    transform = transforms.Compose(
        [transforms.Resize(16, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(14), transforms.ToTensor()]
    )
    expected = torch.stack([image for image, _ in ImageFolder("data", transform)])

    assert torch.equal(read_pixels("data", PreprocessConfig((3, 14, 14), crop_pct=0.875)), expected)


def test_arrays_at_input_size_are_not_resized():
    images = torch.rand(2, 3, 14, 14)

    assert torch.equal(read_pixels((images, [0, 1]), PreprocessConfig((3, 14, 14), crop_pct=0.875)), images)


@pytest.mark.parametrize(
    ("min_value", "max_value", "message"), [(-2.1, 2.6, "(?i)normali[sz]"), (0, 255, "(?i)divide"), (0, np.nan, "NaN")]
)
def test_read_rejects_pixels_outside_unit_range(min_value, max_value, message):
    images = torch.linspace(min_value, max_value, 384).view(2, 3, 8, 8)

    with pytest.raises(InputError, match=message):
        read_pixels((images, [0, 1]))


def test_read_clamps_rounding_error_below_zero():
    assert read_pixels((torch.full((2, 3, 8, 8), -3e-8), [0, 1])).min() == 0


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0], "2 images but 1 labels"), ([0, -1], "from -1"), ([0.5, 1], "whole"), (np.eye(2), "one-hot")],
)
def test_load_rejects_invalid_labels(labels, message):
    with pytest.raises(InputError, match=message):
        load_evaluation_split((torch.rand(2, 3, 8, 8), labels))


def test_changing_digits_does_not_affect_next_load():
    load_evaluation_split("digits").labels.zero_()

    assert load_evaluation_split("digits").labels[:10].tolist() == list(range(10))


def test_streamed_parquet_gives_same_weights_without_rereading_row_groups(monkeypatch):
    arrays = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)
    write_parquet("data.parquet", arrays, [0, 1] * 30, ["a", "b"])
    expected_state = train_small_model("data.parquet", "cached", epochs=2)
    row_group_indices = []
    read_row_group = ParquetFile.read_row_group

    def record_row_group(file, index, *arguments, **options):
        row_group_indices.append(index)
        return read_row_group(file, index, *arguments, **options)

    monkeypatch.setattr(ParquetFile, "read_row_group", record_row_group)
    monkeypatch.setattr("askvit.training.preparation.MAX_CACHE_BYTES", 0)
    monkeypatch.setattr("askvit.data.workers.MAX_WORKERS", 1)  # so that every read is in this process

    state = train_small_model("data.parquet", "streamed", epochs=2)

    torch.testing.assert_close(state, expected_state, atol=0, rtol=0)
    assert row_group_indices == [*range(12)] * 3  # for the shapes, the scan and the temporary copy


def test_scan_in_workers_matches_single_process(color_directory, monkeypatch):
    root = Path(shutil.copytree(color_directory, "data"))
    Image.fromarray(np.full((8, 8), 12345, np.uint16)).save(root / "red/16_bit.png")  # makes the cache float
    expected_scan = load_evaluation_split(root).scan(PREPROCESSING, 2**20)
    monkeypatch.setattr("askvit.data.dataset.CHUNK_VALUES", 2000)

    scan = load_evaluation_split(root).scan(PREPROCESSING, 2**20)

    assert scan.digests == expected_scan.digests
    assert torch.equal(scan.data.read(PREPROCESSING), expected_scan.data.read(PREPROCESSING))
    assert not multiprocessing.active_children()


def test_training_with_workers_matches_single_process(color_directory, monkeypatch):
    expected_state = train_small_model(color_directory, "cached", epochs=1)
    monkeypatch.setattr("askvit.data.dataset.CHUNK_VALUES", 2000)
    monkeypatch.setattr("askvit.training.preparation.MAX_CACHE_BYTES", 0)

    state = train_small_model(color_directory, "streamed", epochs=1)

    torch.testing.assert_close(state, expected_state, atol=0, rtol=0)
    assert not multiprocessing.active_children()
