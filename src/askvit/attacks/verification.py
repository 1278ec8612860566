"""The verifier, which alone decides whether an attack's candidate is an adversarial example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks.predictions import Predictions
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.outputs import predict_labels
from askvit.threat_models.base import ThreatModel

NEAR_TIE_MARGIN = 1e-4  # relative to the largest absolute logit, or to 1 if that is larger
ROUNDING_UNITS = 16  # machine epsilons by which a near tie is moved toward the clean image


@dataclass(frozen=True)
class VerificationResult:
    images: Tensor  # (N, C, H, W), rendered from the candidates' parameters
    predictions: Predictions
    distance: Tensor
    is_misclassified: Tensor  # in [0, 1] and misclassified, at any distance
    is_feasible: Tensor  # in [0, 1] and within eps

    @property
    def is_adversarial(self) -> Tensor:
        return self.is_misclassified & self.is_feasible


def verify_candidates(
    classifier: ModuleClassifier, threat: ThreatModel, parameters: Tensor, clean: Tensor, labels: Tensor
) -> VerificationResult:
    """Check the pixel range, the feasibility and the misclassification of the images that `parameters` render.

    `classifier` must be the model as given, in full precision.
    """
    images = threat.render_images(parameters, clean)
    distance = threat.compute_distance(parameters, clean)
    is_in_range = (images.amin((1, 2, 3)) >= 0) & (images.amax((1, 2, 3)) <= 1)  # False for NaN
    logits = classifier.compute_logits(images.where(is_in_range.view(-1, 1, 1, 1), clean))
    predictions = Predictions.from_logits(logits, labels)
    is_misclassified = is_in_range & (predictions.predicted != labels)

    # A misclassification that depends on the order of a summation disappears when the last few bits change.
    logit_scale = logits.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(1)
    is_near_tie = is_misclassified & (-predictions.margin < NEAR_TIE_MARGIN * logit_scale)
    tie_indices = is_near_tie.nonzero()[:, 0]
    if len(tie_indices):
        max_shift = ROUNDING_UNITS * torch.finfo(images.dtype).eps
        shifted_images = (images - (images - clean).clamp(-max_shift, max_shift))[tie_indices]
        is_misclassified[tie_indices] = predict_labels(classifier.compute_logits(shifted_images)) != labels[tie_indices]
    is_feasible = is_in_range & threat.is_feasible(distance)
    return VerificationResult(images, predictions, distance, is_misclassified, is_feasible)
