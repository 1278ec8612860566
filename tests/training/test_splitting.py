import json
from pathlib import Path

import pytest
import torch
from synthetic_images import make_copies, make_photos, write_images
from torch import nn

from askvit.data.splits import load_evaluation_split
from askvit.options import TrainOptions
from askvit.storage.serialization import ignore_progress
from askvit.training.preparation import prepare_training_data
from askvit.training.splitting import split_images


def make_image_set(count):
    return load_evaluation_split((torch.zeros(count, 1, 2, 2), torch.arange(count) % 2))


def prepare_data(checkpoint):
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))
    return prepare_training_data(module, "data", TrainOptions(), {}, ignore_progress, checkpoint)


@pytest.fixture
def data_with_copies():
    photos = make_photos(50)
    write_images("data", photos)
    write_images("data", make_copies(photos), ".bmp")
    return load_evaluation_split("data")


def test_split_without_copies_equals_that_of_0_4_2():
    stored_result = Path(__file__).parents[1] / "golden/format_1/verdict_result/result.json"
    digits = load_evaluation_split("digits")

    split = split_images(digits, torch.arange(len(digits)), has_test_split=False)

    assert split.held_out_indices.tolist() == json.loads(stored_result.read_text())["per_image"]["row"]


@pytest.mark.parametrize(("group_count", "copy_count"), [(100, 2), (8, 30), (5, 2)])
def test_each_group_is_in_one_nonempty_split(group_count, copy_count):
    groups = torch.arange(group_count).repeat(copy_count)

    split = split_images(make_image_set(len(groups)), groups, has_test_split=False)

    parts = (split.training_indices, split.validation_indices, split.held_out_indices)
    group_counts = [len(groups[indices].unique()) for indices in parts]
    assert sum(group_counts) == group_count
    assert min(group_counts) > 0


def test_one_copy_leaves_other_held_out_images_unchanged():
    images = make_image_set(100)
    groups = torch.arange(100)
    expected = set(split_images(images, groups, has_test_split=False).held_out_indices.tolist())
    groups[99] = 1

    actual = set(split_images(images, groups, has_test_split=False).held_out_indices.tolist())

    assert actual - {1, 99} == expected - {1, 99}


def test_fewer_than_five_distinct_images_still_train():
    split = split_images(make_image_set(20), torch.arange(20) % 2, has_test_split=False)

    assert len(split.training_indices) == 14


def test_new_run_keeps_copies_together(data_with_copies):
    training_names = prepare_data(checkpoint=None).training.get_names()

    assert len({Path(name).stem for name in training_names}) * 2 == len(training_names)


def test_checkpoint_of_0_4_2_keeps_its_split(data_with_copies):
    expected = data_with_copies.split_stratified(20, seed=0)[0].split_stratified(8, seed=0)[0]

    assert prepare_data(checkpoint={"format_version": 1}).training.get_names() == expected.get_names()


def test_checkpoint_of_0_4_2_keeps_full_decoding(data_with_copies):
    assert not prepare_data(checkpoint={"format_version": 1}).preprocessing.allow_draft


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [([900, 100], [90, 20]), ([40] * 10, [8] * 10), ([5000, 5000], [500, 500])]
)
def test_small_classes_give_up_to_a_fifth_for_validation(class_sizes, expected):
    labels = torch.repeat_interleave(torch.tensor(class_sizes))
    images = load_evaluation_split((torch.zeros(len(labels), 1, 2, 2), labels))

    split = split_images(images, torch.arange(len(labels)), has_test_split=True)

    assert labels[split.validation_indices].bincount().tolist() == expected
