"""Calls a user's function of images with seeded random numbers, and identifies it by its behavior."""

import hashlib
import inspect
import logging
import random
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from askvit.errors import InputError, get_first_line
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.pixels import DIGEST_BYTES
from askvit.runtime.preprocess_config import Shape
from askvit.runtime.rng import fork_all_rngs, make_generator, seed_cpu_rngs

logger = logging.getLogger(__name__)

PROBE_COUNT = 32  # calls on one synthetic image
EXTENDED_PROBE_COUNT = 512  # if the function draws random numbers: it may change the image only rarely
PROJECTION_COUNT = 4


def get_function_name(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def get_strength_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """Return the second positional parameter of `function`, unless it has a default that is not a number."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a built-in function
        return None
    match list(signature.parameters.values()):
        case [_, second, *_] if second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD):
            if second.default is second.empty or type(second.default) in (int, float):
                return second
    return None


@dataclass(frozen=True)
class UserFunction:
    """Calls `function(image, *arguments)` on one image (1, C, H, W) at a time, on the CPU.

    An output then depends on its image and its seed alone, and not on the batch or the device.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[float, ...]
    shape: Shape  # of the synthetic image on which the function is probed

    def apply(self, images: Tensor, seeds: Sequence[int]) -> Tensor:
        """Return the outputs (N, C, H, W) for `images`, with one of `seeds` for each.

        Raises:
            InputError: If the function raises an error, or returns a wrong type or shape.
        """
        outputs = images.to("cpu", copy=True, memory_format=torch.contiguous_format)
        with torch.no_grad(), fork_all_rngs(0, torch.device("cpu")):
            for image, seed in zip(outputs[:, None], seeds, strict=True):
                seed_cpu_rngs(seed)
                image.copy_(self._call(image.clone()))
        return outputs.to(images.device)

    @cached_property
    def is_random(self) -> bool:
        first_output = self.apply(self._probe_image, [0])
        probe_count = EXTENDED_PROBE_COUNT if self._uses_global_generators() else PROBE_COUNT
        return any(not self.apply(self._probe_image, [seed]).equal(first_output) for seed in range(1, probe_count))

    @cached_property
    def digest(self) -> str:
        """A hash of the outputs on a synthetic image, or of the source code if no seed reproduces them."""
        projections = self._compute_projections()
        text = " ".join(f"{value:.3g}" for value in projections.tolist())  # further digits depend on the CPU
        if self.is_random and not self._compute_projections().equal(projections):
            logger.warning(
                "%s has a random generator of its own, so the seed does not reproduce its draws. "
                "The global generators of torch, numpy.random and random are seeded.",
                self.name,
            )
            text = re.sub(r" at 0x\w+", "", repr(self.function))
            with suppress(OSError, TypeError):  # an instance, or a function without a file, has only its repr
                text = inspect.getsource(self.function)
        return hashlib.sha256(text.encode()).digest()[:DIGEST_BYTES].hex()

    @cached_property
    def _probe_image(self) -> Tensor:
        return torch.rand(1, *self.shape, generator=make_generator(0))

    def _compute_projections(self) -> Tensor:
        """Return random projections (PROJECTION_COUNT,) of the changes to the synthetic image, summed over seeds."""
        image = self._probe_image
        seeds = range(PROBE_COUNT if self.is_random else 1)
        changes = torch.stack([self.apply(image, [seed]) - image for seed in seeds]).sum(0).nan_to_num().flatten()
        return torch.randn(PROJECTION_COUNT, len(changes), generator=make_generator(1)) @ changes

    def _uses_global_generators(self) -> bool:
        with torch.no_grad(), fork_all_rngs(0, torch.device("cpu")):
            initial_draws = _draw_from_global_generators()
            seed_cpu_rngs(0)
            self._call(self._probe_image.clone())
            return _draw_from_global_generators() != initial_draws

    def _call(self, image: Tensor) -> Tensor:
        shape = tuple(image.shape)
        subject = f"The transform {self.name}"
        try:
            output = self.function(image, *self.arguments)
        except Exception as error:
            raise InputError(
                f"{subject} gets a float tensor of shape {shape} on the CPU, with values in 0..1. It fails with "
                f"{type(error).__name__}: {get_first_line(error)}"
            ) from error
        if isinstance(output, np.ndarray):
            output = torch.from_numpy(output.copy())  # torch rejects negative strides
        if not isinstance(output, Tensor):
            raise InputError(f"{subject} must return a tensor or an array, got {type(output).__name__}.")
        if output.shape != shape:
            raise InputError(f"{subject} must return the shape of its input, {shape}, got {tuple(output.shape)}.")
        return to_float(output)


def _draw_from_global_generators() -> tuple[float, float, float]:
    return torch.rand(()).item(), np.random.random(), random.random()
