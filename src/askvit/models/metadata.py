"""A network and its metadata."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor, nn

from askvit.classifiers.outputs import extract_logits
from askvit.leakage import TrainingImageIndex
from askvit.models.architectures.network import Network, Normalize
from askvit.models.exported.batching import accept_any_batch_size
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.threat_models.base import ThreatModel


@dataclass(frozen=True)
class ModelMetadata:
    """What is known about a network. A field is None if its value is unknown."""

    name: str
    architecture: dict[str, Any] | None = None  # the name and options that timm builds the network from
    preprocessing: PreprocessConfig | None = None
    normalization: dict[str, Any] | None = None  # mean, std and flip_channels, unless the network applies them
    class_names: tuple[str, ...] | None = None
    new_head_classes: int | None = None  # the class count, if training replaced the last layer
    is_trained: bool | None = None
    threat: ThreatModel | None = None  # what it was trained for
    sigma: float | None = None  # of the Gaussian noise that it was trained with
    data: str | None = None  # what it was trained on
    data_options: dict[str, str] = field(default_factory=dict)  # how `data` was read, such as its label_column
    training_image_hashes: TrainingImageIndex = field(default_factory=TrainingImageIndex)  # validation images too
    has_incomplete_hashes: bool = False  # whether it was trained on images that `training_image_hashes` lacks
    has_internal_normalization: bool = False  # stated by an exported file, whose layers do not show it
    notes: tuple[str, ...] = ()  # how it was loaded; copied into each result
    warnings: tuple[str, ...] = ()  # copied into each result, which is then not reliable


class Model(nn.Module):
    """Maps pixels (N, C, H, W) in [0, 1] to logits (N, num_classes), with the normalization in `metadata`."""

    def __init__(self, network: nn.Module, metadata: ModelMetadata) -> None:
        super().__init__()
        self.normalise: nn.Module = nn.Identity()
        if settings := metadata.normalization:
            channel_count = metadata.preprocessing.shape[0] if metadata.preprocessing else len(settings["mean"])
            # With 0.4.2's preprocessing, which an unfinished run resumes with, the processor does the flip.
            is_flipped_by_processor = (
                metadata.preprocessing
                and metadata.preprocessing.processor
                and not metadata.preprocessing.undo_channel_flip
            )
            flip_channels = settings.get("flip_channels", False) and not is_flipped_by_processor
            layer = Normalize(settings["mean"], settings["std"], channel_count, flip_channels)
            self.normalise = layer.to(next(chain(network.parameters(), network.buffers()), layer.mean).device)
        self.network = network
        self.metadata = metadata
        self.training = network.training

    def forward(self, x: Tensor) -> Tensor:
        return extract_logits(self.network(self.normalise(x)), x.shape[0])


def with_num_classes(architecture: dict[str, Any], num_classes: int) -> dict[str, Any]:
    return architecture | {"options": architecture["options"] | {"num_classes": num_classes}}


def attach_metadata(module: nn.Module, metadata: ModelMetadata) -> None:
    """Store `metadata` on a module that was trained in place, where `wrap_model` finds it."""
    vars(module)["metadata" if isinstance(module, Model) else "askvit_card"] = metadata


def wrap_model(module: nn.Module, name: str | None = None) -> Model:
    if isinstance(module, Model):
        return module
    if isinstance(metadata := vars(module).get("askvit_card"), ModelMetadata):
        return Model(module, metadata)
    if isinstance(module, Network):
        architecture = with_num_classes(module.architecture, module.num_classes)  # its head may have been reset
        return Model(module, ModelMetadata(architecture["name"], architecture, PreprocessConfig(module.input_size)))
    return Model(accept_any_batch_size(module), ModelMetadata(name or type(module).__name__))
