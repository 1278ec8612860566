"""Reads an ONNX file as a module that runs on onnxruntime, with the gradient of a converted copy."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from torch import Tensor

from askvit.classifiers.external import ExternalModule
from askvit.errors import InputError, format_items, get_first_line
from askvit.models.exported.batching import (
    EXACT_TOLERANCE,
    BatchedGraph,
    compute_relative_error,
    flatten_scores,
    has_score_shape,
    run_in_chunks,
)
from askvit.models.exported.inputs import InputEncoder, InputSignature
from askvit.models.exported.module import ExportedFile, ExportedNetwork, select_output
from askvit.models.exported.onnx_conversion import convert_onnx_model
from askvit.models.exported.onnx_outputs import SIGMOID_OPERATORS, LogitSource, expose_logits
from askvit.models.exported.onnx_quantization import QUANTIZATION_RULES
from askvit.models.exported.options import FileOptions
from askvit.models.exported.record import ONNX_KEY, read_record

logger = logging.getLogger(__name__)

APPROXIMATE_TOLERANCE = 0.25  # for the copy of a file that computes in 8 or 16 bits
MAX_RUN_VALUES = 2**22  # input values in one run, since onnxruntime keeps the memory of its largest run
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Session:
    """An onnxruntime session on the CPU. Copies of a module share it."""

    def __init__(self, model: onnx.ModelProto, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors are raised, and need not be printed too
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs between the calls
        self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        input_names = [entry.name for entry in self.session.get_inputs()]
        if len(input_names) != 1:
            raise InputError(f"it must have one input, the images, but has: {format_items(input_names) or 'none'}.")
        self.input_name = input_names[0]
        tensor_type = next(entry for entry in model.graph.input if entry.name == self.input_name).type.tensor_type
        self.input_dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim)
        self.signature = InputSignature(sizes or (None,) * 4, torch.from_numpy(np.empty(0, self.input_dtype)).dtype)
        # Dynamic quantization takes its range from the whole batch. Each image runs alone, as a single request does.
        self.runs_single_images = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def run_batch(self, inputs: Tensor, output_names: list[str]) -> list[Any]:
        try:
            outputs: list[Any] = self.session.run(
                output_names, {self.input_name: np.ascontiguousarray(inputs.cpu().numpy(), self.input_dtype)}
            )
        except Exception as error:  # onnxruntime's exception types have no common base but Exception
            raise RuntimeError(get_first_line(error)) from error
        return outputs

    def compute_scores(self, inputs: Tensor, output_name: str) -> Tensor:
        """Return the output (N, outputs) for any number of `inputs`."""

        def compute_batch(batch: Tensor) -> Tensor:
            (scores,) = self.run_batch(batch, [output_name])
            return flatten_scores(torch.from_numpy(scores), len(batch))

        batch_size = self.signature.sizes[0]
        split_size = 1 if self.runs_single_images else max(MAX_RUN_VALUES // inputs[0].numel(), 1)
        if batch_size and not self.runs_single_images:
            return run_in_chunks(compute_batch, inputs, batch_size).to(inputs)
        parts = [run_in_chunks(compute_batch, part, batch_size or len(part)) for part in inputs.split(split_size)]
        return torch.cat(parts).to(inputs)


class OnnxModule(ExternalModule):
    def __init__(self, session: Session, output_name: str, digest: bytes) -> None:
        super().__init__()
        self.session = session
        self.output_name = output_name
        # It identifies the file in a hash of the state dict.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8))

    def run_runtime(self, inputs: Tensor) -> Tensor:
        return self.session.compute_scores(inputs, self.output_name)


def read_onnx_file(path: Path, options: FileOptions) -> ExportedFile:
    """Raises `InputError`, whose message continues a sentence about the file, or an error of onnx or onnxruntime."""
    model = onnx.load_model_from_string(path.read_bytes())
    for tensor in _find_tensors(model):
        if uses_external_data(tensor):
            _load_external_data(tensor, path.parent)
    record = next((entry.value for entry in model.metadata_props if entry.key == ONNX_KEY), None)
    metadata = read_record(record, str(path))

    output_names = [output.name for output in model.graph.output]
    logit_sources = expose_logits(model.graph)
    content = model.SerializeToString()
    session = Session(model, content)
    encoder = InputEncoder(session.signature, options, metadata.preprocessing)
    probe_inputs = encoder.find_probe_inputs(lambda inputs: _run_probe(session, inputs))
    value_name, output_notes = _select_scores(session, probe_inputs, output_names, logit_sources, options.output_name)

    module = OnnxModule(session, value_name, hashlib.sha256(content).digest())
    graph = None
    try:
        graph, module.is_exact = _convert_and_compare(model, module, probe_inputs)
        module.converted = graph
        metadata = replace(metadata, notes=(*output_notes, *_describe_runtime(module)))
    except Exception as error:  # onnx2pytorch may raise anything on an operator that it does not expect
        logger.debug("The conversion of %s failed.", path, exc_info=True)
        warning = (
            f"The file has no gradients, since it could not be converted to torch: {get_first_line(error).rstrip('.')}."
            " Only its scores can be attacked, which overstates robustness."
        )
        metadata = replace(metadata, notes=tuple(output_notes), warnings=(*metadata.warnings, warning))
    return ExportedFile(ExportedNetwork(encoder, module), metadata, graph, probe_inputs)


def _find_tensors(message: Any) -> Iterator[TensorProto]:
    """Yield every tensor in a protobuf `message`. onnx's own loader skips sparse ones, which onnxruntime would read."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from _find_tensors(item)


