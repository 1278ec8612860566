"""The converted copy of an ONNX file, held against onnxruntime."""

import numpy as np
import pytest
import torch
from onnx_files import write_onnx
from onnxruntime import InferenceSession, quantization
from torch import nn

import askvit
from askvit.classifiers.wrapping import wrap_classifier

GENERATOR = np.random.default_rng(0)
IMAGES = torch.tensor(GENERATOR.random((16, 3, 12, 12), np.float32))
CNN_WEIGHTS = {
    name: GENERATOR.normal(0, 0.3, shape).astype(np.float32)
    for name, shape in {
        "w1": (16, 3, 3, 3),
        "b1": 16,
        "w2": (16, 16, 1, 1),
        "w3": (32, 8),
        "w4": (4, 8),
        "b4": 4,
    }.items()
}
CNN_LAYERS = """
    c = Conv<pads=[1, 1, 1, 1]>(images, w1, b1)  r = Relu(c)  d = Conv(r, w2)  s = Sigmoid(d)  m = Mul(r, s)
    a = Add(m, d)  joined = Concat<axis=1>(a, r)  pooled = GlobalAveragePool(joined)  flat = Flatten(pooled)
    hidden = MatMul(flat, w3)  z = Gemm<transB=1>(hidden, w4, b4)  scores = Softmax(z)
"""
FEATURE_GRAPHS = {
    "asymmetric padding": "y = Conv<pads=[0, 1, 2, 0], strides=[2, 1]>(images, w1, b1)",
    "automatic padding": 'y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(images, w1)',
    "negative slice step": """
        starts = Constant<value_ints=[-2, 9]>()  ends = Constant<value_ints=[-100, 2]>()
        axes = Constant<value_ints=[2, -1]>()  steps = Constant<value_ints=[-1, -3]>()
        y = Slice(images, starts, ends, axes, steps)
    """,
    "gather on a negative axis": "indices = Constant<value_ints=[3, -1]>()  y = Gather<axis=-2>(images, indices)",
    "constant left factor": "left = Constant<value=float[1, 12] {1,2,3,4,5,6,7,8,9,0,1,2}>()  y = MatMul(left, images)",
    "several results": "first, second = Split<axis=2, num_outputs=2>(images)  y = Sub(first, second)",
    "unsorted nodes": "y = Relu(c)  c = Conv(images, w1)",
    "subgraph": """
        condition = Constant<value=bool {1}>()
        y = If(condition) <
            then_branch = a () => (float[N, C, H, W] t) { t = Exp(images) },
            else_branch = b () => (float[N, C, H, W] e) { e = Neg(images) }
        >
    """,
}


def write_network(layers, batch_size="N", **constants):
    text = f"(float[{batch_size}, 3, 12, 12] images) => (float[{batch_size}, K] scores) {{ {layers} }}"
    return write_onnx("model.onnx", text, **CNN_WEIGHTS, **constants)


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"images": IMAGES.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def write_quantized_cnn(method):
    """Weights are uint8, since int8 weights saturate on a CPU without VNNI."""
    path = write_network(CNN_LAYERS)
    uint8 = quantization.QuantType.QUInt8
    if method == "dynamic":
        quantization.quantize_dynamic(path, "int8.onnx", weight_type=uint8)
    else:
        options = {"quant_format": quantization.QuantFormat[method], "activation_type": uint8, "weight_type": uint8}
        quantization.quantize_static(path, "int8.onnx", CalibrationReader(), per_channel=True, **options)
    return "int8.onnx"


def compute_gradient(model):
    images = IMAGES.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 0].sum(), images)[0].flatten()


def get_search_module(path):
    with wrap_classifier(askvit.load(path), IMAGES) as classifier:
        return classifier.optimize_for_attack(IMAGES[:4], bf16=False).module


@pytest.mark.parametrize("name", FEATURE_GRAPHS)
def test_copy_agrees_with_onnxruntime(name):
    model = askvit.load(write_network(f"{FEATURE_GRAPHS[name]} scores = Flatten(y)"))

    torch.testing.assert_close(model.network.runtime.converted(IMAGES), model(IMAGES))


def test_copy_with_a_constant_batch_size_takes_any_batch():
    model = askvit.load(write_network("scores = Reshape(images, shape)", batch_size=2, shape=[2, -1]))

    torch.testing.assert_close(model.network.runtime.converted(IMAGES[:5]), IMAGES[:5].flatten(1))


def test_search_copy_has_batch_norm_fused():
    layers = "c = Conv<pads=[1, 1, 1, 1]>(images, w1) n = BatchNormalization(c, b1, b1, b1, v) scores = Flatten(n)"

    search_module = get_search_module(write_network(layers, v=np.ones(16, np.float32)))

    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in search_module.modules())


def test_search_copy_does_not_call_onnxruntime(monkeypatch):
    search_module = get_search_module(write_network(CNN_LAYERS))
    monkeypatch.delattr(InferenceSession.__base__, "run")

    assert search_module(IMAGES).shape == (16, 4)


@pytest.mark.parametrize("method", ["QDQ", "QOperator", "dynamic"])
def test_quantized_file_has_about_the_gradient_of_the_float_file(method):
    gradient = compute_gradient(askvit.load(write_quantized_cnn(method)))

    assert torch.cosine_similarity(gradient, compute_gradient(askvit.load("model.onnx")), 0) > 0.9


@pytest.mark.parametrize("method", ["QDQ", "QOperator", "dynamic"])
def test_quantized_file_gives_the_probabilities_of_single_requests(method):
    session = InferenceSession(write_quantized_cnn(method))
    expected = np.concatenate([session.run(None, {"images": image[None].numpy()})[0] for image in IMAGES])

    probabilities = askvit.load("int8.onnx")(IMAGES).softmax(1)

    tolerance = 1e-6 if method == "dynamic" else 1 / 255  # the static formats round the probabilities
    torch.testing.assert_close(probabilities, torch.tensor(expected), atol=tolerance, rtol=0)
