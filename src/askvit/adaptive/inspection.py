"""What a few forward passes show about a model, before it is attacked."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.adaptive.steps import DiscreteStep
from askvit.adaptive.tracing import TRACE_IMAGE_COUNT, find_discrete_steps
from askvit.classifiers.function import is_black_box
from askvit.classifiers.module import ModuleClassifier
from askvit.errors import get_first_line
from askvit.runtime.device import is_out_of_memory
from askvit.runtime.rng import fork_seeded_rng, make_generator

logger = logging.getLogger(__name__)

BATCH_TOLERANCE = 1e-3  # relative to the spread of the logits


@dataclass(frozen=True)
class Inspection:
    is_batch_dependent: bool = False
    discrete_steps: tuple[DiscreteStep, ...] = ()
    trace_error: str | None = None  # why the discrete steps are unknown


def inspect_model(classifier: ModuleClassifier, sample: Tensor, is_attacked: bool) -> Inspection:
    """Test for batch dependence and, if the model `is_attacked` directly, trace it for discrete steps."""
    is_batch_dependent = depends_on_batch(classifier, sample)
    if not is_attacked or is_black_box(classifier.module):
        return Inspection(is_batch_dependent)
    image_count = min(
        TRACE_IMAGE_COUNT, classifier.batch_size * classifier.eot_samples, classifier.batch_size_limit.max_batch_size
    )
    while True:
        try:
            return Inspection(is_batch_dependent, tuple(find_discrete_steps(classifier.module, sample, image_count)))
        except Exception as error:  # the model is the user's code, and may raise anything under interception
            if image_count == 1 or not is_out_of_memory(error):
                logger.debug("Tracing failed.", exc_info=True)
                return Inspection(is_batch_dependent, trace_error=f"{type(error).__name__}: {get_first_line(error)}")
            image_count //= 2
            logger.debug("Tracing ran out of memory, and is repeated with image_count=%d.", image_count)


@torch.no_grad()
def depends_on_batch(classifier: ModuleClassifier, sample: Tensor) -> bool:
    """Return whether the logits of an image change with the other images of its batch."""
    if classifier.batch_size == 1 and is_black_box(classifier.module):  # a service may reject a second image
        return False
    image = sample[:1]
    noise = torch.rand(image.shape, generator=make_generator(0)).to(image)

    def compute_logits(*other_images: Tensor) -> Tensor:
        with fork_seeded_rng(0, classifier.device):
            return classifier.forward(torch.cat([image, *other_images]))[0].nan_to_num(0, 0, 0)

    try:
        expected_logits = compute_logits(sample[-1:])
    except (RuntimeError, MemoryError, AssertionError, ValueError) as error:
        logger.debug("The model takes one image at a time: %s", get_first_line(error))
        return False
    variants = [compute_logits(noise), compute_logits(1 - image)]
    if not classifier.is_stochastic:  # a stochastic model draws differently at another batch size
        variants.append(compute_logits())
    logit_range = expected_logits.max() - expected_logits.min()
    rounding_error = 1e-5 * expected_logits.abs().max().clamp_min(1)
    tolerance = BATCH_TOLERANCE * logit_range + rounding_error
    return any(bool((logits - expected_logits).abs().max() > tolerance) for logits in variants)
