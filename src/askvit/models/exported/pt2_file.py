"""Reads a .pt2 file as a module, without `torch.export.load`, which runs code that the file contains."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch import Tensor

from askvit.errors import InputError
from askvit.models.exported.batching import BatchedGraph
from askvit.models.exported.graph import Graph, Operation, widen_dtype
from askvit.models.exported.inputs import InputEncoder, InputSignature
from askvit.models.exported.module import ExportedFile, ExportedNetwork, select_output
from askvit.models.exported.options import FileOptions
from askvit.models.exported.pt2_archive import DTYPES, Pt2Archive
from askvit.models.exported.pt2_graph import GraphReader, Record
from askvit.models.exported.record import PT2_MEMBER, read_record

# For each kind of input that is a stored tensor: the key of its qualified name.
TENSOR_NAME_KEYS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def read_pt2_file(path: Path, options: FileOptions) -> ExportedFile:
    """Raises `InputError`, whose message continues a sentence about the file, or any error if it is corrupt."""
    with ZipFile(path) as zip_file:
        archive = Pt2Archive(zip_file, path.stat().st_size)
        program = archive.read_program()["graph_module"]
        tensors = archive.read_tensors()
        record_name = f"extra/{PT2_MEMBER}"
        record = archive.read_member(record_name) if record_name in archive.members else None
    metadata = read_record(record, str(path))

    image_meta = _get_image_meta(program)
    signature = InputSignature(tuple(size.get("as_int") for size in image_meta["sizes"]), DTYPES[image_meta["dtype"]])
    encoder = InputEncoder(signature, options, metadata.preprocessing)
    graph = Graph()
    images = graph.inputs[0]
    if signature.dtype == torch.float64:
        images = graph.add_call(Tensor.double, images)
    inputs = [_get_input(spec, images, tensors) for spec in program["signature"]["input_specs"]]
    outputs = _name_outputs(program, GraphReader(program["graph"], graph).read_nodes(inputs))
    name = select_output(list(outputs), options.output_name, default_name="0" if "0" in outputs else None)
    graph.set_output(outputs[name])

    batched_graph = BatchedGraph(graph, signature.sizes[0])
    probe_inputs = encoder.find_probe_inputs(batched_graph, _get_traced_size(image_meta))
    notes = []
    if len(outputs) > 1:
        notes.append(f"The logits are the output {name!r}.")
    if batched_graph(probe_inputs).shape[1] == 1 and (logits := _find_sigmoid_input(graph, outputs[name])):
        graph.set_output(logits)
        notes.append("The logits are the input of the final sigmoid.")
    if signature.dtype != widen_dtype(signature.dtype):
        notes.append("The file has reduced precision. It was run in float32.")
    batched_graph.select_mode(probe_inputs)
    network = ExportedNetwork(encoder, batched_graph)
    return ExportedFile(network, replace(metadata, notes=tuple(notes)), batched_graph, probe_inputs)


def _get_image_meta(program: Record) -> Record:
    arguments = [spec["user_input"]["arg"] for spec in program["signature"]["input_specs"] if "user_input" in spec]
    if len(arguments) != 1 or "as_tensor" not in arguments[0]:
        raise InputError(f"it must have one input, a tensor of images, but has {len(arguments)} inputs.")
    meta: Record = program["graph"]["tensor_values"][arguments[0]["as_tensor"]["name"]]
    return meta


def _get_traced_size(image_meta: Record) -> tuple[Any, ...]:
    """Return the sizes of the example that the program was traced on, without the batch size."""
    return tuple(
        size.get("as_int") or (size["as_expr"]["hint"] or {}).get("as_int") for size in image_meta["sizes"][1:]
    )


def _get_input(spec: Record, images: Any, tensors: dict[str, Tensor]) -> Any:
    ((kind, content),) = spec.items()
    if kind in TENSOR_NAME_KEYS:
        return tensors[content[TENSOR_NAME_KEYS[kind]]]
    if kind == "user_input":
        return images
    if kind == "constant_input":  # the nodes contain its value
        return None
    raise InputError(f"it has an input of the unsupported kind {kind!r}.")


def _name_outputs(program: Record, outputs: list[Any]) -> dict[str, Any]:
    """Return the outputs of the forward pass by their keys if it returns a flat dict, and otherwise by position."""
    specs = program["signature"]["output_specs"]
    outputs = [output for output, spec in zip(outputs, specs, strict=True) if "user_output" in spec]
    _, tree = json.loads(program["module_call_graph"][0]["signature"]["out_spec"])
    context = tree["context"]
    names = json.loads(context) if isinstance(context, str) and context.startswith("[") else []
    if len(names) != len(outputs):
        names = range(len(outputs))
    return {str(name): output for name, output in zip(names, outputs, strict=True)}


def _find_sigmoid_input(graph: Graph, value: Any) -> Any:
    """Return the input of the sigmoid that `value` is a view of, or None. As a logit it would always mean class 1."""
    while getattr(graph.get_target(value), "is_view", False):
        value = graph.calls[value].args[0]
    target = graph.get_target(value)
    if isinstance(target, Operation) and target.function is torch.ops.aten.sigmoid.default:
        return graph.calls[value].args[0]
    return None
