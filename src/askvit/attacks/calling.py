"""`attack(model, images, labels)`: tensors in and out."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from askvit.adaptive.inspection import inspect_model
from askvit.attacks.base import Attack
from askvit.attacks.in_memory import run_complete_attack
from askvit.attacks.runner import AttackRunner
from askvit.attacks.state import get_shard_size
from askvit.attacks.suites.definition import get_verdict_definition
from askvit.attacks.suites.verdict import Verdict
from askvit.classifiers.function import find_function
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.wrapping import SAMPLE_SIZE, wrap_classifier
from askvit.errors import InputError
from askvit.models.loading import ModelSource, load
from askvit.models.metadata import Model
from askvit.options import CallOptions
from askvit.runtime.pixel_conversion import to_uint8
from askvit.runtime.precision import should_use_bf16
from askvit.runtime.rng import fork_seeded_rng
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel
from askvit.threat_models.registry import make_threat_model


@torch.inference_mode(False)
def call_attack(attack: Attack, source: ModelSource, images: Tensor, labels: Any, options: CallOptions) -> Tensor:
    """Implement `Attack.__call__`."""
    _validate_images(images)
    labels = _read_classes("labels", labels, len(images))
    targets = None if options.targets is None else _read_classes("targets", options.targets, len(images))
    model = _load_model(source)
    shape = (images.shape[1], images.shape[2], images.shape[3])
    threat = make_threat_model(options.eps, options.norm, model.metadata.threat, threat=options.threat, shape=shape)
    if not len(images):
        return images.detach().clone()
    seed = int(torch.randint(2**62, ())) if options.seed is None else options.seed
    images = images.detach().clone(memory_format=torch.contiguous_format)  # autograd rejects an inference tensor
    class_count = int((labels if targets is None else labels.maximum(targets)).max()) + 1

    surrogate_context: AbstractContextManager[ModuleClassifier | None] = nullcontext()
    if options.prior is not None:
        surrogate_context = _open_classifier(_load_model(options.prior), images, class_count, options, seed)

    with (
        _open_classifier(model, images, class_count, options, seed) as classifier,
        surrogate_context as surrogate,
    ):
        runner = AttackRunner(
            classifier,
            threat,
            seed,
            should_use_bf16(options.precision, classifier.device),
            surrogate,
            keeps_earlier_successes=True,
        )
        runner.check_compatibility(attack, targeted=targets is not None, direct=True)
        if isinstance(attack, Verdict) and get_verdict_definition(threat).uses_gradients:
            inspection = inspect_model(classifier, classifier.to_device(images[:SAMPLE_SIZE]), is_attacked=True)
            runner = replace(runner, discrete_steps=inspection.discrete_steps)

        adversarial_images = torch.empty_like(images)
        shard_size = get_shard_size(shape, classifier.device)
        for shard_index, start in enumerate(range(0, len(images), shard_size)):
            rows = slice(start, start + shard_size)
            clean = classifier.to_device(images[rows])
            shard_labels = labels[rows].to(classifier.device)
            shard_targets = None if targets is None else targets[rows].to(classifier.device)
            with fork_seeded_rng(seed + shard_index, classifier.device):
                output = run_complete_attack(
                    runner, attack, clean, shard_labels, shard_index, shard_targets, options.stop_early
                )
            adversarial_images[rows] = convert_examples(output.adversarial_images, clean, threat, images.dtype)
    return adversarial_images


def convert_examples(examples: Tensor, clean: Tensor, threat: ThreatModel, dtype: torch.dtype) -> Tensor:
    """Return `examples` (N, C, H, W) in `dtype`, rounded so that they stay within the budget of `threat`."""
    if dtype == examples.dtype:
        return examples
    if dtype == torch.uint8:
        if not isinstance(threat, LpThreatModel):
            return to_uint8(examples)
        return (to_uint8(clean) + threat.quantize_perturbation((examples - clean) * 255)).clamp(0, 255).byte()
    rounded = examples.to(dtype)
    is_farther = (rounded - clean).abs() > (examples - clean).abs()
    return rounded.nextafter(clean.to(dtype)).where(is_farther, rounded)


def _load_model(source: ModelSource) -> Model:
    """Parallel wrappers are removed, since their hooks expect a backward pass to the weights in every process."""
    if isinstance(source, DistributedDataParallel | nn.DataParallel):
        source = source.module
    return load(source)


@contextmanager
def _open_classifier(
    model: Model, images: Tensor, class_count: int, options: CallOptions, seed: int
) -> Iterator[ModuleClassifier]:
    function = find_function(model)
    if function and not function.class_names:
        function.set_classes(max(class_count, 2))
    with wrap_classifier(model, images, options.batch_size, seed) as classifier:
        if class_count > classifier.num_classes:
            raise InputError(f"The model has {classifier.num_classes} classes, but got the index {class_count - 1}.")
        yield classifier.adapt_to_outputs(classifier.to_device(images[:SAMPLE_SIZE]), options.eot_samples)


def _validate_images(images: Any) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"images must be a tensor of shape (N, C, H, W), got {type(images).__name__}.")
    if images.ndim != 4:
        raise InputError(f"images must have the shape (N, C, H, W), got {tuple(images.shape)}.")
    if images.dtype == torch.uint8 or not images.numel():
        return
    if not images.is_floating_point():
        raise InputError(f"images must be floats in [0, 1] or uint8, got {images.dtype}.")
    min_value, max_value = images.detach().aminmax()
    if not (min_value >= 0 and max_value <= 1):
        raise InputError(
            f"images must be in [0, 1], got values from {min_value:.4g} to {max_value:.4g}. Pass them before "
            "normalization, with askvit.load(model, mean=..., std=...) as the model, and clamp them after resizing."
        )


def _read_classes(name: str, values: Any, image_count: int) -> Tensor:
    classes = torch.as_tensor(values)
    requirement = f"{name} must hold one class index for each of the {image_count} images"
    if classes.shape != (image_count,):
        raise InputError(f"{requirement}, got the shape {tuple(classes.shape)}.")
    if (classes < 0).any() or (classes.is_floating_point() and classes.frac().any()):
        raise InputError(f"{requirement}, got a negative or fractional value.")
    return classes.to("cpu", torch.long, copy=True)
