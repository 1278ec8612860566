"""What the readers of both file formats return."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from askvit.errors import InputError, format_items, format_option, require_choice
from askvit.models.exported.batching import BatchedGraph
from askvit.models.exported.inputs import InputEncoder
from askvit.models.metadata import Model, ModelMetadata


class ExportedNetwork(nn.Module):
    """An ONNX or .pt2 file as a module that maps pixels (N, C, H, W) in [0, 1] to scores. It cannot be trained."""

    def __init__(self, encoder: InputEncoder, runtime: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.runtime = runtime

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.runtime(self.encoder(images))
        return scores


@dataclass(frozen=True)
class ExportedFile:
    """`metadata` holds the record that askvit stored in the file, if any, and the notes on how it was read."""

    network: ExportedNetwork
    metadata: ModelMetadata
    graph: BatchedGraph | None  # None if the file cannot be run in torch
    probe_inputs: Tensor  # inputs that it is known to take


def require_source_network(model: Model, action: str) -> None:
    """Raise `InputError` if `model` was read from an exported file. `action` completes "it cannot be"."""
    if isinstance(model.network, ExportedNetwork):
        raise InputError(
            f"{model.metadata.name} is an exported graph, which cannot be {action}. Pass the run directory or the "
            "module that it was exported from."
        )


def select_output(names: Sequence[str], output_name: str | None, default_name: str | None) -> str:
    """Return which of the outputs `names` holds the class scores.

    Raises:
        InputError: If `output_name` is not among them, or if it is None and they are ambiguous.
    """
    if output_name is not None:
        require_choice("output", output_name, names)
        return output_name
    if len(names) == 1:
        return names[0]
    if "logits" in names:
        return "logits"
    if default_name is None:
        raise InputError(
            f"any of its outputs {format_items(names)} could hold the class scores. Select one with "
            f"{format_option('output_name')}."
        )
    return default_name