def _load_external_data(tensor: TensorProto, directory: Path) -> None:
    try:
        load_external_data_for_tensor(tensor, str(directory))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(
            f"its external data must be complete, in a regular file inside {directory}: {get_first_line(error)}"
        ) from error


def _run_probe(session: Session, probe_inputs: Tensor) -> tuple[dict[str, Any], int]:
    """Return every output by name for one batch, and the size of that batch."""
    batch_size = session.signature.sizes[0] or len(probe_inputs)
    names = [output.name for output in session.session.get_outputs()]
    outputs = session.run_batch(probe_inputs[torch.arange(batch_size) % len(probe_inputs)], names)
    return dict(zip(names, outputs, strict=True)), batch_size


def _select_scores(
    session: Session,
    probe_inputs: Tensor,
    output_names: list[str],
    logit_sources: dict[str, LogitSource],
    output_name: str | None,
) -> tuple[str, list[str]]:
    """Return the name of the value that serves as the logits, and notes on that choice."""
    outputs, batch_size = _run_probe(session, probe_inputs)
    value_names = {}
    for name in output_names:
        source = logit_sources.get(name)
        # Several sigmoids may all round to 1, and the first of those is then the file's prediction.
        if source and (source.op_type not in SIGMOID_OPERATORS or outputs[source.value_name].size == batch_size):
            value_names[name] = source.value_name
        else:
            value_names[name] = name
    score_names = [name for name in output_names if _are_scores(outputs[value_names[name]], batch_size)]
    if not score_names:
        raise InputError(f"none of its outputs has scores of shape (images, classes): {format_items(output_names)}.")

    activated_names = [name for name in score_names if value_names[name] != name]
    default_name = None
    if len({outputs[value_names[name]].tobytes() for name in activated_names}) == 1:
        default_name = activated_names[0]
    name = select_output(score_names, output_name, default_name)
    notes = []
    if name in activated_names:
        notes.append(f"The logits are the input of the {logit_sources[name].op_type} behind the output {name!r}.")
    elif len(output_names) > 1:
        notes.append(f"The logits are the output {name!r}.")
    return value_names[name], notes


def _are_scores(output: Any, image_count: int) -> bool:
    if not isinstance(output, np.ndarray) or not has_score_shape(output.shape, image_count):
        return False
    is_quantized = output.dtype in (np.int8, np.uint8) and output.size > image_count
    return output.dtype.kind == "f" or is_quantized


def _convert_and_compare(model: onnx.ModelProto, module: OnnxModule, probe_inputs: Tensor) -> tuple[BatchedGraph, bool]:
    """Return the converted copy, and whether it is exact.

    Raises:
        ValueError: If its scores on `probe_inputs` differ from those of onnxruntime.
    """
    session = module.session
    graph = BatchedGraph(convert_onnx_model(model, session.input_name, module.output_name), session.signature.sizes[0])
    expected_scores = module.run_runtime(probe_inputs)
    noise_level = compute_relative_error(module.run_runtime(probe_inputs), expected_scores)  # 0 unless it is random
    is_quantized = any(node.op_type in QUANTIZATION_RULES for node in model.graph.node)
    has_half_weights = any(tensor.data_type in HALF_TYPES for tensor in _find_tensors(model))
    is_approximate = is_quantized or has_half_weights or session.signature.dtype == torch.uint8
    tolerance = (APPROXIMATE_TOLERANCE if is_approximate else EXACT_TOLERANCE) + 3 * noise_level
    error = compute_relative_error(graph(probe_inputs), expected_scores)
    if not error <= tolerance:
        raise ValueError(f"the copy's scores differ from onnxruntime's by {error:.2g} times their spread")
    graph.select_mode(probe_inputs, tolerance)
    return graph, error <= EXACT_TOLERANCE and not is_quantized and not noise_level


def _describe_runtime(module: OnnxModule) -> list[str]:
    runtime = f"onnxruntime {onnxruntime.__version__} on the CPU"
    notes = [f"Attacks search on a copy that was converted to torch. Predictions and examples are from {runtime}."]
    if not module.is_exact:
        notes = [
            f"The file rounds to fewer bits or is random. Attacks take every output from {runtime}, and gradients from "
            "a float32 copy (BPDA)."
        ]
    if module.session.runs_single_images:
        notes.append("Dynamic quantization depends on the batch, so each image was run alone.")
    return notes
