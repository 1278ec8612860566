"""Post-hoc logit adjustment (Menon et al., 2021), with its strength fitted on the validation images.

Balanced sampling repeats the images of a rare class. A model memorizes them, and still favors the frequent classes.
"""

import logging

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.models.heads import find_head_layers
from askvit.pipeline.setup import load_sample, open_classifier
from askvit.runtime.distributed import DistributedContext
from askvit.training.balancing import compute_image_weights
from askvit.training.preparation import TrainingData

logger = logging.getLogger(__name__)

STRENGTHS = torch.linspace(0, 4, 81).tolist()  # multiples of the log of a class's size


def adjust_head_bias(data: TrainingData, distributed: DistributedContext) -> float:
    """Raise the head's bias for rare classes. Return the strength, which is 0 if the model is unchanged."""
    images = data.validation
    with open_classifier(data.model, images, data.preprocessing) as classifier:
        chunks = (chunk.read(data.preprocessing) for chunk in images.iterate_chunks(classifier.batch_size))
        logits = torch.cat([classifier.compute_logits(classifier.to_device(chunk)) for chunk in chunks]).cpu()
        class_sizes = data.training.labels.bincount(minlength=classifier.num_classes)
        unit_offsets = (class_sizes.max() / class_sizes).log().where(class_sizes > 0, 0)
        strength = distributed.broadcast_object(fit_strength(logits, images.labels, unit_offsets))
        offsets = strength * unit_offsets

        biases = [layer.bias for layer in find_head_layers(data.model.network).values() if layer.bias is not None]
        backups = [(bias, bias.detach().clone()) for bias in biases if bias.shape == offsets.shape]
        for bias, _ in backups:
            bias.detach().add_(offsets.to(bias))
        new_logits = classifier.compute_logits(load_sample(classifier, images, data.preprocessing)).cpu()
    expected_logits = logits[: len(new_logits)] + offsets
    if distributed.broadcast_object(torch.allclose(new_logits.softmax(1), expected_logits.softmax(1), atol=1e-3)):
        return strength
    logger.debug("The logits are not the output of a Linear layer with a bias, so they are not adjusted.")
    for bias, backup in backups:
        bias.detach().copy_(backup)
    return 0.0


def fit_strength(logits: Tensor, labels: Tensor, unit_offsets: Tensor) -> float:
    """Return the multiple of `unit_offsets` (K,) that gives `logits` (N, K) the lowest class-balanced cross-entropy."""
    weights = compute_image_weights(labels, balance=True)

    def compute_loss(strength: float) -> float:
        return float(F.cross_entropy(logits + strength * unit_offsets, labels, reduction="none").double() @ weights)

    return min(STRENGTHS, key=compute_loss)
