import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CLASS_COLORS, write_classes
from PIL import Image

import askvit
from askvit import InputError
from askvit.classifiers import wordnet
from askvit.cli import main
from askvit.report.study import write_study_report
from askvit.studies import STUDIES
from askvit.studies.declaration import ATTACK_TITLES
from askvit.studies.request import make_plans

SMOKE_OPTIONS = {"scale": "smoke", "out": "out"}
# At least one variant of every study and of every figure. Most of them share a run at the smoke scale.
REPRESENTATIVE_ROWS = [
    "ASK-ViT base-plus",
    "ASK-ViT",
    "RC + GN + HF",
    "ViT-B-16",
    "SK, adversarial",
    "ResNet-SE-ViT-13",
    "ResNet-SE-ViT-21",
    "Stage 3",
    "[1, 4, 16]",
    "ResNet-SE, plain",
]
ACCURACY_KEYS = {"direct": "robust_accuracy", "transfer": "transfer_accuracy"}


@pytest.fixture
def shorten_ablations(monkeypatch):
    """Keep the baseline and one other variant of each ablation."""
    for name in ("resnet-se-vit-7", "resnet-se-vit-8", "resnet-se-vit-9"):
        monkeypatch.setitem(STUDIES, name, replace(STUDIES[name], variants=STUDIES[name].variants[:2], figures=()))


def read_study_record(finding):
    return json.loads(finding.page.with_suffix(".json").read_text())


def get_cells(table, row_index):
    return dict(zip(table.header, table.rows[row_index], strict=True))


def get_result_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("result.json")}


def assert_table_matches_results(plan, table):
    assert [row[0] for row in table.rows] == [variant.label for variant in plan.study.variants]
    for row_index, variant in enumerate(plan.study.variants):
        jobs = plan.make_evaluation_jobs(plan.make_training_job(variant, 0))
        expected_cells = {}
        for column in plan.attack_columns:
            for protocol, key in ACCURACY_KEYS.items():
                result = json.loads((jobs[column, protocol].directory / "result.json").read_text())
                expected_cells[f"{ATTACK_TITLES[column]}, {protocol}"] = f"{100 * result[key]:.1f}"
        cells = get_cells(table, row_index)
        assert {title: cell for title, cell in cells.items() if title.endswith(tuple(ACCURACY_KEYS))} == expected_cells
        if "imagenet_a" in plan.study.columns:
            assert cells["ImageNet-A"] == "not run"


def assert_report_is_complete(name, finding):
    for suffix in (".md", ".tex", ".csv"):
        assert finding.page.with_suffix(suffix).stat().st_size > 0
    assert finding.page.read_text().count("data:image/png") == len(STUDIES[name].figures)
    for figure in read_study_record(finding)["figures"]:
        assert Image.open(finding.page.with_name(figure["file"])).width > 500


def test_every_study_writes_its_table_and_figures():
    plans = make_plans("all", rows=REPRESENTATIVE_ROWS, **SMOKE_OPTIONS)

    findings = askvit.study("all", rows=REPRESENTATIVE_ROWS, **SMOKE_OPTIONS)

    assert [finding.page.stem for finding in findings] == list(STUDIES)
    for plan, finding in zip(plans, findings, strict=True):
        assert_table_matches_results(plan, finding.table)
        assert_report_is_complete(plan.study.name, finding)


def test_every_table_and_figure_of_papers_has_study():
    figure_titles = {name: [figure.title for figure in study.figures] for name, study in STUDIES.items()}
    ask_vit_titles = [title for number in range(2, 8) for title in figure_titles[f"ask-vit-{number}"]]
    resnet_se_titles = [title for number in range(2, 10) for title in figure_titles[f"resnet-se-vit-{number}"]]

    assert ask_vit_titles == [f"Figure {number}" for number in range(4, 7)]
    assert resnet_se_titles == [f"Figure {number}" for number in range(4, 9)]


def test_interrupted_study_resumes_without_repeating_jobs(color_directory):
    def interrupt_study(description, fraction):
        if fraction > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        askvit.study("resnet-se-vit-7", color_directory, rows="Stage 3", progress=interrupt_study, **SMOKE_OPTIONS)
    expected_mtimes = get_result_mtimes()

    askvit.study("resnet-se-vit-7", color_directory, rows="Stage 3", **SMOKE_OPTIONS)

    assert expected_mtimes
    assert expected_mtimes.items() < get_result_mtimes().items()


@pytest.mark.usefixtures("shorten_ablations")
def test_studies_share_runs_and_examples(color_directory):
    rows = ["Stage 3", "None"]  # the baselines of the two studies

    findings = askvit.study("resnet-se-vit-7, Resnet-SE-ViT-9", color_directory, rows=rows, **SMOKE_OPTIONS)

    first_record, second_record = map(read_study_record, findings)
    assert first_record["rows"][0]["runs"] == second_record["rows"][0]["runs"]
    assert len(list(Path("out").glob("*/runs/*"))) == 2  # the source and the shared baseline
    assert len(list(Path("out").glob("*/examples/*"))) == 1


