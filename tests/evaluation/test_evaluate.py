import json
import re
from pathlib import Path

import pytest
import torch
from helpers import Linear, Wrapped, write_classes
from torch import nn

import askvit
from askvit.runtime.preprocess_config import PreprocessConfig


class ThresholdModel(nn.Module):
    def forward(self, images):
        return images.mean((1, 2, 3)) - 0.5


def make_attack(broken_indices):
    """Return an attack that breaks exactly these images of class 1 for `ThresholdModel`."""

    def darken_images(model, images, labels, threat):
        images = images.clone()
        images[broken_indices] = 0.49
        return images

    return darken_images


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """An evaluation of 100 images, of which 80 are correct and 30 of those are broken."""
    directory = tmp_path_factory.mktemp("evaluation")
    images = torch.rand(100, 1, 2, 2, generator=torch.Generator().manual_seed(0)) / 20 + 0.51
    labels = (torch.arange(100) < 80).long()
    askvit.evaluate(ThresholdModel(), (images, labels), eps=0.1, attacks=make_attack(slice(30)), out=directory)
    return directory


def test_robust_accuracy_is_worst_case_per_image():
    data = torch.full((10, 1, 2, 2), 0.51), torch.ones(10)
    attacks = [make_attack([0, 1, 2]), make_attack([2, 3])]

    record = askvit.evaluate(ThresholdModel(), data, eps=0.1, attacks=attacks).to_dict()

    assert [attack["accuracy"] for attack in record["attacks"]] == [0.7, 0.8]
    assert record["robust_accuracy"] == 0.6


def test_result_file_stores_metrics(output_directory):
    expected = {
        "format_version": 1,
        "images": 100,
        "clean_accuracy": 0.8,
        "robust_accuracy": 0.5,
        "success_rate": 0.375,
        "reliable": False,
    }

    record = json.loads((output_directory / "result.json").read_text())

    assert {key: record[key] for key in expected} == expected


def test_report_states_confidence_interval_of_upper_bound(output_directory):
    page = (output_directory / "report.html").read_text()

    assert re.search(r"Robust accuracy is 50\.0% \(95% .*40\.4% to 59\.6%\)", page)
    assert "upper bound" in page


def test_report_is_self_contained(output_directory):
    page = (output_directory / "report.html").read_text()

    assert page.count("data:image/png") == 24
    assert "http" not in page
    assert "<script" not in page


def test_report_escapes_class_names(tmp_path):
    write_classes(tmp_path / "data", {"<script>x": (0, 0, 0), "{{7*7}}": (255, 255, 255)})

    askvit.evaluate(ThresholdModel(), "data", eps=0.6, attacks="fgsm", out="out")

    page = Path("out/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;x" in page
    assert "{{7*7}}" in page


def test_zero_eps_scores_clean_images_only():
    model = Linear(count=20)

    result = askvit.evaluate(model, model.data, eps=0, attacks="autoattack")

    assert torch.equal(result.robust, result.clean)
    assert result.attacks == []
    assert not result.reliable


def test_transfer_from_same_model_finds_exact_robust_set():
    model = Linear(count=40)
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(model, model.data, eps=eps, transfer_from=model)

    assert torch.equal(result.is_robust, model.compute_distances("linf") > eps)


def test_transfer_from_other_model_gives_no_robust_accuracy():
    model = Linear(count=40)
    eps = model.get_median_eps("linf")
    exact_accuracy = int((model.compute_distances("linf") > eps).sum()) / 40

    result = askvit.evaluate(model, model.data, eps=eps, transfer_from=Linear(seed=1))

    assert result.transfer_accuracy > exact_accuracy
    assert result.robust is None
    assert result.to_dict()["robust_accuracy"] is None
    assert not result.reliable


def test_transfer_adapts_image_size_and_class_order(run):
    network = Wrapped(askvit.load(run), before=nn.AvgPool2d(2), after=lambda logits: logits.flip(1))
    metadata = askvit.models.ModelMetadata(
        "flipped", preprocessing=PreprocessConfig((3, 16, 16)), class_names=("red", "green", "blue")
    )

    result = askvit.evaluate(run, eps=0.5, transfer_from=askvit.models.Model(network, metadata))

    assert result.clean_accuracy == 1
    assert result.transfer_accuracy < 0.1
