"""Builds small ONNX files from onnx's text syntax, which is much faster than exporting a module."""

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnx


def write_onnx(path, text, opset=18, **constants):
    """Write the graph `text`, with `constants` as its initializers, and return `path`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path


def write_linear(
    model,
    input_type="float[N, 3, 6, 6]",
    before="pixels = Identity(images)",
    after="scores = Identity(z)",
    outputs="float[N, K] scores",
    path="model.onnx",
    **constants,
):
    """Write a `helpers.Linear`. `before` computes its `pixels` from `images`, and `after` the outputs from `z`."""
    layers = "flat = Flatten(pixels) z = Gemm<transB=1>(flat, weight, bias)"
    text = f"({input_type} images) => ({outputs}) {{ {before} {layers} {after} }}"
    return write_onnx(path, text, weight=model.weight.detach(), bias=model.bias.detach(), **constants)
