"""Splits inputs into batches, and halves the batch size after an out-of-memory error."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.errors import InputError, get_first_line
from askvit.runtime.deadline import check_deadline
from askvit.runtime.device import is_out_of_memory

logger = logging.getLogger(__name__)

type TensorFunction = Callable[..., tuple[Tensor, ...]]

# For each device type: the maximum number of activations in a batch, and of images. A CPU is slower above these.
BATCH_LIMITS = {"cpu": (2**26, 128), "cuda": (2**29, 1024)}
INPUT_COPY_COUNT = 8  # the approximate number of image-sized tensors that an attack allocates


@dataclass
class BatchSizeLimit:
    """An upper bound that out-of-memory errors lower. The classifiers derived from one model share it."""

    max_batch_size: int = sys.maxsize


def get_default_batch_size(device: torch.device, activation_count: int, input_value_count: int) -> int:
    """Return the largest batch size within `BATCH_LIMITS`. Both counts are for one image."""
    max_value_count, max_image_count = BATCH_LIMITS.get(device.type, BATCH_LIMITS["cpu"])
    value_count = activation_count + INPUT_COPY_COUNT * input_value_count
    return min(max(max_value_count // value_count, 1), max_image_count)


def run_in_batches(
    function: TensorFunction, tensors: Sequence[Tensor], batch_size: int, limit: BatchSizeLimit
) -> list[Tensor]:
    """Call `function` on consecutive slices of `tensors`, and concatenate each output.

    The batches have equal sizes, so that no small remainder runs alone. After an out-of-memory error, `limit` is set
    to half the size of the failed batch, which is retried. Empty `tensors` run as one empty batch.

    Raises:
        InputError: If a batch of one image runs out of memory.
    """
    batch_outputs: list[tuple[Tensor, ...]] = []
    image_count = len(tensors[0])
    start = 0
    while start < image_count or not batch_outputs:
        check_deadline()
        max_batch_size = min(batch_size, limit.max_batch_size)
        remaining_count = image_count - start
        batch_count = max(math.ceil(remaining_count / max_batch_size), 1)
        size = math.ceil(remaining_count / batch_count)
        batch = [tensor[start : start + size] for tensor in tensors]
        try:
            batch_outputs.append(function(*batch))
            start += size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if max_batch_size <= 1:
                raise InputError(f"The model runs out of memory on one image: {get_first_line(error)}") from error
            limit.max_batch_size = max(size // 2, 1)
            logger.info("A batch of %d images ran out of memory. Retrying with %d.", size, limit.max_batch_size)
    if len(batch_outputs) == 1:
        return list(batch_outputs[0])
    return [torch.cat(parts) for parts in zip(*batch_outputs, strict=True)]
