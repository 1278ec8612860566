"""A trained model on disk: a run directory, or one of its weights files, whose header describes the model too."""

import base64
import filecmp
import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from askvit.errors import InputError
from askvit.leakage import TrainingImageIndex
from askvit.models.identity import ProbeLogits
from askvit.models.metadata import ModelMetadata
from askvit.models.weights import StateDict, read_metadata, read_state, write_state
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.storage.serialization import (
    FORMAT_VERSION,
    RUN_FILE,
    open_record,
    require_supported_version,
    write_atomically,
)
from askvit.threat_models.registry import read_threat_model

BEST_WEIGHTS_FILE = "best.safetensors"
LAST_WEIGHTS_FILE = "last.safetensors"
TRAINING_INDEX_FILE = "seen.safetensors"
HEADER_KEY = "askvit"
MAX_EMBEDDED_INDEX_BYTES = 2**25  # safetensors limits a header to 100 MB
# These hold paths of the training machine, so they stay out of weights files, which people publish.
PRIVATE_KEYS = ("data", "data_options")
UNFINISHED_WARNING = (
    "The training run is not finished, so these are intermediate weights. Repeat its command to finish it."
)
INCOMPLETE_INDEX_WARNING = (
    "The index of the model's training images is unavailable or incomplete, so some of them may be among the scored "
    f"images. Load the weights from their run directory, which has the index in {TRAINING_INDEX_FILE}."
)


@dataclass(frozen=True)
class Snapshot:
    """The weights at one validation."""

    state: StateDict
    probe_logits: ProbeLogits | None


def write_model_files(
    run_directory: Path, metadata: ModelMetadata, snapshots: dict[str, Snapshot], is_finished: bool
) -> None:
    """Write the training-image index, and each of `snapshots` under its file name with a self-contained header."""
    index_bytes = safetensors.torch.save(metadata.training_image_hashes.to_tensors())
    write_atomically(run_directory / TRAINING_INDEX_FILE, index_bytes)
    header = {
        "format_version": FORMAT_VERSION,
        "finished": is_finished,
        "model": _remove_private_keys(serialize_metadata(metadata)),
        "seen_sha256": hashlib.sha256(index_bytes).hexdigest(),
    }
    if len(index_bytes) <= MAX_EMBEDDED_INDEX_BYTES:
        header["seen"] = base64.b64encode(index_bytes).decode()
    for file_name, snapshot in snapshots.items():
        file_metadata = {HEADER_KEY: json.dumps(header | {"probe_logits": snapshot.probe_logits})}
        write_state(run_directory / file_name, snapshot.state, file_metadata)


def serialize_metadata(metadata: ModelMetadata) -> dict[str, Any]:
    return {
        "architecture": metadata.architecture,
        "fit": metadata.preprocessing and metadata.preprocessing.to_dict(),
        "normalisation": metadata.normalization,
        "class_names": metadata.class_names,
        "new_head": metadata.new_head_classes,
        "threat": metadata.threat and metadata.threat.to_dict(),
        "data": metadata.data,
        "data_options": metadata.data_options,
        "seen_incomplete": metadata.has_incomplete_hashes,
        "sigma": metadata.sigma,
    }


def get_warnings(metadata: ModelMetadata, is_finished: bool) -> tuple[str, ...]:
    """Return the warnings for every result of the run that `metadata` describes."""
    warnings = []
    if not is_finished:
        warnings.append(UNFINISHED_WARNING)
    if metadata.has_incomplete_hashes:
        warnings.append(INCOMPLETE_INDEX_WARNING)
    return tuple(warnings)


def read_model_metadata(run_directory: Path) -> ModelMetadata:
    if not (run_directory / RUN_FILE).is_file():
        raise InputError(
            f"{run_directory} is not a run directory: it has no {RUN_FILE}. Pass the output directory of training."
        )
    with open_record(run_directory / RUN_FILE) as record:
        if (run_directory / TRAINING_INDEX_FILE).exists():
            index = TrainingImageIndex.from_tensors(read_state(run_directory / TRAINING_INDEX_FILE))
        else:
            index = _decode_index(_read_header(run_directory / BEST_WEIGHTS_FILE))
        return parse_metadata(record, str(run_directory), index)


def read_weights_metadata(weights_path: Path) -> ModelMetadata | None:
    """Return the metadata of the run that wrote `weights_path`, or None if no run is known to have written it."""
    header = _read_header(weights_path)
    for path in (weights_path.resolve(), weights_path):
        if _is_in_own_run_directory(path, header):
            metadata = replace(read_model_metadata(path.parent), name=str(weights_path))
            if header and not header["finished"]:
                return replace(metadata, warnings=get_warnings(metadata, is_finished=False))
            return metadata
    if not header:
        return None
    try:
        return parse_metadata(header, str(weights_path), _decode_index(header))
    except (KeyError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"The header of {weights_path} is corrupt: {error!r}.") from error


def read_probe_logits(weights_path: Path) -> ProbeLogits | None:
    return _read_header(weights_path).get("probe_logits")


def _read_header(weights_path: Path) -> dict[str, Any]:
    """Return what `write_model_files` stored in the header. It is empty for files of 0.4.2 and of other tools."""
    try:
        header: dict[str, Any] = json.loads(read_metadata(weights_path).get(HEADER_KEY, "{}"))
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{weights_path} is missing, truncated or corrupt: {error}.") from error
    require_supported_version(weights_path, header.get("format_version", FORMAT_VERSION))
    return header


def _is_in_own_run_directory(weights_path: Path, header: dict[str, Any]) -> bool:
    record_path = weights_path.with_name(RUN_FILE)
    if not record_path.is_file() or b'"askvit_version"' not in record_path.read_bytes():
        return False
    if not header:
        run_files = [
            path for path in map(weights_path.with_name, (BEST_WEIGHTS_FILE, LAST_WEIGHTS_FILE)) if path.is_file()
        ]
        return any(path == weights_path or filecmp.cmp(path, weights_path, shallow=False) for path in run_files)
    index_path = weights_path.with_name(TRAINING_INDEX_FILE)
    if index_path.is_file() and hashlib.sha256(index_path.read_bytes()).hexdigest() != header.get("seen_sha256"):
        return False
    with open_record(record_path) as record:
        return _remove_private_keys(record["model"]) == header.get("model")


def _remove_private_keys(model_record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in model_record.items() if key not in PRIVATE_KEYS}


def _decode_index(header: dict[str, Any]) -> TrainingImageIndex:
    if "seen" not in header:
        return TrainingImageIndex()
    return TrainingImageIndex.from_tensors(safetensors.torch.load(base64.b64decode(header["seen"])))


def parse_metadata(record: dict[str, Any], name: str, index: TrainingImageIndex) -> ModelMetadata:
    """`record` is the content of `run.json` or the header of a weights file."""
    model_record = record["model"]
    metadata = ModelMetadata(
        name=name,
        architecture=model_record["architecture"],
        preprocessing=PreprocessConfig.from_dict(model_record["fit"]),
        normalization=model_record["normalisation"],
        class_names=tuple(model_record["class_names"] or ()) or None,
        new_head_classes=model_record.get("new_head"),
        is_trained=True,
        threat=read_threat_model(model_record["threat"]),
        sigma=model_record.get("sigma"),
        data=model_record.get("data"),
        data_options=model_record.get("data_options", {}),
        training_image_hashes=index,
        has_incomplete_hashes=model_record.get("seen_incomplete", False) or not index,
    )
    return replace(metadata, warnings=get_warnings(metadata, record["finished"]))
