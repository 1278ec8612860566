"""Converts what a user's function returns to scores or labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from askvit.classifiers.outputs import unwrap_output
from askvit.errors import InputError, get_first_line

type Label = int | str


def convert_output(output: Any, image_count: int) -> Tensor | list[Label]:
    """Return float scores (N, K), which keep their autograd graph, or one integer or string for each image.

    Raises:
        InputError: If `output` has neither one label nor one row of numbers for each of `image_count` images.
    """
    try:
        values = _stack_values(output)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _make_output_error(f"a {type(output).__name__} that is no array ({get_first_line(error)})") from error
    shape = tuple(values.shape)
    is_squeezed = image_count == 1 and len(shape) < 2
    if not is_squeezed and (shape[:1] != (image_count,) or np.prod(shape[2:]) > 1):
        raise _make_output_error(f"a {type(output).__name__} of shape {shape} for {image_count} images")
    values = values.reshape(image_count, -1)
    has_one_column = values.shape[1] == 1
    if isinstance(values, Tensor):
        if values.is_floating_point():
            return values
        return values[:, 0].long().tolist() if has_one_column else values.float()
    if output is None or not has_one_column or any(isinstance(value, dict | list) for value in values[:, 0]):
        raise _make_output_error(f"{output!r:.80}")
    return [_convert_label(value) for value in values[:, 0]]


def _stack_values(output: Any) -> Tensor | np.ndarray:
    """Return numbers as a tensor, and any other values as an array."""
    has_auxiliary_outputs = isinstance(output, tuple) and any(getattr(item, "ndim", 0) == 2 for item in output[:1])
    if has_auxiliary_outputs or not isinstance(output, list | tuple):
        output = unwrap_output(output)
    if isinstance(output, Tensor):
        return output
    if isinstance(output, list | tuple) and all(isinstance(item, Tensor) for item in output):
        return torch.stack([item.squeeze() for item in output])
    array = np.array(output)
    if array.dtype.kind in "biuf":
        return torch.from_numpy(array)
    return array


def _convert_label(value: Any) -> Label:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, int | np.integer):
        return int(value)
    return str(value)


def _make_output_error(actual: str) -> InputError:
    return InputError(
        "The function must return scores of shape (images, classes), or one class index or class name for each image, "
        f"as a tensor, an array or a list. It returned {actual}."
    )
