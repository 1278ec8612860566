"""Single draws of a stochastic model, which is how it answers in use."""

from dataclasses import replace

import torch
from torch import Tensor

from askvit.attacks.predictions import Predictions
from askvit.classifiers.module import ModuleClassifier

SCORING_DRAW_COUNT = 64
VERIFYING_DRAW_COUNT = 16
DECISIVE_DEVIATIONS = 3  # standard deviations by which the mean margin must be negative to end an image's search


def sample_predictions(classifier: ModuleClassifier, images: Tensor, labels: Tensor, ranks: Tensor) -> Predictions:
    """Return, of `SCORING_DRAW_COUNT` fresh draws for each image, the one whose margin has the rank in `ranks` (N,).

    With a uniformly random rank that is distributed as a single draw. An image and its perturbation share one rank, so
    an image that is correct under attack is also correct when clean, as for a deterministic model.
    """
    draws = _draw_predictions(classifier, images, labels, SCORING_DRAW_COUNT)
    rows = torch.arange(len(images), device=images.device)
    draw_indices = draws.margin.argsort(0)[ranks, rows]
    return draws[draw_indices, rows]


def is_decisively_misclassified(classifier: ModuleClassifier, images: Tensor, labels: Tensor) -> Tensor:
    """Return whether practically every draw misclassifies each of `images` (N, C, H, W)."""
    margins = _draw_predictions(classifier, images, labels, VERIFYING_DRAW_COUNT).margin
    return margins.mean(0) + DECISIVE_DEVIATIONS * margins.std(0) < 0


def _draw_predictions(classifier: ModuleClassifier, images: Tensor, labels: Tensor, draw_count: int) -> Predictions:
    """Return tensors of shape (draw_count, N)."""
    single_draw = replace(classifier, eot_samples=1, batch_size=classifier.batch_size * classifier.eot_samples)
    logits = torch.cat([single_draw.compute_logits(images) for _ in range(draw_count)])
    predictions = Predictions.from_logits(logits, labels.repeat(draw_count))
    return Predictions(**{name: values.view(draw_count, -1) for name, values in vars(predictions).items()})
