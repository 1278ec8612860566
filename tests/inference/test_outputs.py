"""The files that `export` and `predict` write."""

import csv
import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, Linear, Wrapped, write_classes
from PIL import Image

import askvit
from askvit import InputError
from askvit.cli import main


def run_export_command(run, path):
    """Return `path` and the command's standard output."""
    with redirect_stdout(StringIO()) as stdout:
        main(["export", str(run), "--out", str(path)])
    return path, stdout.getvalue()


@pytest.fixture(scope="module")
def onnxruntime():
    return pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def onnx_export(run, tmp_path_factory, onnxruntime):
    return run_export_command(run, tmp_path_factory.mktemp("export") / "model.onnx")


@pytest.fixture(scope="module")
def pt2_export(run, tmp_path_factory):
    return run_export_command(run, tmp_path_factory.mktemp("export") / "model.pt2")


@pytest.fixture(params=["onnx_export", "pt2_export"])
def any_export(request):
    return request.getfixturevalue(request.param)


def test_export_reports_matching_predictions(any_export):
    _, stdout = any_export

    assert "32 of 32 predictions agree" in stdout


def test_export_contains_no_source_path(any_export):
    path, _ = any_export

    assert b"askvit/models" not in path.read_bytes()


def test_export_rejects_existing_file(any_export, run):
    path, _ = any_export

    with pytest.raises(InputError, match="exists already"):
        askvit.export(run, out=path)


def test_evaluation_of_an_export_scores_the_images_that_its_run_held_out(any_export, run, color_directory):
    expected = askvit.evaluate(run, eps=0)

    result = askvit.evaluate(any_export[0], color_directory, eps=0)

    assert result.names == expected.names


@pytest.mark.parametrize("field", ["class_names", "preprocessing", "threat"])
def test_export_stores_the_metadata_of_its_run(pt2_export, run, field):
    assert getattr(askvit.load(pt2_export[0]).metadata, field) == getattr(askvit.load(run).metadata, field)


def test_export_contains_no_data_path(any_export, color_directory):
    assert str(color_directory).encode() not in any_export[0].read_bytes()


def test_onnx_export_stores_class_names(onnx_export, onnxruntime):
    metadata = onnxruntime.InferenceSession(onnx_export[0]).get_modelmeta().custom_metadata_map

    assert json.loads(metadata["askvit"])["class_names"] == list(CLASS_COLORS)


def test_onnx_export_reproduces_logits_at_another_batch_size(onnx_export, onnxruntime, run):
    images = torch.rand(5, 3, 8, 8)

    (logits,) = onnxruntime.InferenceSession(onnx_export[0]).run(None, {"images": images.numpy()})

    torch.testing.assert_close(torch.tensor(logits), askvit.load(run)(images), atol=1e-4, rtol=0)


def test_pt2_export_reproduces_logits_at_another_batch_size(pt2_export, run):
    images = torch.rand(5, 3, 8, 8)

    logits = torch.export.load(pt2_export[0]).module()(images)

    torch.testing.assert_close(logits, askvit.load(run)(images), atol=1e-4, rtol=0)


def test_export_includes_mean_and_std():
    model = Linear(3)

    askvit.export(model, model.data, out="model.pt2", mean=0.5, std=0.25)

    logits = torch.export.load("model.pt2").module()(model.images)
    torch.testing.assert_close(logits, model((model.images - 0.5) / 0.25))


def test_export_that_includes_mean_and_std_rejects_them():
    model = Linear(3)
    askvit.export(model, model.data, out="model.pt2", mean=0.5, std=0.25)

    with pytest.raises(InputError, match="has its preprocessing already"):
        askvit.load("model.pt2", mean=0.5, std=0.25)


def test_export_writes_no_file_if_logits_differ():
    model = Linear(3)
    noisy_model = Wrapped(model, lambda x: x + 0.1 * torch.rand_like(x))

    with pytest.raises(InputError, match="differ from the original's"):
        askvit.export(noisy_model, model.data, out="model.pt2")

    assert not Path("model.pt2").exists()


@pytest.mark.parametrize("image", [torch.rand(2, 3, 8, 8), Image.new("RGB", (8, 8))], ids=["tensor", "pil"])
def test_predict_rejects_images_in_memory(run, image):
    with pytest.raises(InputError, match="takes the paths"):
        askvit.predict(run, image)


def test_class_names_are_escaped_in_csv_html_and_latex():
    write_classes(Path("data"), {"<script>": CLASS_COLORS["red"], "=1+1": CLASS_COLORS["blue"]}, count=40)
    askvit.train(data="data", out="run", epochs=4, eps=0, switches=TINY_SWITCHES)

    askvit.evaluate("run", attacks="fgsm", eps=0.5, target="<script>", out="run")
    main(["predict", "run", "data", "--out", "predictions.csv"])

    rows = csv.DictReader(Path("predictions.csv").read_text().splitlines())
    html = Path("run/report.html").read_text()
    latex = askvit.compare("run").latex()
    assert [row["prediction"] for row in rows] == ["<script>"] * 40 + ["'=1+1"] * 40
    assert "&lt;script&gt;" in html
    assert r"\textless{}script" in latex
    assert "<script" not in html + latex
