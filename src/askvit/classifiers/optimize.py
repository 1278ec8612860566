"""Selects a faster variant of a classifier for attacks to search on. Verification never uses it."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from askvit.classifiers.counting import PassCounter
from askvit.classifiers.external import find_external_modules
from askvit.classifiers.fusion import fuse_and_freeze
from askvit.errors import get_first_line

if TYPE_CHECKING:
    from askvit.classifiers.module import ModuleClassifier

logger = logging.getLogger(__name__)

MIN_ACTIVATIONS_TO_OPTIMIZE = 2**12  # for one image; a smaller model gains nothing
# The maximum mean error of the logits, relative to their standard deviation, since softmax ignores a common offset.
FUSION_TOLERANCE = 1e-3
BF16_TOLERANCE = 0.05


def optimize_classifier(classifier: ModuleClassifier, sample_images: Tensor, allow_bf16: bool) -> ModuleClassifier:
    """Return `classifier` with fusion and bf16 if each keeps its logits on `sample_images`."""
    if classifier.activation_count < MIN_ACTIVATIONS_TO_OPTIMIZE or classifier.is_stochastic:
        return classifier
    if not all(module.is_exact for module in find_external_modules(classifier.module)):
        return classifier  # the search needs the runtime's outputs, which would hide an error in a changed copy
    reference = replace(classifier, pass_counter=PassCounter())
    expected_logits = reference.compute_logits(sample_images)

    def run_forward(module: nn.Module) -> Tensor:
        return replace(reference, module=module).compute_logits(sample_images[:1])

    def matches_reference(candidate: ModuleClassifier, name: str, tolerance: float) -> bool:
        if candidate.is_differentiable:  # the backward pass must run too
            logits, _ = candidate.compute_gradient(sample_images, get_first_logit)
        else:
            logits = candidate.compute_logits(sample_images)
        mean_error = (logits - expected_logits).abs().mean()
        if mean_error <= tolerance * expected_logits.std(1).mean():
            return True
        logger.debug("The attacks do not use %s, which changes the logits by %.3g on average.", name, mean_error)
        return False

    fastest = reference
    try:
        fused_module = fuse_and_freeze(classifier.module, run_forward)
        candidate = replace(reference, module=fused_module, memory_format=torch.channels_last)
        if matches_reference(candidate, "layer fusion", FUSION_TOLERANCE):
            fastest = candidate
        if allow_bf16 and classifier.dtype == torch.float32:
            candidate = replace(fastest, bf16=True)
            if matches_reference(candidate, "bf16", BF16_TOLERANCE):
                fastest = candidate
    except Exception as error:  # a module may not support deepcopy, channels-last inputs or bf16
        logger.info("The attacks search on a slower form of the model: %s", get_first_line(error))
    return replace(fastest, pass_counter=classifier.pass_counter)


def get_first_logit(logits: Tensor) -> Tensor:
    """A loss for testing that the backward pass runs."""
    return logits[:, 0]
