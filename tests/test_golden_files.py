"""Files that a released askvit stored still open, resume and compare as they did."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from golden.generate import EVALUATE_OPTIONS, MLP, STUDY_NAME, STUDY_OPTIONS, TRAIN_OPTIONS
from safetensors.torch import load_file

import askvit

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
EXPECTED = json.loads((GOLDEN_DIRECTORY / "format_1/expected.json").read_text())
PROBE_IMAGES = torch.linspace(0, 1, 128).view(2, 1, 8, 8)


@pytest.fixture(autouse=True)
def copy_golden_files(tmp_path):
    shutil.copytree(GOLDEN_DIRECTORY / "format_1", tmp_path, dirs_exist_ok=True)
    shutil.copy(GOLDEN_DIRECTORY / "networks.py", tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text())


def test_registered_run_loads_to_same_logits():
    logits = askvit.load("registered_run")(PROBE_IMAGES)

    torch.testing.assert_close(logits, torch.tensor(EXPECTED["registered_logits"]), atol=1e-4, rtol=0)


def test_user_defined_run_loads_to_same_logits():
    logits = askvit.load(MLP, weights="mlp_run")(PROBE_IMAGES)

    torch.testing.assert_close(logits, torch.tensor(EXPECTED["mlp_logits"]), atol=1e-4, rtol=0)


def test_run_evaluates_to_stored_verdict_on_same_held_out_images():
    expected = read_json("verdict_result/result.json")["per_image"]

    result = askvit.evaluate(MLP, weights="mlp_run", precision="fp32")

    assert result.rows.tolist() == expected["row"]
    assert result.robust.int().tolist() == expected["standing"]
    assert result.reliable


def test_unfinished_run_resumes_to_weights_of_uninterrupted_run():
    assert not read_json("unfinished_run/run.json")["finished"]

    askvit.train(MLP, "digits", out="unfinished_run", **TRAIN_OPTIONS)

    assert read_json("unfinished_run/run.json")["images"] == read_json("mlp_run/run.json")["images"]
    actual = load_file("unfinished_run/last.safetensors")
    torch.testing.assert_close(actual, load_file("mlp_run/last.safetensors"), atol=1e-2, rtol=0)


def test_results_compare_to_same_table():
    assert askvit.compare("verdict_result", "bim_result").csv() == EXPECTED["comparison_csv"]


def test_new_result_pairs_with_stored_result_on_every_image():
    askvit.evaluate(MLP, out="new_result", **EVALUATE_OPTIONS)

    table = askvit.compare("bim_result", "new_result")

    new_row = dict(zip(table.header, table.rows[1], strict=True))
    assert (new_row["Shared"], new_row["Gained"], new_row["Lost"]) == ("359", "0", "0")


def test_unfinished_evaluation_resumes_to_result_of_uninterrupted_evaluation():
    result = askvit.evaluate(MLP, split="train", out="unfinished_evaluation", **EVALUATE_OPTIONS)

    assert "".join(str(int(flag)) for flag in result.robust) == EXPECTED["completed_evaluation_robust"]


def test_example_set_scores_to_same_accuracy():
    result = askvit.evaluate(MLP, "example_set", weights="mlp_run")

    assert result.transfer_accuracy == EXPECTED["example_set_accuracy"]


def test_study_reuses_every_job_and_keeps_its_values():
    shutil.unpack_archive("study.tar.xz")
    record_path = Path(f"study/digits-smoke/{STUDY_NAME}.json")
    expected_rows = read_json(record_path)["rows"]
    expected_paths = set(Path("study").rglob("*"))

    askvit.study(STUDY_NAME, **STUDY_OPTIONS)

    assert read_json(record_path)["rows"] == expected_rows
    assert set(Path("study").rglob("*")) == expected_paths
