"""Brightness adds 0.05, 0.1, 0.15, 0.2 and 0.3 to a gray image, so a threshold's accuracies have closed forms."""

import json

import pytest
import torch
from torch import nn

import askvit
from askvit.evaluation.corruptions_result import ALEXNET_ERRORS, CorruptionResult
from askvit.report.summary import summarize_result
from askvit.threat_models.corruptions.threat_model import Corruptions

THREAT = "corruptions:only=brightness"
# Class 0 fails never, from severity 4 and from severity 2. Class 1 is right always, and from severity 3 only.
GRAY_VALUES = torch.tensor([0.1, 0.32, 0.42, 0.8, 0.38])
DATA = (GRAY_VALUES.view(-1, 1, 1, 1).repeat(1, 1, 8, 8), torch.tensor([0, 0, 0, 1, 1]))
EXPECTED_ACCURACIES = {1: 4 / 5, 2: 3 / 5, 3: 4 / 5, 4: 3 / 5, 5: 3 / 5}


class MeanThreshold(nn.Module):
    def forward(self, images):
        excess = images.mean((1, 2, 3)) - 0.5
        return torch.stack([-excess, excess], dim=1)


class NoisyThreshold(MeanThreshold):
    def forward(self, images):
        return super().forward(images + 0.002 * torch.randn(len(images), 1, 1, 1))


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("corruptions")


@pytest.fixture(scope="module")
def result(output_directory):
    return askvit.evaluate(MeanThreshold(), DATA, threat=THREAT, eps="1,2,4,5", out=output_directory)


def make_corruption_result(is_correct, copy_groups=None, eps=5):
    copy_groups = torch.arange(len(is_correct)) if copy_groups is None else copy_groups
    conditions = Corruptions(eps).get_conditions()
    return CorruptionResult("published", conditions, is_correct, is_correct.all(1), copy_groups, True)


def test_table_counts_images_that_are_misclassified_when_clean(result):
    assert result.corruptions.accuracies == {"brightness": EXPECTED_ACCURACIES}


def test_mean_accuracy_is_the_mean_of_the_table(result):
    assert result.corruptions.mean_accuracy == pytest.approx(17 / 25)


def test_robust_images_are_correct_when_clean_and_under_every_severity(result):
    assert result.robust.tolist() == [True, False, False, True, False]


def test_image_that_is_misclassified_when_clean_is_not_broken(result):
    assert result.attacks[0].broken.tolist() == [False, True, True, False, False]


def test_curve_follows_the_mildest_misclassified_severity(result):
    assert result.curve == {1: 4 / 5, 2: 3 / 5, 4: 2 / 5, 5: 2 / 5}


def test_curve_classifies_each_condition_once(result):
    assert result.attacks[0].pass_counter.forward <= 5 * (5 + 2)  # the verifier and the scheduler add two


def test_stored_result_labels_the_corruptions_as_generated(result, output_directory):
    assert json.loads((output_directory / "result.json").read_text())["corruptions"]["source"] == "generated"


def test_generated_corruptions_have_no_mce(result):
    assert result.corruptions.mce is None


def test_summary_names_the_mean(result):
    assert "Mean corruption accuracy is 68.0%" in " ".join(summarize_result(result.to_dict()))


def test_report_has_the_table(result, output_directory):
    assert "<th>brightness</th><td><b>68.0%</b></td><td>80.0%</td>" in (output_directory / "report.html").read_text()


@pytest.mark.parametrize(
    "model", [lambda images: (images.mean((1, 2, 3)) > 0.5).long(), NoisyThreshold()], ids=["labels", "stochastic"]
)
def test_table_needs_only_one_predicted_label(model):
    result = askvit.evaluate(model, DATA, threat=THREAT)

    assert result.corruptions.accuracies == {"brightness": EXPECTED_ACCURACIES}


def test_called_verdict_returns_the_mildest_misclassified_image():
    images, labels = DATA

    corrupted = askvit.attacks.Verdict()(MeanThreshold(), images[1:3], labels[1:3], threat=THREAT)

    assert corrupted.mean((1, 2, 3)).tolist() == pytest.approx([0.52, 0.52], abs=1 / 255)


def test_alexnet_errors_give_an_mce_of_one():
    errors = torch.tensor(list(ALEXNET_ERRORS.values())).repeat(5)
    is_correct = (torch.arange(2000)[:, None] + 0.5) / 2000 >= errors

    assert make_corruption_result(is_correct).mce == pytest.approx(1, abs=1e-3)


def test_mce_requires_all_severities():
    assert make_corruption_result(torch.ones(2, 60, dtype=torch.bool), eps=4).mce is None


def test_interval_of_all_or_nothing_images_is_agresti_coull():
    is_correct = (torch.arange(100) < 80)[:, None].repeat(1, 75)

    assert make_corruption_result(is_correct).mean_accuracy_interval == pytest.approx((0.7104, 0.8674), abs=1e-4)


def test_interval_counts_copies_once():
    is_correct = torch.rand(20, 75, generator=torch.Generator().manual_seed(0)) < 0.7

    with_copies = make_corruption_result(is_correct.repeat(3, 1), torch.arange(20).repeat(3))

    assert with_copies.mean_accuracy_interval == pytest.approx(
        make_corruption_result(is_correct).mean_accuracy_interval
    )
