import pytest
import torch

from askvit import InputError
from askvit.threat_models.patch import Patch, crop_patches, paste_patches
from askvit.threat_models.registry import make_threat_model

CLEAN = torch.full((400, 3, 5, 7), 0.5)


def test_paste_patches_equals_slice_assignment():
    contents = torch.rand(1, 3, 2, 2)
    expected_images = CLEAN[:1].clone()
    expected_images[:, :, 1:3, 4:6] = contents

    assert torch.equal(paste_patches(CLEAN[:1], contents, torch.tensor([[1, 4]])), expected_images)


def test_crop_patches_equals_slicing():
    images = torch.rand(1, 3, 5, 7)

    assert torch.equal(crop_patches(images, torch.tensor([[1, 4]]), 2), images[:, :, 1:3, 4:6])


@pytest.mark.parametrize(
    ("pixels", "expected_side"), [([], 0), ([(4, 6)], 1), ([(0, 1), (1, 3)], 3), ([(0, 0), (4, 0)], 5)]
)
def test_distance_is_side_of_smallest_covering_square(pixels, expected_side):
    images = CLEAN[:1].clone()
    for y, x in pixels:
        images[0, 1, y, x] += 1e-6

    assert Patch(2).compute_distance(images, CLEAN[:1]) == expected_side


def test_samples_have_the_patch_size():
    images = Patch(3).sample_parameters(CLEAN, torch.Generator().manual_seed(0))

    assert Patch(3).compute_distance(images, CLEAN).unique().tolist() == [3]


def test_samples_reach_every_location():
    images = Patch(3).sample_parameters(CLEAN, torch.Generator().manual_seed(0))

    assert len((images != CLEAN).unique(dim=0)) == 3 * 5


def test_size_0_changes_nothing():
    assert torch.equal(Patch(0).sample_parameters(CLEAN, torch.Generator()), CLEAN)


@pytest.mark.parametrize(("shape", "expected_size"), [((3, 32, 32), 4), ((3, 224, 320), 28), ((1, 6, 6), 1)])
def test_default_size_follows_the_image(shape, expected_size):
    assert make_threat_model(threat="patch", shape=shape) == Patch(expected_size)


@pytest.mark.parametrize("size", ["0.1", "2.5", "6"])
def test_fractional_or_oversized_patch_is_refused(size):
    with pytest.raises(InputError, match="an integer of at most 5"):
        make_threat_model(threat=f"patch:size={size}", shape=(3, 5, 7))
