import pytest
import torch
from torch.nn import functional as F
from training_helpers import assert_identical, make_batch

from askvit.options import Recipe
from askvit.training.augment import augment_batch, mix_batch

# A horizontal ramp, with a border of two columns that fills no patch.
RAMP_IMAGES = (0.1 + 0.8 * torch.arange(130) / 130).expand(40, 1, 128, 130)


def augment_ramps(transform):
    return augment_batch(make_batch(RAMP_IMAGES), Recipe(shift=False, **{transform: True}))


def extract_patches(images):
    return images.unfold(2, 16, 16).unfold(3, 16, 16).reshape(-1, 16, 16)


def get_changed_patches(transform):
    """Return the patches that `transform` changes, before and after."""
    originals = extract_patches(RAMP_IMAGES)
    patches = extract_patches(augment_ramps(transform))
    is_changed = (originals != patches).flatten(1).any(1)
    return originals[is_changed], patches[is_changed]


@pytest.mark.parametrize(("flip", "expected_columns"), [(False, {3, 4, 5}), (True, {3, 4, 5, 10, 11, 12})])
def test_images_are_shifted_and_flipped_independently(flip, expected_columns):
    images = torch.zeros(400, 1, 16, 16)
    images[:, :, 8, 4] = 1

    _, _, rows, columns = augment_batch(make_batch(images), Recipe(flip=flip)).nonzero().T

    assert len(rows) == 400
    assert set(rows.tolist()) == {7, 8, 9}
    assert set(columns.tolist()) == expected_columns


@pytest.mark.parametrize("transform", ["patch_crop", "patch_noise", "patch_flip"])
def test_patch_transform_changes_tenth_of_patches(transform):
    _, patches = get_changed_patches(transform)

    assert len(patches) / (40 * 64) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("transform", ["patch_crop", "patch_noise", "patch_flip"])
def test_patch_transform_leaves_border_unchanged(transform):
    assert_identical(augment_ramps(transform)[..., 128:], RAMP_IMAGES[..., 128:])


def test_patch_crop_keeps_80_to_100_percent_of_area():
    originals, patches = get_changed_patches("patch_crop")

    areas = ((patches[:, 0, -1] - patches[:, 0, 0]) / (originals[:, 0, -1] - originals[:, 0, 0])) ** 2
    assert 0.799 < areas.min() < 0.81
    assert 0.99 < areas.max() < 1.001


def test_patch_noise_has_published_standard_deviation():
    originals, patches = get_changed_patches("patch_noise")

    assert float((patches - originals).std()) == pytest.approx(0.00226, rel=0.05)


def test_patch_flip_is_horizontal():
    originals, patches = get_changed_patches("patch_flip")

    assert_identical(patches, originals.flip(2))


def test_cutmix_labels_equal_pixel_fractions():
    labels = torch.arange(40) % 2
    images = labels.float().view(-1, 1, 1, 1).expand(-1, 1, 9, 14)

    mixed_images, probabilities = mix_batch(make_batch(images, labels), Recipe(cutmix=1), num_classes=2)

    assert not torch.equal(mixed_images, images)
    torch.testing.assert_close(probabilities[:, 1], mixed_images.mean((1, 2, 3)))
    assert torch.equal(probabilities.argmax(1), labels)


def test_label_smoothing_matches_torch():
    logits = torch.randn(6, 3)
    labels = torch.arange(6) % 3

    _, probabilities = mix_batch(make_batch(torch.zeros(6, 1, 2, 2), labels), Recipe(label_smoothing=0.2), 3)

    expected = F.cross_entropy(logits, labels, label_smoothing=0.2)
    torch.testing.assert_close(F.cross_entropy(logits, probabilities), expected)
