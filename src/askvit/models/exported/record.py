"""The JSON record that `askvit.export` stores inside a file, so that the file alone describes its model."""

import base64
import json
from dataclasses import replace

import safetensors.torch

from askvit import __version__
from askvit.leakage import TrainingImageIndex
from askvit.models.metadata import Model, ModelMetadata
from askvit.models.overrides import has_normalization
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.threat_models.registry import read_threat_model

ONNX_KEY = "askvit"  # in the model's metadata_props
PT2_MEMBER = "askvit.json"  # among the extra files
MISSING_INDEX_WARNING = (
    "The file is from askvit 0.4.2, which stored no index of the training images, so some of them may be among the "
    "scored images. Export the model again."
)


def make_record(model: Model, preprocessing: PreprocessConfig) -> str:
    """The path of the training data is left out, since people publish these files."""
    metadata = model.metadata
    index_bytes = safetensors.torch.save(metadata.training_image_hashes.to_tensors())
    record = {
        "askvit_version": __version__,
        "fit": preprocessing.to_dict(),
        "class_names": metadata.class_names,
        "normalized": has_normalization(model),
        "threat": metadata.threat and metadata.threat.to_dict(),
        "sigma": metadata.sigma,
        "warnings": metadata.warnings,
        "seen": base64.b64encode(index_bytes).decode(),
    }
    return json.dumps(record)


def read_record(text: str | bytes | None, name: str) -> ModelMetadata:
    """Return what the record `text` states about the model. A file that another tool wrote has no record."""
    if text is None:
        return ModelMetadata(name, is_trained=True)
    record = json.loads(text)
    metadata = ModelMetadata(
        name,
        preprocessing=PreprocessConfig.from_dict(record["fit"]),
        class_names=tuple(map(str, record["class_names"] or ())) or None,
        is_trained=True,
    )
    if "seen" not in record:
        return replace(metadata, warnings=(MISSING_INDEX_WARNING,))
    return replace(
        metadata,
        has_internal_normalization=bool(record["normalized"]),
        threat=record["threat"] and read_threat_model(record["threat"]),
        sigma=record["sigma"],
        training_image_hashes=TrainingImageIndex.from_tensors(safetensors.torch.load(base64.b64decode(record["seen"]))),
        warnings=tuple(map(str, record["warnings"])),
    )
