import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import askvit
from askvit.cli import app, main
from askvit.report.evaluation import read_report_values, write_report
from askvit.report.findings import describe_weaknesses
from askvit.report.next_steps import suggest_after_evaluation
from askvit.report.per_image import make_confusion_matrix

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden/format_1"
MODEL = f"{__file__}:Brightness"
# Under Linf 0.1, rows 1 and 2 are broken, and row 5 is misclassified.
BRIGHTNESS = [0.2, 0.42, 0.48, 0.7, 0.9, 0.3]
LABELS = [0, 0, 0, 1, 1, 1]


class Brightness(nn.Module):
    def forward(self, images):
        brightness = images.mean((1, 2, 3))
        return torch.stack([0.5 - brightness, brightness - 0.5], dim=1)


def classify(images):
    return Brightness()(images)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    np.savez(root / "it's data.npz", images=np.float32(BRIGHTNESS).reshape(-1, 1, 1, 1), labels=LABELS)
    flags = ["--data", str(root / "it's data.npz"), "--classes", "dark,<b>", "--eps", "0.1", "--attacks", "pgd"]
    with pytest.raises(SystemExit):
        main(["evaluate", MODEL, *flags, "--out", str(root / "out"), "--require-robust", "0.1"])
    return root / "out"


@pytest.fixture(scope="module")
def result(directory):
    return read_report_values(directory)


@pytest.fixture(scope="module")
def page(directory):
    return (directory / "report.html").read_text()


def test_report_shows_gate_of_command(page):
    assert "Failed: 1 of 1 requirements not met." in page


def test_report_doubts_measurement_without_full_suite(page):
    assert "No full attack suite ran, only pgd." in page


def test_report_has_model_hash_and_date(page, result):
    assert result["model_hash"] in page
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", page)


def test_pictures_have_confidences(page):
    assert "54.0% confident" in page  # the softmax of the logits 0.08 and -0.08


def test_weakest_class_is_named(result):
    assert "the weakest class is 'dark', with 33.3% of 3 images correct" in describe_weaknesses([result])[1]


def test_confusion_matrices_count_predictions(result):
    assert result["clean_matrix"].counts == [[3, 0], [1, 2]]
    assert result["attacked_matrix"].counts == [[1, 2], [1, 2]]


def test_confusion_matrix_of_many_classes_keeps_those_with_most_errors():
    labels = [*range(30), 29]
    result = {
        "classes": [{"name": str(label)} for label in range(30)],
        "per_image": {"label": labels, "predicted": [*range(29), 20, -1]},
    }

    matrix = make_confusion_matrix(result, "predicted")

    assert matrix.row_names[0] == "29"
    assert matrix.counts[0] == [0] * 10 + [2]


def test_fragile_images_are_broken_ones_by_margin_then_robust_ones(result):
    assert [image.name for image in result["fragile_images"]] == [f"row {row}" for row in (2, 1, 3, 0, 4)]


def test_suggested_commands_parse(result):
    commands = [shlex.split(step.command)[1:] for step in suggest_after_evaluation(result, [])]

    functions = [app.parse_args(arguments)[0].__name__ for arguments in commands]

    assert functions == ["run_evaluate", "run_train", "run_audit"]


def test_suggested_evaluation_measures_same_model_and_threat(result):
    main([*shlex.split(suggest_after_evaluation(result, [])[0].command)[1:], "--out", "again"])

    assert askvit.compare("again").paper.rows[0][3:] == ["83.3", "50.0"]


@pytest.mark.parametrize("name", ["verdict_result", "bim_result"])
def test_result_of_earlier_release_renders(name):
    shutil.copytree(GOLDEN_DIRECTORY / name, "result")

    write_report(Path("result"), [Path("result")])

    assert "<dt>Date</dt><dd>not recorded</dd>" in Path("result/report.html").read_text()


def test_imagenet_ids_are_described():
    data = (torch.tensor(BRIGHTNESS).view(-1, 1, 1, 1), LABELS)

    askvit.evaluate(Brightness(), data, eps=0, classes="n01440764,n01443537", out="out")

    assert "goldfish (n01443537)" in Path("out/report.html").read_text()


def test_function_is_not_suggested_for_training():
    askvit.evaluate(f"{__file__}:classify", (torch.full((1, 1, 1, 1), 0.45), [0]), eps=0.1, out="out")

    assert "askvit train --model MODEL " in Path("out/report.html").read_text()
