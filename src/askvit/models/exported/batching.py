"""Runs a graph that was exported for one batch size on any number of images."""

import logging
import warnings
from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from askvit.classifiers.external import is_tracing
from askvit.classifiers.outputs import extract_logits
from askvit.errors import InputError, get_first_line

logger = logging.getLogger(__name__)

EXACT_TOLERANCE = 1e-3  # for `compute_relative_error`


class BatchMode(Enum):
    """From the fastest to the most general."""

    WHOLE = auto()  # the graph takes any batch size, whatever the file declares
    VECTORIZED = auto()  # `torch.vmap` over chunks of the declared size
    SEQUENTIAL = auto()


class BatchedGraph(nn.Module):
    """Maps any number of inputs (N, ...) to scores (N, outputs). `chunk_size` is the file's fixed batch size."""

    def __init__(self, graph: nn.Module, chunk_size: int | None) -> None:
        super().__init__()
        self.graph = graph
        self.chunk_size = chunk_size
        self.mode = BatchMode.SEQUENTIAL if chunk_size else BatchMode.WHOLE

    @property
    def padded_batch_size(self) -> int:
        """The size to which a smaller batch is padded."""
        return 1 if self.mode is BatchMode.WHOLE else self.chunk_size or 1

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.chunk_size or self.mode is BatchMode.WHOLE:
            return self._run_graph(inputs)
        # Hooks and the tracer would see the batched tensors of vmap, which are invalid outside it.
        if self.mode is BatchMode.SEQUENTIAL or is_tracing.get() or len(inputs) <= self.chunk_size:
            return run_in_chunks(self._run_graph, inputs, self.chunk_size)
        with warnings.catch_warnings(action="ignore"):  # vmap warns about each operator that it has to loop over
            scores: Tensor = torch.vmap(self._run_graph, randomness="different")(_make_chunks(inputs, self.chunk_size))
        return scores.flatten(0, 1)[: len(inputs)]

    def select_mode(self, probe_inputs: Tensor, tolerance: float = EXACT_TOLERANCE) -> None:
        """Use the fastest mode that reproduces the scores of `BatchMode.SEQUENTIAL`."""
        if not self.chunk_size:
            return
        inputs = probe_inputs[torch.arange(self.chunk_size + len(probe_inputs) - 1) % len(probe_inputs)]
        expected_scores = self(inputs)
        for mode in (BatchMode.WHOLE, BatchMode.VECTORIZED):
            self.mode = mode
            try:
                error = compute_relative_error(self(inputs), expected_scores)
            except (RuntimeError, IndexError, ValueError) as exception:
                logger.debug("The graph does not run in %s: %s", mode, get_first_line(exception))
                continue
            if error <= tolerance:
                return
        self.mode = BatchMode.SEQUENTIAL

    def _run_graph(self, inputs: Tensor) -> Tensor:
        return flatten_scores(self.graph(inputs), len(inputs))


class FixedBatchModule(nn.Module):
    """Runs the module of an exported program, whose guards accept `padded_batch_size` images only."""

    def __init__(self, module: nn.Module, padded_batch_size: int) -> None:
        super().__init__()
        self.module = module
        self.padded_batch_size = padded_batch_size

    def forward(self, images: Tensor) -> Tensor:
        return run_in_chunks(self._compute_logits, images, self.padded_batch_size)

    def _compute_logits(self, images: Tensor) -> Tensor:
        return extract_logits(self.module(images), len(images))


def accept_any_batch_size(module: nn.Module) -> nn.Module:
    """Return `module`, wrapped if it is from `ExportedProgram.module()` and has a fixed batch size."""
    if not isinstance(module, GraphModule) or not hasattr(module, "range_constraints"):
        return module
    batch_size = module.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
    return FixedBatchModule(module, batch_size) if isinstance(batch_size, int) else module


def run_in_chunks(function: Callable[[Tensor], Tensor], inputs: Tensor, chunk_size: int) -> Tensor:
    """Apply `function` to batches of exactly `chunk_size` rows of `inputs`, and concatenate the results."""
    return torch.cat([function(chunk) for chunk in _make_chunks(inputs, chunk_size)])[: len(inputs)]


def has_score_shape(shape: tuple[int, ...], image_count: int) -> bool:
    """Return whether `shape` is (image_count, outputs), apart from dimensions of size 1."""
    if image_count > 1:
        if shape[:1] != (image_count,):
            return False
        shape = shape[1:]
    return sum(size > 1 for size in shape) <= 1


def flatten_scores(scores: Tensor, image_count: int) -> Tensor:
    if not has_score_shape(tuple(scores.shape), image_count):
        raise InputError(
            f"The model must return scores of shape (images, classes), got {tuple(scores.shape)} for {image_count} "
            "images."
        )
    return scores.reshape(image_count, -1)


def compute_relative_error(scores: Tensor, expected_scores: Tensor) -> float:
    """Return the mean absolute error of `scores` (N, outputs), relative to the spread of the expected logits."""
    spread = extract_logits(expected_scores.float(), len(expected_scores)).std(1).mean()
    return float((scores - expected_scores).abs().mean() / spread.clamp_min(torch.finfo().tiny))


def _make_chunks(inputs: Tensor, chunk_size: int) -> Tensor:
    """Return (chunks, chunk_size, ...). The last chunk is padded with copies of the last row."""
    padding = inputs[-1:].expand(-len(inputs) % chunk_size, *inputs.shape[1:])
    return torch.cat([inputs, padding]).unflatten(0, (-1, chunk_size))
