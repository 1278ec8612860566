import csv
from io import StringIO
from pathlib import Path

import pytest
import torch
from helpers import write_classes
from torch import nn

import askvit
from askvit import InputError
from askvit.cli import main

IMAGES = torch.linspace(0.505, 0.995, 50).view(50, 1, 1, 1)


class Band(nn.Module):
    """Predicts class 1 if the mean brightness is between two bounds."""

    def __init__(self, lower_bound, upper_bound):
        super().__init__()
        self.register_buffer("bounds", torch.tensor([lower_bound, upper_bound]))

    def forward(self, images):
        brightness = images.mean((1, 2, 3))
        return torch.minimum(brightness - self.bounds[0], self.bounds[1] - brightness)


def evaluate_band(output_directory, bounds, images=IMAGES, **overrides):
    options = {"eps": 0.02, "attacks": "pgd"} | overrides
    askvit.evaluate(Band(*bounds), (images, [1] * len(images)), out=output_directory, **options)
    return output_directory


def compare_as_rows(*directories):
    return list(csv.DictReader(StringIO(askvit.compare(*directories).csv())))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Robust on the 48 images from 0.50 to 0.98."""
    return evaluate_band(tmp_path_factory.mktemp("baseline"), (0.48, 0.999))


@pytest.fixture(scope="module")
def candidate(tmp_path_factory):
    """Robust on the 40 images from 0.60 to 1."""
    return evaluate_band(tmp_path_factory.mktemp("candidate"), (0.58, 1.1), attacks="bim")


def test_baseline_row_has_no_paired_test(baseline, candidate):
    row, _ = compare_as_rows(baseline, candidate)

    assert [row[name] for name in ("Model", "Robust", "p", "Reliable")] == [f"Band ({baseline})", "96.0%", "", "no"]


def test_other_rows_are_tested_against_baseline(baseline, candidate):
    _, row = compare_as_rows(baseline, candidate)

    assert [row[name] for name in ("Robust", "Shared", "Gained", "Lost", "p")] == ["80.0%", "50", "2", "10", "0.0386"]


def test_command_prints_markdown_and_writes_three_formats(baseline, candidate, capsys):
    main(["compare", str(baseline), str(candidate), "--out", "table"])

    assert capsys.readouterr().out == Path("table/comparison.md").read_text()
    assert ",80.0%," in Path("table/comparison.csv").read_text()
    assert r"80.0\% & " in Path("table/comparison.tex").read_text()


def test_latex_states_shared_settings_once(baseline, candidate):
    latex = askvit.compare(baseline, candidate).latex()

    assert r"Model & Clean & Robust & 95\% interval & Attacks & Shared & Gained & Lost & p \\" in latex
    assert r"\multicolumn{9}{l}{\footnotesize Images: 50} \\" in latex
    assert latex.count("Linf 0.02") == 1


@pytest.mark.parametrize(
    ("images", "expected"), [(IMAGES[:20].flip(0), ("20", "10")), (IMAGES - 0.5, ("", ""))], ids=["subset", "disjoint"]
)
def test_only_identical_images_are_paired(baseline, images, expected):
    _, row = compare_as_rows(baseline, evaluate_band("other", (0.58, 1.1), images))

    assert (row["Shared"], row["Lost"]) == expected


def test_same_files_are_paired_across_image_sizes():
    write_classes(Path("data"), {"0": (0, 0, 0), "1": (200, 200, 200)})
    for image_size in (4, 8):
        askvit.evaluate(Band(0.5, 1.0), "data", eps=0, image_size=image_size, out=str(image_size))

    assert compare_as_rows("4", "8")[1]["Shared"] == "8"


@pytest.mark.parametrize(
    "overrides",
    [{"eps": 0.0201}, {"norm": "l2"}, {"eps": 0}, {"transfer_from": Band(0.0, 1.0)}, {"target": 0}],
    ids=str,
)
def test_different_threat_models_are_refused(baseline, overrides):
    evaluate_band("other", (0.48, 1.0), **overrides)

    with pytest.raises(InputError, match="different threat models"):
        askvit.compare(baseline, "other")


def test_directory_without_result_is_named():
    with pytest.raises(InputError, match="nowhere contains no result"):
        askvit.compare("nowhere")


def test_result_with_missing_fields_is_reported_as_corrupt():
    Path("result.json").write_text('{"format_version": 1}')

    with pytest.raises(InputError, match="corrupt"):
        askvit.compare(".")


def test_clean_accuracy_is_tested_against_baseline(baseline, candidate):
    _, row = compare_as_rows(baseline, candidate)

    assert [row[f"{name}, clean images"] for name in ("Gained", "Lost", "p")] == ["0", "8", "0.00781"]


def test_labels_name_rows(baseline, candidate, capsys):
    main(["compare", str(baseline), str(candidate), "--labels", 'old,"new, wide"', "--format", "csv"])

    assert [row["Model"] for row in csv.DictReader(StringIO(capsys.readouterr().out))] == ["old", "new, wide"]


@pytest.mark.parametrize(("labels", "message"), [(["a"], "one label for each"), (["a", "a"], "another label")])
def test_invalid_labels_are_refused(baseline, labels, message):
    with pytest.raises(InputError, match=message):
        askvit.compare(baseline, baseline, labels=labels)


def test_html_page_escapes_labels(baseline, candidate):
    askvit.compare(baseline, candidate, labels=["<script>", "b"]).write("table")

    page = Path("table/comparison.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_paper_table_has_column_for_each_attack_and_threat_model(baseline):
    evaluate_band("l2", (0.48, 0.999), norm="l2", eps=0.05)
    evaluate_band("other", (0.58, 1.1), attacks="pgd,fgsm")

    table = askvit.compare(baseline, "l2", "other").paper

    linf_titles = [f"Linf 0.02 (5.1/255): {name}" for name in ("pgd", "fgsm", "worst case")]
    assert table.header[3:] == ["Clean", *linf_titles, "L2 0.05: pgd"]
    assert [row[3:] for row in table.rows] == [
        ["100.0", "96.0", "not run", "not run", "84.0"],
        ["84.0\N{DAGGER}", "80.0\N{DAGGER}", "80.0", "80.0", "not run"],
    ]
