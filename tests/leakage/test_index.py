from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save
from synthetic_images import make_copies, make_parts, make_photos

from askvit.data.splits import load_evaluation_split
from askvit.leakage import TrainingImageIndex, compute_descriptors, find_copies
from askvit.runtime.pixels import hash_images
from askvit.runtime.preprocess_config import PreprocessConfig

EDITS = [(1, "JPEG"), (2, "PNG"), (2, "JPEG")]


def build_index(images):
    descriptors = compute_descriptors(images)
    radii = find_copies(hash_images(images), descriptors, torch.arange(len(images)) % 2).radii
    return TrainingImageIndex().add_images(hash_images(images), descriptors.spectra, radii)


def count_matches(index, images):
    return int(index.match_images(hash_images(images), compute_descriptors(images).spectra).sum())


def make_noise(count, size, low, high):
    return torch.randint(low, high, (count, 3, size, size), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize("edit", EDITS)
def test_edited_photos_match(edit):
    photos = make_photos(200)

    assert count_matches(build_index(photos), PreprocessConfig((3, 32, 32))(make_copies(photos, *edit))) == 200


@pytest.mark.parametrize("edit", EDITS)
def test_edited_white_noise_matches(edit):
    noise = make_noise(200, 16, 0, 256)[:, :1].repeat(1, 3, 1, 1)

    assert count_matches(build_index(noise), PreprocessConfig((3, 16, 16))(make_copies(noise, *edit))) == 200


def test_copies_match_at_another_input_size():
    photos = make_photos(50)

    assert count_matches(build_index(photos), PreprocessConfig((3, 64, 64))(photos)) == 50


def test_copies_in_the_training_set_do_not_prevent_matching_a_third_version():
    photos = make_photos(100)
    index = build_index(torch.cat([photos, make_copies(photos)]))

    assert count_matches(index, PreprocessConfig((3, 32, 32))(make_copies(photos, 2))) == 100


def test_unrelated_photos_do_not_match():
    assert count_matches(build_index(make_photos(1200)), make_photos(500, seed=1)) == 0


@pytest.mark.parametrize("max_shift", [0, 2, 6])
@pytest.mark.parametrize("noise_std", [1, 4])
def test_parts_on_a_production_line_do_not_match(max_shift, noise_std):
    parts = make_parts(500, max_shift, noise_std)

    assert count_matches(build_index(parts[:400]), parts[400:]) == 0


def test_other_digits_do_not_match():
    digits = load_evaluation_split("digits").read(PreprocessConfig((1, 8, 8)))

    assert count_matches(build_index(digits[:1400]), digits[1400:]) == 0


@pytest.mark.parametrize("training_count", [4, 100])
@pytest.mark.parametrize("size", [8, 64])
def test_noisy_images_of_the_same_colors_do_not_match(training_count, size):
    images = make_noise(200, size, 10, 70)
    images[::2] += 150

    assert count_matches(build_index(images[:training_count]), images[100:]) == 0


def test_constant_images_match_only_exactly():
    images = torch.arange(10, dtype=torch.uint8).view(10, 1, 1, 1).repeat(1, 3, 8, 8)

    assert count_matches(build_index(images[:5]), images) == 5


def test_index_matches_after_serialization():
    photos = make_photos(20)

    index = TrainingImageIndex.from_tensors(load(save(build_index(photos).to_tensors())))

    assert count_matches(index, make_copies(photos)) == 20


def test_indexes_without_digests_are_compared_by_codes():
    photos = make_photos(20)
    first, repeated, other = (
        replace(build_index(images), digests=frozenset()) for images in (photos[:10], photos[:10], photos[10:])
    )

    assert first == repeated
    assert first != other


def test_index_takes_48_bytes_per_image():
    tensors = build_index(make_photos(100)).to_tensors()

    assert sum(tensor.nbytes for tensor in tensors.values()) == 48 * 100 + 8


def test_stored_code_of_a_fixed_image_never_changes():
    image = (torch.arange(3 * 20 * 30) ** 2 % 251).view(1, 3, 20, 30).byte()

    index = TrainingImageIndex().add_images(
        hash_images(image), compute_descriptors(image).spectra, torch.tensor([2000.0])
    )

    assert index.codes.numpy().tobytes().hex() == "d497d2ff1e536418cab18d2ae79860db39a2f0c6c2c6b0304243d91734872d2d"


def test_code_distance_reveals_nothing_beyond_a_few_radii():
    spectra = compute_descriptors(make_photos(2)).spectra
    nearby_spectrum = spectra[0] + (spectra[1] - spectra[0]) // 4
    radius = (nearby_spectrum - spectra[0]).double().norm() / 4

    codes = (
        TrainingImageIndex()
        .add_images([b"a", b"b"], torch.stack([spectra[0], nearby_spectrum]), radius.expand(2))
        .codes
    )

    assert sum(byte.bit_count() for byte in (codes[0] ^ codes[1]).tolist()) == pytest.approx(128, abs=24)
