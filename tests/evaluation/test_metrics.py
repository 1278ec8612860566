from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import askvit
from askvit.cli import main
from askvit.evaluation.metrics import compute_interval
from askvit.report.statistics import compute_wilson_interval
from askvit.runtime.plugins import import_plugin

MODEL = "model.py:Brightness"
MODEL_SOURCE = """
from torch import nn
class Brightness(nn.Module):
    def forward(self, images):
        return images.mean((1, 2, 3)) - 0.5
"""


@pytest.fixture(autouse=True)
def write_model(scratch_directory):
    Path("model.py").write_text(MODEL_SOURCE)


def make_data(*groups):
    """Return distinct images from groups of (count, brightness, label)."""
    brightness = torch.cat([torch.full((count,), value) for count, value, _ in groups])
    noise = torch.rand(len(brightness), 1, 8, 8, generator=torch.Generator().manual_seed(0))
    images = brightness.view(-1, 1, 1, 1) + 0.2 * (noise - noise.mean((1, 2, 3), keepdim=True))
    return images, torch.cat([torch.full((count,), label) for count, _, label in groups])


def make_imbalanced_data():
    """Class 0 has 180 robust images. Of class 1's 20 images, all are correct and 5 are robust at eps 0.1."""
    return make_data((180, 0.2, 0), (5, 0.8, 1), (15, 0.55, 1))


def test_majority_class_model_fails_gate():
    result = askvit.evaluate(MODEL, make_data((380, 0.2, 0), (20, 0.2, 1)), eps=0.1)

    assert result.robust_accuracy == 0.95
    assert "predicts '0' for every image" in result.warnings[0]
    assert not result.meets(0.9)


def test_nearly_constant_model_is_at_chance_of_majority_class():
    result = askvit.evaluate(MODEL, make_data((380, 0.2, 0), (19, 0.2, 1), (1, 0.8, 1)), eps=0.1)

    assert "chance, which is 95.0%" in result.warnings[0]


def test_model_that_finds_rare_class_at_cost_of_accuracy_is_reliable():
    result = askvit.evaluate(MODEL, make_data((340, 0.2, 0), (40, 0.8, 0), (20, 0.8, 1)), eps=0.1)

    assert result.clean_accuracy == 0.9
    assert result.reliable


def test_balanced_and_worst_class_accuracy():
    result = askvit.evaluate(MODEL, make_imbalanced_data(), eps=0.1)

    assert result.robust_accuracy == 0.925
    assert result.balanced_clean_accuracy == 1
    assert result.balanced_robust_accuracy == 0.625
    assert result.worst_class_robust_accuracy == 0.25


def test_class_gate_uses_interval_of_worst_class():
    result = askvit.evaluate(MODEL, make_imbalanced_data(), eps=0.1)
    lower_bound, _ = compute_wilson_interval(5, 20)

    assert result.meets(0.85, class_robust_accuracy=lower_bound)
    assert not result.meets(0.85, class_robust_accuracy=lower_bound + 0.001)


def test_cli_leads_with_balanced_accuracy_and_fails_class_gate(capsys):
    images, labels = make_imbalanced_data()
    np.savez("data.npz", images=images.numpy(), labels=labels.numpy())
    gates = ["--require-robust", "0.8", "--require-class-robust", "0.4"]

    with pytest.raises(SystemExit, match="1"):
        main(["evaluate", MODEL, "--data", "data.npz", "--eps", "0.1", *gates])

    output = capsys.readouterr().out
    assert output.index("62.5% robust") < output.index("Robust accuracy is 92.5%")
    assert "Passed: 80.0% robust accuracy is required," in output
    assert "Failed: 40.0% robust accuracy is required of every class, and for '1'" in output


def test_copies_count_once_in_interval():
    images, labels = make_data((4, 0.2, 0), (4, 0.8, 1))

    result = askvit.evaluate(MODEL, (images.repeat(30, 1, 1, 1), labels.repeat(30)), eps=0.1)

    assert result.to_dict()["robust_accuracy_interval"] == compute_wilson_interval(8, 8)
    assert not result.meets(0.95)


def test_copies_count_once_in_paired_test():
    images, labels = make_data((4, 0.2, 0), (4, 0.8, 1))
    data = images.repeat(30, 1, 1, 1), labels.repeat(30)
    askvit.evaluate(import_plugin(MODEL)(), data, eps=0, out="first")
    askvit.evaluate(MODEL, data, eps=0, mean="0.6", std="1", out="second")

    table = askvit.compare("first", "second")

    second_row = dict(zip(table.header, table.rows[1], strict=True))
    assert second_row["Shared"] == "8"
    assert second_row["Lost"] == "4"
    assert second_row["p"] == "0.125"


@pytest.mark.parametrize(("correct_count", "image_count"), [(0, 10), (10, 10), (50, 100), (362, 1000)])
def test_interval_matches_scipy(correct_count, image_count):
    expected = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    indices = torch.arange(image_count)

    assert compute_interval(indices < correct_count, copy_groups=indices) == pytest.approx(tuple(expected))
