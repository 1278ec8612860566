"""The trained models that come with the package. tools/bundle_model.py writes their files."""

import json
from pathlib import Path

from askvit.leakage import TrainingImageIndex
from askvit.models import runs, timm_models
from askvit.models.metadata import Model
from askvit.models.weights import StateDict, read_metadata, read_state

DIRECTORY = Path(__file__).parent
BUNDLED_NAMES = ("ask_vit_nano.cifar10",)
# The prefixes of a file's tensors. A weight that has a scale is stored as int8.
WEIGHT_PREFIX = "weight/"
SCALE_PREFIX = "scale/"
INDEX_PREFIX = "index/"


def get_bundle_path(name: str) -> Path:
    return DIRECTORY / f"{name}.safetensors"


def load_bundled_model(name: str) -> Model:
    path = get_bundle_path(name)
    tensors = read_state(path)
    index = TrainingImageIndex.from_tensors(_select_tensors(tensors, INDEX_PREFIX))
    metadata = runs.parse_metadata(json.loads(read_metadata(path)[runs.HEADER_KEY]), name, index)
    assert metadata.architecture
    network = timm_models.build_model(metadata.architecture["name"], metadata.architecture["options"]).network
    state = _select_tensors(tensors, WEIGHT_PREFIX)
    for key, scale in _select_tensors(tensors, SCALE_PREFIX).items():
        state[key] = state[key] * scale
    network.load_state_dict(state)
    return Model(network, metadata)


def _select_tensors(tensors: StateDict, prefix: str) -> StateDict:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
