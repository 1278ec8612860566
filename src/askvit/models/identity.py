"""Identifies the function that a model computes by its logits on fixed synthetic images.

Weights alone do not identify it: a changed activation function or BatchNorm epsilon loads the same state dict.
"""

import copy
import logging
from itertools import chain

import torch
from torch import Tensor

from askvit.errors import InputError, format_option, get_first_line
from askvit.models.metadata import Model
from askvit.runtime.eval_mode import set_eval_mode
from askvit.runtime.precision import use_full_precision
from askvit.runtime.preprocess_config import Shape
from askvit.runtime.rng import fork_seeded_rng

logger = logging.getLogger(__name__)

type ProbeLogits = list[list[float]]
PROBE_FREQUENCIES = (0.7, 2.3, 7.1, 101.3)  # of each probe image, in cycles per side; the last one aliases to noise
MAX_STORED_CLASSES = 100
# Of a probe image's difference in logits, relative to their norm.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.1  # for a module whose 16-bit parameters have rounded the stored weights


def make_probe_images(shape: Shape) -> Tensor:
    """Return 8-bit interference patterns (4, C, H, W) in [0, 1]. Stored logits depend on this exact formula."""
    channel_count, height, width = shape
    frequencies = 2 * torch.pi * torch.tensor(PROBE_FREQUENCIES, dtype=torch.float64).view(-1, 1, 1, 1)
    phases = torch.arange(1, channel_count + 1, dtype=torch.float64).view(-1, 1, 1)
    rows = torch.arange(height, dtype=torch.float64).view(-1, 1) / height
    columns = torch.arange(width, dtype=torch.float64) / width
    pattern = (frequencies * (rows + columns**2) + phases).sin() * (
        frequencies * (columns - rows**2) - 2 * phases
    ).cos()
    return ((0.5 + 0.7 * pattern).clamp(0, 1) * 255).round() / 255


def record_probe_logits(model: Model) -> ProbeLogits | None:
    """Return the logits to store, or None if they cannot identify `model` because they are random or not finite."""
    logits = _compute_probe_logits(model, seed=0)
    if (
        not logits.isfinite().all()
        or _compute_errors(_compute_probe_logits(model, seed=1), logits).max() > TOLERANCE / 10
    ):
        logger.debug("%s has random or non-finite logits in eval mode, so none are stored.", model.metadata.name)
        return None
    probe_logits: ProbeLogits = logits.tolist()
    return probe_logits


def verify_probe_logits(model: Model, probe_logits: ProbeLogits | None, run_name: str) -> None:
    """Check that `model` reproduces the `probe_logits` stored with its weights. Runs of 0.4.2 have none.

    Raises:
        InputError: If the logits differ by more than another device, precision or memory format explains.
    """
    if probe_logits is None:
        return
    expected = torch.tensor(probe_logits, dtype=torch.float64)
    try:
        actual = _compute_probe_logits(model, seed=0)
    except (RuntimeError, AssertionError) as error:  # such as code that needs a GPU, which the caller has yet to select
        logger.warning("Cannot verify that the model is the one that %s trained: %s", run_name, get_first_line(error))
        return
    if actual.shape == expected.shape:
        errors = _compute_errors(actual, expected)
        tolerance = HALF_PRECISION_TOLERANCE if _is_half_precision(model) else TOLERANCE
        # Rounding can flip a discrete step of the model, such as a top-k, so one image may differ.
        if int((errors <= tolerance).sum()) >= len(errors) - 1:
            return
        difference = f"differ from the stored ones by up to {float(errors.max()):.1%}"
    else:
        difference = f"have the shape {tuple(actual.shape)}, but the stored ones have {tuple(expected.shape)}"
    raise InputError(
        f"The model is not the one that {run_name} trained: with the same weights, its logits on probe images "
        f"{difference}. Its code, its switches or a library that builds it has changed. Restore the version that was "
        f"trained, or train again with another {format_option('out')}."
    )


def _compute_probe_logits(model: Model, seed: int) -> Tensor:
    assert model.metadata.preprocessing is not None
    images = make_probe_images(model.metadata.preprocessing.shape)
    if _is_half_precision(model):
        model = copy.deepcopy(model).float()
    tensors = chain(model.network.parameters(), model.network.buffers())
    reference = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    device = reference.device
    with use_full_precision(device), set_eval_mode(model), fork_seeded_rng(seed, device), torch.no_grad():
        logits: Tensor = model(images.to(device, reference.dtype))
    return logits[:, :MAX_STORED_CLASSES].cpu().double()


def _compute_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each image's error, relative to the mean norm of the `expected` logits (N, classes)."""
    scale = expected.norm(dim=1).mean().clamp_min(1e-2)
    errors: Tensor = (actual - expected).norm(dim=1) / scale
    return errors


def _is_half_precision(model: Model) -> bool:
    return any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
