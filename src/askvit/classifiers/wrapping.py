"""Validates and measures a user's module, and wraps it as a classifier."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook

from askvit.classifiers.batching import get_default_batch_size
from askvit.classifiers.counting import PassCounter
from askvit.classifiers.function import FunctionModule, find_function
from askvit.classifiers.layer_calls import record_layer_calls
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.optimize import get_first_logit
from askvit.errors import InputError, format_items, format_option, get_first_line, require_positive
from askvit.runtime.eval_mode import set_eval_mode
from askvit.runtime.precision import use_full_precision
from askvit.runtime.rng import fork_seeded_rng

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 4  # the number of images on which a model is probed


@contextmanager
def wrap_classifier(
    module: nn.Module, sample_images: Tensor, batch_size: int | None = None, seed: int = 0
) -> Iterator[ModuleClassifier]:
    """Yield `module` in eval mode and full precision. Its `training` flags and the global RNG are restored on exit.

    Raises:
        InputError: If `module` cannot classify the first of `sample_images` (N, C, H, W).
    """
    require_positive(batch_size=batch_size)
    weights = [tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.is_floating_point()]
    device = weights[0].device if weights else torch.device("cpu")
    if any(weight.is_inference() for weight in weights):  # autograd rejects inference tensors, but not their copies
        logger.info("The model was built inside torch.inference_mode, which disables gradients. A copy is used.")
        with torch.inference_mode(False):
            module = copy.deepcopy(module)
    if any(weight.element_size() < 4 for weight in weights):
        logger.info("The model has reduced-precision weights. A float32 copy is used.")
        module = copy.deepcopy(module).float()
    dtype = torch.float32
    if any(parameter.dtype == torch.float64 for parameter in module.parameters()):
        dtype = torch.float64

    with use_full_precision(device), set_eval_mode(module), fork_seeded_rng(seed, device):
        probe = ModuleClassifier(module, device, dtype)
        if function := find_function(module):
            yield _measure_function(probe, function, sample_images[:SAMPLE_SIZE], batch_size)
            return
        num_classes, activation_count = _count_outputs(probe, sample_images[:1])
        yield ModuleClassifier(
            module,
            device,
            dtype,
            batch_size=batch_size or get_default_batch_size(device, activation_count, sample_images[0].numel()),
            num_classes=num_classes,
            activation_count=activation_count,
            is_differentiable=_is_differentiable(probe, sample_images[:1]),
        )


def _measure_function(
    probe: ModuleClassifier, function: FunctionModule, sample_images: Tensor, batch_size: int | None
) -> ModuleClassifier:
    """Return the classifier for a function. Its `activation_count` is 0, so that no optimized copy is made of it."""
    activation_counts = []

    def count_activations(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and next(layer.children(), None) is None:
            activation_counts.append(output.numel())

    images = probe.to_device(sample_images)
    with register_module_forward_hook(count_activations):  # it sees the modules that the function calls
        logits = replace(probe, batch_size=batch_size or len(images)).compute_logits(images)
    is_differentiable = not function.returns_labels and _is_differentiable(probe, images[:1])
    function.is_black_box = not is_differentiable
    if not is_differentiable:
        _validate_answers(function, logits)
    is_one_hot = bool(((logits == 0) | (logits == 1)).all() and (logits.sum(1) == 1).all())
    activation_count = sum(activation_counts) // len(images)
    return replace(
        probe,
        batch_size=batch_size or get_default_batch_size(probe.device, activation_count, images[0].numel()),
        num_classes=logits.shape[1],
        is_differentiable=is_differentiable,
        returns_labels=bool(function.returns_labels) or (is_one_hot and not is_differentiable),
        pass_counter=PassCounter(),
    )


def _validate_answers(function: FunctionModule, logits: Tensor) -> None:
    """Raise `InputError` if `logits` (N, classes) come from unknown class names alone, or may be probabilities."""
    if function.returns_names and logits.isnan().all():
        class_names = function.class_names or range(function.num_classes)
        raise InputError(
            f"The function returns {format_items(sorted(map(repr, function.unknown_labels)))}, but the classes are "
            f"{format_items(class_names)}. List its class names in order with {format_option('classes')}."
        )
    if function.returns_single_score and ((logits >= 0) & (logits <= 1)).all():
        raise InputError(
            "The function returns one number in [0, 1] for each image, which may be a probability or a logit. Return "
            "one column for each class, such as (1 - p, p)."
        )


def _count_outputs(classifier: ModuleClassifier, image: Tensor) -> tuple[int, int]:
    """Return the number of classes and the number of activations for `image` (1, C, H, W)."""
    try:
        with record_layer_calls(classifier.module) as calls:
            logits = classifier.compute_logits(classifier.to_device(image))
    except ValueError as error:
        layer_name = _find_batch_statistics_layer(classifier.module)
        if isinstance(error, InputError) or layer_name is None:
            raise
        raise InputError(
            f"The model's BatchNorm layer {layer_name!r} uses batch statistics even in eval mode, so a prediction "
            "depends on the other images in the batch. Build it with track_running_stats=True. On a single image the "
            f"model raises: {get_first_line(error)}"
        ) from error
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The model cannot take images of shape {tuple(image.shape[1:])}: {get_first_line(error)}. "
            f"Set {format_option('image_size')} to the size that it expects."
        ) from error
    return logits.shape[1], sum(call.output.numel() for call in calls)


def _find_batch_statistics_layer(module: nn.Module) -> str | None:
    """Return the name of the first BatchNorm layer that normalizes with the statistics of its batch."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            return name
    return None


def _is_differentiable(classifier: ModuleClassifier, image: Tensor) -> bool:
    try:
        classifier.compute_gradient(classifier.to_device(image).clone(), get_first_logit)
    except RuntimeError as error:
        logger.debug("The model is not differentiable with respect to its input: %s", get_first_line(error))
        return False
    return True