@pytest.mark.usefixtures("shorten_ablations")
def test_cli_dry_run_counts_pending_jobs(color_directory, capsys):
    askvit.study("resnet-se-vit-7", color_directory, rows="Stage 3", **SMOKE_OPTIONS)

    main(["study", "resnet-se-vit-8", "--data", str(color_directory), "--scale=smoke", "--out=out", "--dry-run"])

    output = capsys.readouterr().out
    assert output.count("0 of 4") == 1
    assert output.count("4 of 4") == 1
    assert "in all" in output


def test_cli_image_size_and_rows_reach_record(color_directory):
    main(
        [
            "study",
            "ask-vit-7",
            "--data",
            str(color_directory),
            "--scale=smoke",
            "--image-size=12",
            "--rows",
            "ResNet-56",
        ]
    )

    (record_path,) = Path("runs/studies").glob("*-12px-smoke/ask-vit-7.json")
    rows = json.loads(record_path.read_text())["rows"]
    assert [(row["label"], row["side"]) for row in rows] == [("ResNet-56", 12)]


def test_parallel_workers_reproduce_sequential_table(color_directory):
    options = {"scale": "smoke", "device": "cpu", "rows": "Stage 3"}

    (sequential,) = askvit.study("resnet-se-vit-7", color_directory, out="sequential", **options)
    (parallel,) = askvit.study("resnet-se-vit-7", color_directory, out="parallel", workers=2, **options)

    assert parallel.table.rows == sequential.table.rows


def test_record_values_equal_evaluate_results(color_directory):
    options = SMOKE_OPTIONS | {"rows": "Stage 1", "seeds": 2, "epochs": 1, "limit": 24, "eps": 0.4}
    (plan,) = make_plans("resnet-se-vit-7", color_directory, **options)
    run_directory = plan.make_training_job(plan.study.variants[0], seed=1).directory

    (finding,) = askvit.study("resnet-se-vit-7", color_directory, **options)

    direct_result = askvit.evaluate(run_directory, attacks="di2fgsm:steps=2", eps=0.4)
    transfer_result = askvit.evaluate(run_directory, plan.make_generation_job("di2fgsm").directory)
    values = read_study_record(finding)["rows"][0]["values"]
    assert values["clean"][1] == direct_result.clean_accuracy
    assert values["di2fgsm direct"][1] == direct_result.robust_accuracy
    assert values["di2fgsm transfer"][1] == transfer_result.transfer_accuracy


@pytest.mark.usefixtures("shorten_ablations")
def test_table_marks_significant_difference_from_baseline(color_directory):
    (finding,) = askvit.study("resnet-se-vit-7", color_directory, **SMOKE_OPTIONS)
    record = read_study_record(finding) | {"seeds": 2}
    baseline_row, ablation_row = record["rows"]
    baseline_row["values"] |= {"clean": [0.5, 0.52], "verdict": [0.5, 0.5]}
    ablation_row["values"] |= {"clean": [0.9, 0.92], "verdict": [0.4, 0.7]}
    for row in record["rows"]:
        row["warnings"] = []
    record_path = finding.page.with_suffix(".json")
    record_path.write_text(json.dumps(record))

    table = write_study_report(record_path)

    assert [row[2:4] for row in table.rows] == [["51.0 ± 1.4", "50.0 ± 0.0"], ["91.0 ± 1.4†", "55.0 ± 21.2"]]
    assert r"91.0 $\pm$ 1.4$^\dagger$" in table.latex()
    assert get_cells(table, 1)["DI2-FGSM, paper"] == "16.5"


@pytest.fixture
def imagenet_a_ids():
    return sorted(wordnet.get_subset_ids("ImageNet-A"))


@pytest.fixture
def imagenet_a_path(tmp_path, imagenet_a_ids):
    return write_classes(tmp_path / "imagenet-a", dict.fromkeys(imagenet_a_ids, (40, 40, 200)), count=1, seed=1)


def test_imagenet_a_is_evaluated_on_shared_classes(tmp_path, imagenet_a_ids, imagenet_a_path):
    data_path = write_classes(
        tmp_path / "data", dict(zip(imagenet_a_ids, CLASS_COLORS.values(), strict=False)), count=20
    )

    (finding,) = askvit.study("ask-vit-5", data_path, imagenet_a=imagenet_a_path, rows="SK-ViT tiny", **SMOKE_OPTIONS)

    cells = get_cells(finding.table, 0)
    assert cells["ImageNet-A"] == "33.3"
    assert cells["ImageNet-A, paper"] == "13.6"
    assert cells["ImageNet-R"] == "not run"


def test_imagenet_a_without_shared_classes_is_rejected_before_training(color_directory, imagenet_a_path):
    with pytest.raises(InputError, match="does not know"):
        askvit.study("ask-vit-3", color_directory, imagenet_a=imagenet_a_path, **SMOKE_OPTIONS)

    assert not list(Path("out").glob("*/runs"))


def test_different_images_under_same_name_are_rejected(tmp_path):
    data_path = write_classes(tmp_path / "data", CLASS_COLORS, count=10)
    askvit.study("resnet-se-vit-7", data_path, rows="Stage 3", **SMOKE_OPTIONS)
    shutil.rmtree(data_path)
    write_classes(data_path, CLASS_COLORS, count=10, seed=1)

    with pytest.raises(InputError, match="different images"):
        askvit.study("resnet-se-vit-7", data_path, rows="Stage 3", **SMOKE_OPTIONS)
