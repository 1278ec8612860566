"""Converts a model's output to logits and labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from askvit.errors import InputError

SHAPE_OPERATIONS = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select")


def extract_logits(output: Any, image_count: int) -> Tensor:
    """Return the scores (N, classes) in a tensor, mapping, sequence or object with `logits`.

    A single logit z for each image becomes the two logits (0, z).

    Raises:
        InputError: If `output` has no unambiguous float scores, or is a single probability for each image.
    """
    scores = unwrap_output(output)
    if not isinstance(scores, Tensor) or not scores.is_floating_point() or scores.shape[2:].numel() > 1:
        actual = type(scores).__name__
        if isinstance(scores, Tensor):
            actual = f"{scores.dtype} of shape {tuple(scores.shape)}"
        raise InputError(f"The model must return float scores of shape (images, classes), got {actual}.")
    logits = scores.reshape(image_count, -1)  # also restores the batch dimension that squeeze() removes for one image
    if logits.shape[1] > 1:
        return logits
    if _is_sigmoid_output(logits):  # interpreted as a logit, a probability would always predict class 1
        raise InputError("The model returns one probability for each image. Remove its final sigmoid.")
    return torch.cat([torch.zeros_like(logits), logits], dim=1)


def are_probabilities(scores: Tensor) -> bool:
    """Return whether every row of `scores` (N, classes) is non-negative and sums to 1."""
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all())


def invert_softmax(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def select_classes(logits: Tensor, class_indices: list[int] | None) -> Tensor:
    """Return the columns `class_indices` of `logits` (N, classes). None selects all."""
    if class_indices is None:
        return logits
    return logits[:, class_indices]


def predict_labels(logits: Tensor) -> Tensor:
    """Return the argmax of `logits` (N, classes), or -1, which equals no label, for a row that contains NaN."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def unwrap_output(output: Any) -> Any:
    """Return the entry of a mapping, sequence or object that holds the scores."""
    if isinstance(output, Mapping):
        if "logits" in output:
            return output["logits"]
        if len(output) != 1:
            raise InputError(f"The model returns the keys {list(output)}. Name the class scores 'logits'.")
        return next(iter(output.values()))
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple | list) and output:
        return output[0]
    return output


def _is_sigmoid_output(scores: Tensor) -> bool:
    node = scores.grad_fn
    while node and node.name().startswith(SHAPE_OPERATIONS):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
