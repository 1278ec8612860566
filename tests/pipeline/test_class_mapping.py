"""The data's classes are matched to the model's outputs."""

import unicodedata

import pytest
import torch
from helpers import CLASS_COLORS, write_classes
from torch import nn
from torchvision.models import ResNet18_Weights

import askvit
from askvit import InputError
from askvit.classifiers import wordnet
from askvit.data.arrays import from_arrays
from askvit.pipeline.class_mapping import map_labels, select_shared_classes

IMAGENET_IDS = tuple(wordnet.get_imagenet_classes())
IMAGENET_WORDS = list(wordnet.get_imagenet_classes().values())
MOBILENET_NAMES = wordnet.to_imagenet_ids(["background", *IMAGENET_WORDS])


def match_labels(labels, model_names, class_names=None, output_count=None):
    data = from_arrays("data", torch.zeros(len(labels), 1, 1, 1), labels, class_names)
    data = select_shared_classes(data, model_names)
    return map_labels(data, model_names, output_count or len(model_names)).labels.tolist()


def test_ordered_imagenet_words_match_by_position():
    assert match_labels([134, 517, 638, 639], IMAGENET_IDS, IMAGENET_WORDS) == [134, 517, 638, 639]


def test_torchvision_names_match_in_any_order():
    names = [name.replace(" ", "_") for name in ResNet18_Weights.DEFAULT.meta["categories"]]

    assert match_labels(names, IMAGENET_IDS) == list(range(1000))


def test_imagenet_homonyms_are_matched_by_elimination():
    names = ["crane", "crane2", "maillot", "maillot, tank suit", "Cardigan", "cardigan"]

    assert match_labels(names, IMAGENET_IDS) == [134, 517, 638, 639, 264, 474]


def test_lone_imagenet_homonym_is_refused():
    with pytest.raises(InputError, match="crane"):
        match_labels(["crane", "goldfish"], IMAGENET_IDS)


def test_cifar100_misspelling_matches_in_both_directions():
    other_names = tuple(f"class {index}" for index in range(99))

    assert match_labels([0], (*other_names, "crab"), ("cra", *other_names)) == [99]
    assert match_labels(["crab"], ("cra", *other_names)) == [0]


def test_class_names_match_across_unicode_forms():
    assert match_labels([unicodedata.normalize("NFD", "café")], ("tea", "café")) == [1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["n01440764", "goldfish"], [1, 2]), ([0, 999], [1, 1000]), ([1, 1000], [1, 1000])],
)
def test_background_output_is_skipped(labels, expected):
    assert match_labels(labels, MOBILENET_NAMES) == expected


def test_1001_unnamed_outputs_start_with_background():
    assert match_labels(["n01440764"], None, output_count=1001) == [1]


def test_indices_of_unknown_origin_are_refused_for_1001_outputs():
    with pytest.raises(InputError, match="from 0 or from 1"):
        match_labels([1, 2], MOBILENET_NAMES)


def test_directories_match_run_classes_by_name(run, tmp_path):
    write_classes(tmp_path / "data", {"Green": CLASS_COLORS["green"], "red": CLASS_COLORS["red"]}, seed=1)
    (tmp_path / "data/blue").mkdir()

    assert askvit.evaluate(run, "data", eps=0).clean_accuracy == 1


def test_unknown_class_is_refused():
    with pytest.raises(InputError, match="does not know: pink"):
        match_labels(["red", "pink"], ("blue", "green", "red"))


@pytest.mark.parametrize(
    ("names", "output_count", "expected"), [(("2", "10"), 12, [2, 10]), (("n01443537", "n15075141"), 1000, [1, 999])]
)
def test_numbered_directories_and_wordnet_ids_select_unnamed_outputs(names, output_count, expected, tmp_path):
    write_classes(tmp_path / "data", dict.fromkeys(names, (0, 0, 0)), count=1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, output_count))

    assert askvit.evaluate(model, "data", eps=0).labels.tolist() == expected


def test_wordnet_ids_are_refused_for_other_unnamed_outputs():
    with pytest.raises(InputError, match="cannot be matched"):
        match_labels(["n01443537", "n15075141"], None, output_count=12)
