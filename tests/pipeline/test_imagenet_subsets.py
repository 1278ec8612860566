"""Evaluation of ImageNet and mini-ImageNet models on data that has a subset of ImageNet's classes."""

import numpy as np
import pytest
import torch
from torch import nn

import askvit
from askvit.classifiers import wordnet

IMAGENET_IDS = list(wordnet.get_imagenet_classes())


class PixelLookup(nn.Module):
    """The last logit is always the highest. The first pixel encodes the index of the second highest."""

    def __init__(self, num_classes):
        super().__init__()
        self.num_classes = num_classes

    def forward(self, x):
        logits = -((x[:, 0, 0, :1] * 1000 - torch.arange(self.num_classes)) ** 2)
        return logits.index_fill(1, torch.tensor(self.num_classes - 1), 1)


def get_sorted_ids(title):
    return sorted(wordnet.get_subset_ids(title))


def write_encoded_images(class_ids, model_class_ids=IMAGENET_IDS):
    """Write one image for each of `class_ids`, whose pixel encodes its index in `model_class_ids`."""
    indices = [model_class_ids.index(name) if name in model_class_ids else 0 for name in class_ids]
    np.savez("data.npz", images=np.array(indices, np.float32).reshape(-1, 1, 1, 1) / 1000, labels=class_ids)
    return "data.npz"


@pytest.mark.parametrize("title", wordnet.SUBSETS)
def test_known_subset_restricts_logits_in_scoring_and_attacks(title):
    class_ids = get_sorted_ids(title)
    is_correct_by_call = []

    def record_predictions(model, images, labels, threat):
        is_correct_by_call.append(torch.equal(model(images).argmax(1), labels))
        return images

    result = askvit.evaluate(PixelLookup(1000), write_encoded_images(class_ids), attacks=record_predictions, limit=50)

    assert result.clean_accuracy == 1
    assert is_correct_by_call == [True]
    assert result.class_names == class_ids
    assert f"Only the {len(class_ids)} of the model's 1,000 outputs that {title}" in " ".join(result.notes)


@pytest.mark.parametrize("title", wordnet.SUBSETS)
def test_restrict_classes_false_keeps_all_logits_for_known_subset(title):
    data = write_encoded_images(get_sorted_ids(title))

    assert askvit.evaluate(PixelLookup(1000), data, eps=0, restrict_classes=False).clean_accuracy == 0


def test_unknown_subset_keeps_all_logits():
    data = write_encoded_images(get_sorted_ids("ImageNet-A")[1:])

    result = askvit.evaluate(PixelLookup(1000), data, eps=0)

    assert result.clean_accuracy == 0
    assert "All 1,000 outputs compete." in result.notes


def test_restrict_classes_restricts_logits_for_unknown_subset():
    data = write_encoded_images(get_sorted_ids("ImageNet-A")[1:])

    assert askvit.evaluate(PixelLookup(1000), data, eps=0, restrict_classes=True).clean_accuracy == 1


@pytest.mark.parametrize(("title", "shared_class_count"), [("ImageNet-A", 19), ("ImageNet-R", 21)])
def test_mini_imagenet_model_is_scored_on_shared_classes(title, shared_class_count):
    model_class_ids = get_sorted_ids("mini-ImageNet")
    data = write_encoded_images(get_sorted_ids(title), model_class_ids)

    result = askvit.evaluate(PixelLookup(100), data, classes=model_class_ids, eps=0)

    assert result.image_count == shared_class_count
    assert result.clean_accuracy == 1
    assert f"{shared_class_count} of {title}'s 200" in result.notes[0]


def test_imagenet_classes_match_by_their_words():
    np.savez("data.npz", images=np.zeros((3, 1, 1, 1)), labels=["Goldfish", "great_white_shark", "tench, Tinca tinca"])
    class_names = list(wordnet.get_imagenet_classes().values())

    result = askvit.evaluate(PixelLookup(1000), "data.npz", classes=class_names, eps=0)

    assert result.labels.tolist() == [1, 2, 0]
