"""ONNX files as models: their inputs, their outputs and their external data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Linear
from onnx_files import onnx, write_linear, write_onnx

import askvit
from askvit import InputError

DIVIDE = "pixels = Div(images, scale)"
CAST_AND_DIVIDE = "values = Cast<to=1>(images) pixels = Div(values, scale)"
SCALE = np.float32(255)
TWO_OUTPUTS = {"after": "scores = Identity(z)", "outputs": "float[N, D] flat, float[N, K] scores"}
VARIANTS = {
    "dynamic batch": {},
    "batch of 1": {"input_type": "float[1, 3, 6, 6]"},
    "batch of 7": {"input_type": "float[7, 3, 6, 6]"},
    "nhwc": {"input_type": "float[N, 6, 6, 3]", "before": "pixels = Transpose<perm=[0, 3, 1, 2]>(images)"},
    "float64": {"input_type": "double[N, 3, 6, 6]", "before": "pixels = Cast<to=1>(images)"},
    "softmax": {"after": "scores = Softmax(z)"},
    "argmax": {"after": "label = ArgMax<axis=1, keepdims=0>(z)", "outputs": "int64[N] label"},
    "features and softmax": TWO_OUTPUTS | {"after": "scores = Softmax(z)"},
    "features and logits": {"after": "logits = Identity(z)", "outputs": "float[N, D] flat, float[N, K] logits"},
}


@pytest.fixture(scope="module")
def model():
    return Linear(classes=3, count=40)


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_gives_the_logits_of_its_module(model, variant):
    loaded_model = askvit.load(write_linear(model, **VARIANTS[variant]))

    torch.testing.assert_close(loaded_model(model.images), model(model.images))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_verdict_equals_the_closed_form(model, norm):
    eps = model.get_median_eps(norm)

    result = askvit.evaluate(write_linear(model), model.data, eps=eps, norm=norm)

    assert result.robust.tolist() == (model.compute_distances(norm) > eps).tolist()
    assert result.reliable


def test_verdict_equals_the_closed_form_on_uint8_input():
    model = Linear(classes=3, count=40)
    model.images = (model.images * 255).round() / 255
    model.labels = model(model.images).argmax(1)
    path = write_linear(model, "uint8[N, 3, 6, 6]", CAST_AND_DIVIDE, scale=SCALE)

    result = askvit.evaluate(path, (model.images, model.labels), eps=6 / 255)

    assert result.robust.tolist() == (model.compute_distances("linf") > 6 / 255).tolist()


def test_uint8_input_rejects_mean_and_std(model):
    path = write_linear(model, "uint8[N, 3, 6, 6]", CAST_AND_DIVIDE, scale=SCALE)

    with pytest.raises(InputError, match="has its preprocessing already"):
        askvit.load(path, mean=0.5, std=0.25)


def test_single_sigmoid_output_is_read_as_its_logit():
    model = Linear(classes=1)

    logits = askvit.load(write_linear(model, after="scores = Sigmoid(z)"))(model.images)

    torch.testing.assert_close(logits[:, 1:], model(model.images))


def test_file_that_divides_by_255_requires_input_range(model):
    with pytest.raises(InputError, match=r"input_range='0\.\.255'"):
        askvit.load(write_linear(model, before=DIVIDE, scale=SCALE))


def test_input_range_scales_the_pixels(model):
    loaded_model = askvit.load(write_linear(model, before=DIVIDE, scale=SCALE), input_range="0..255")

    torch.testing.assert_close(loaded_model(model.images), model(model.images))


def test_input_layout_that_contradicts_the_file_is_rejected(model):
    with pytest.raises(InputError, match="contradicts input_layout='nhwc'"):
        askvit.load(write_linear(model), input_layout="nhwc")


def test_ambiguous_layout_requires_input_layout():
    with pytest.raises(InputError, match=r"could be \(N, C, H, W\) or \(N, H, W, C\)"):
        askvit.load(write_linear(Linear(shape=(3, 3, 3)), "float[N, 3, 3, 3]"))


def test_ambiguous_outputs_require_output_name(model):
    with pytest.raises(InputError, match="flat, scores could hold the class scores"):
        askvit.load(write_linear(model, **TWO_OUTPUTS))


def test_output_name_selects_the_scores(model):
    loaded_model = askvit.load(write_linear(model, **TWO_OUTPUTS), output_name="scores")

    torch.testing.assert_close(loaded_model(model.images), model(model.images))


def test_rounding_inside_the_file_is_traced(model):
    before = "scaled = Mul(images, levels) rounded = Round(scaled) pixels = Div(rounded, levels)"
    path = write_linear(model, before=before, levels=np.float32(15))

    result = askvit.evaluate(path, model.data, attacks="fgsm", first=4)

    assert [step.key.operation for step in result.discrete_steps] == ["round"]


def test_file_that_cannot_be_converted_is_attacked_on_its_scores(model):
    path = write_linear(model, after="scores = com.microsoft.QuickGelu(z)")

    result = askvit.evaluate(path, model.data, eps=0.5, first=4)

    assert result.robust_accuracy == 0
    assert any("Only its scores can be attacked" in warning for warning in result.warnings)


def test_copy_that_disagrees_with_onnxruntime_is_not_used(model, monkeypatch):
    from askvit.models.exported.onnx_operators import RULES, make_function_rule

    monkeypatch.setitem(RULES, "Tanh", make_function_rule(torch.sigmoid))

    loaded_model = askvit.load(write_linear(model, after="scores = Tanh(z)"))

    assert "differ from onnxruntime's" in loaded_model.metadata.warnings[0]


def test_file_is_a_source_of_transfer_examples(model):
    options = {"attacks": "fgsm", "eps": 0.02}
    expected = askvit.evaluate(model, model.data, transfer_from=model, **options)

    result = askvit.evaluate(model, model.data, transfer_from=write_linear(model), **options)

    assert result.transfer_accuracy == expected.transfer_accuracy


def test_training_is_rejected(model):
    with pytest.raises(InputError, match="cannot be trained"):
        askvit.train(write_linear(model), model.data)


def test_file_with_two_inputs_is_rejected():
    path = write_onnx("model.onnx", "(float[N, 3] a, float[N, 3] b) => (float[N, 3] c) { c = Add(a, b) }")

    with pytest.raises(InputError, match="must have one input"):
        askvit.load(path)


def test_truncated_file_is_rejected(model):
    path = Path(write_linear(model))
    path.write_bytes(path.read_bytes()[:500])

    with pytest.raises(InputError, match="corrupt"):
        askvit.load(path)


def write_with_external_weight(model, location, is_sparse=False):
    """Write inner/model.onnx, whose weight is at `location`, and the weight's bytes both inside and outside."""
    Path("inner").mkdir()
    proto = onnx.load(write_linear(model))
    weight = proto.graph.initializer[0]
    for path in ("weight.bin", "inner/weight.bin"):
        Path(path).write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    if is_sparse:
        dims = list(weight.dims)
        weight.dims[:] = [np.prod(dims)]
        indices = onnx.numpy_helper.from_array(np.arange(np.prod(dims)))
        proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(weight, indices, dims))
        del proto.graph.initializer[0]
    Path("inner/model.onnx").write_bytes(proto.SerializeToString())
    return "inner/model.onnx"


def test_external_data_is_read_from_the_directory_of_the_model(model):
    loaded_model = askvit.load(write_with_external_weight(model, "weight.bin"))

    torch.testing.assert_close(loaded_model(model.images), model(model.images))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("location", ["../weight.bin", "{}/weight.bin", "file_link", "directory_link/weight.bin"])
def test_external_data_outside_the_directory_is_rejected(model, tmp_path, location, is_sparse):
    path = write_with_external_weight(model, location.format(tmp_path), is_sparse)
    Path("inner/file_link").symlink_to(tmp_path / "weight.bin")
    Path("inner/directory_link").symlink_to(tmp_path)

    with pytest.raises(InputError, match="external data"):
        askvit.load(path)
