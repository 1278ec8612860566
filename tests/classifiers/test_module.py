from dataclasses import replace

import pytest
import torch
from torch import nn

from askvit.classifiers.counting import PassCounter
from askvit.classifiers.eot import EOT_SAMPLES
from askvit.classifiers.module import ModuleClassifier

CPU = torch.device("cpu")
IMAGES = torch.linspace(0.1, 0.9, 20).view(5, 4, 1, 1)


def test_class_indices_select_logits():
    classifier = ModuleClassifier(nn.Flatten(), CPU, class_indices=[3, 0])

    assert torch.equal(classifier.compute_logits(IMAGES), IMAGES.flatten(1)[:, [3, 0]])


def test_pass_counter_counts_each_eot_sample_and_loss_column():
    classifier = ModuleClassifier(nn.Flatten(), CPU, batch_size=2, eot_samples=3)

    classifier.compute_gradient(IMAGES, lambda logits: logits[:, :2])

    assert classifier.pass_counter == PassCounter(forward=15, backward=30)


def test_variants_share_pass_counter():
    classifier = ModuleClassifier(nn.Flatten(), CPU)

    replace(classifier, class_indices=[0, 1]).forward(IMAGES)

    assert classifier.pass_counter.forward == 5


@pytest.mark.parametrize(("dropout_rate", "expected"), [(0, 1), (0.5, EOT_SAMPLES)])
def test_eot_is_enabled_only_for_stochastic_module(dropout_rate, expected):
    torch.manual_seed(0)
    classifier = ModuleClassifier(nn.Sequential(nn.Flatten(), nn.Dropout(dropout_rate)), CPU)

    assert classifier.adapt_to_outputs(IMAGES).eot_samples == expected


def test_final_softmax_is_inverted():
    classifier = ModuleClassifier(nn.Sequential(nn.Flatten(), nn.Softmax(1)), CPU).adapt_to_outputs(IMAGES)

    torch.testing.assert_close(classifier.compute_logits(IMAGES), IMAGES.flatten(1).log_softmax(1))
