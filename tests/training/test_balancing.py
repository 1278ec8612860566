import pytest
import torch
from helpers import Wrapped
from torch import nn
from training_helpers import read_record

import askvit
from askvit.runtime.rng import make_generator
from askvit.training import balancing

LABELS = torch.tensor([0] * 90 + [2] * 10)


@pytest.mark.parametrize(("class_sizes", "expected"), [([131, 38, 31], True), ([100, 0, 70], False), ([15, 10], True)])
def test_is_imbalanced_compares_classes_that_occur(class_sizes, expected):
    assert balancing.is_imbalanced(torch.repeat_interleave(torch.tensor(class_sizes))) == expected


def test_balanced_sample_repeats_only_images_of_small_class():
    repeat_counts = balancing.sample_balanced_indices(LABELS, 100, make_generator(0)).bincount(minlength=100)

    assert repeat_counts[:90].sort().values.tolist() == [0] * 40 + [1] * 50
    assert repeat_counts[90:].tolist() == [5] * 10


@pytest.mark.parametrize(("balance", "expected"), [(False, 100), (True, 36)])
def test_effective_count_follows_variance_of_mean(balance, expected):
    assert balancing.compute_effective_count(LABELS, balance) == expected  # 2**2 / (1 / 90 + 1 / 10)


@pytest.mark.parametrize(("options", "expected_threshold"), [({}, 0.5), ({"balance": False}, 0.61)])
def test_imbalanced_data_gets_decision_threshold_of_equal_priors(options, expected_threshold):
    """The classes are N(0.4, 0.1) and N(0.6, 0.1). A prior of 9 to 1 moves the Bayes threshold by 0.05 * ln(9)."""
    torch.manual_seed(0)
    labels = (torch.arange(1000) % 10 == 0).long()
    images = (0.4 + 0.2 * labels + 0.1 * torch.randn(1000)).clamp(0, 1).view(-1, 1, 1, 1).repeat(1, 1, 4, 4)
    images[:, :, 1:] = torch.rand(1000, 1, 3, 4)  # so that no image is a copy of another
    layer = nn.Linear(1, 2)
    module = Wrapped(layer, before=lambda pixels: 10 * (pixels[:, 0, 0, :1] - 0.5))

    askvit.train(module, (images, labels), out="a", eps=0, epochs=1, batch_size=16, lr=0.3, shift=False, **options)

    threshold = 0.5 - layer.bias.diff() / layer.weight[:, 0].diff() / 10
    assert threshold.item() == pytest.approx(expected_threshold, abs=0.04)
    assert read_record("a")["history"][-1]["balanced"] == (not options)
