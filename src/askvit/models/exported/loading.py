"""Loads an ONNX or .pt2 file as a `Model`."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import torch

from askvit.errors import InputError, get_first_line, require_package
from askvit.models.exported.inputs import require_unit_range
from askvit.models.exported.module import ExportedFile
from askvit.models.exported.options import FileOptions
from askvit.models.exported.pt2_file import read_pt2_file
from askvit.models.metadata import Model
from askvit.runtime.precision import use_full_precision
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.runtime.rng import fork_seeded_rng

logger = logging.getLogger(__name__)

SUFFIXES = (".onnx", ".pt2")
ONNX_PACKAGES = "onnx onnxruntime onnxscript onnx2pytorch"


def load_exported_model(path: Path, options: FileOptions) -> Model:
    """Return the model in the file at `path`, on the CPU.

    Raises:
        InputError: If the file is missing, corrupt or unsafe, is not an image classifier, or has an input or outputs
            that `options` must disambiguate.
    """
    if not path.is_file():
        raise InputError(f"No file at {path}.")
    read_file = read_pt2_file
    if path.suffix.lower() == ".onnx":
        require_onnx_packages("An ONNX model", "onnx", "onnxruntime", "onnx2pytorch")
        from askvit.models.exported.onnx_file import read_onnx_file as read_file

    cpu = torch.device("cpu")
    try:
        with use_full_precision(cpu), fork_seeded_rng(0, cpu), torch.no_grad():
            exported_file = read_file(path, options)
            _validate_input_range(exported_file, options)
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from error
    except Exception as error:  # a malformed file can fail in zipfile, json, protobuf, onnxruntime or any operator
        raise InputError(
            f"Cannot load {path}: it is corrupt or unsupported ({type(error).__name__}: {get_first_line(error)})."
        ) from error

    metadata = exported_file.metadata
    encoder = exported_file.network.encoder
    shape = encoder.get_fixed_shape()
    if shape and not (metadata.preprocessing and metadata.preprocessing.shape == shape):
        metadata = replace(metadata, preprocessing=PreprocessConfig(shape))
    if encoder.is_uint8:  # normalized pixels would not fit
        metadata = replace(metadata, has_internal_normalization=True)
    metadata = replace(metadata, notes=(*encoder.describe(), *metadata.notes))
    for message in (*metadata.notes, *metadata.warnings):
        logger.info("%s", message)
    return Model(exported_file.network, metadata)


def require_onnx_packages(purpose: str, *names: str) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # official builds upload telemetry unless this is set at import
    for name in names:
        require_package(name, purpose, ONNX_PACKAGES)


def _validate_input_range(exported_file: ExportedFile, options: FileOptions) -> None:
    """A float input does not declare its range. askvit's own exports, which state a preprocessing, take 0..1."""
    is_known = options.input_range or exported_file.network.encoder.is_uint8 or exported_file.metadata.preprocessing
    if exported_file.graph is not None and not is_known:
        require_unit_range(exported_file.graph, (1, *exported_file.probe_inputs.shape[1:]))
