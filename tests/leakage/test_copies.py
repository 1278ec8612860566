import pytest
import torch
from synthetic_images import make_copies, make_parts, make_photos

from askvit.data.splits import load_evaluation_split
from askvit.leakage import Descriptors, compute_descriptors, find_copies
from askvit.runtime.pixels import hash_images
from askvit.runtime.preprocess_config import PreprocessConfig


def get_groups(*batches):
    image_digests = [digest for batch in batches for digest in hash_images(batch)]
    descriptors = Descriptors.concat([compute_descriptors(batch) for batch in batches])
    return find_copies(image_digests, descriptors, torch.arange(len(image_digests)) % 2).groups.tolist()


def test_exact_copies_share_the_lowest_index():
    assert get_groups(make_photos(3)[[0, 1, 0, 2, 1]]) == [0, 1, 0, 3, 1]


def test_single_image_is_its_own_group():
    assert get_groups(make_photos(1)) == [0]


def test_reencoded_and_resized_copies_are_grouped_across_tree_leaves():
    photos = make_photos(400)

    assert get_groups(photos, make_copies(photos), make_copies(photos, 2)) == [*range(400)] * 3


@pytest.mark.parametrize("max_shift", [0, 2, 6])
def test_parts_on_a_production_line_are_not_grouped(max_shift):
    assert get_groups(make_parts(400, max_shift, noise_std=2)) == [*range(400)]


def test_digits_hold_no_copies():
    digits = load_evaluation_split("digits")
    scan = digits.scan(PreprocessConfig((1, 8, 8)))

    assert find_copies(scan.digests, scan.descriptors, digits.labels).groups.tolist() == [*range(1797)]


def test_many_photos_of_each_of_several_products_are_not_grouped():
    noise = torch.randn(200, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    images = (make_photos(10).repeat(20, 1, 1, 1) + 3 * noise).clamp(0, 255).byte()

    assert get_groups(images) == [*range(200)]
