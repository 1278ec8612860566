"""The result of one attack on one shard."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from askvit.attacks.predictions import Predictions
from askvit.threat_models.base import ThreatModel


@dataclass(frozen=True, kw_only=True)
class AttackOutput:
    """Every tensor has one row for each input image, on the images' device.

    Attributes:
        threat: The threat model.
        images: The clean images (N, C, H, W).
        adversarial_images: The best feasible candidates (N, C, H, W); the clean image where there was none.
        broken: Whether the verifier confirmed a feasible, misclassified candidate.
        is_successful: Whether it also has the target class. Equal to `broken` for an untargeted attack.
        distance: A minimum-norm attack's distance to the nearest example, even beyond eps; otherwise infinity.
        min_distance: The size of the smallest verified perturbation, or infinity if there is none.
        predictions: On the last candidates that the verifier kept. For a broken image that is its example.
        details: Further tensors of the attack's own, by name.
        queries: The number of queries that a score-based attack made.
        has_zero_gradient: Whether a gradient was zero or not finite.
        is_rejected: Whether the attack submitted an infeasible candidate.
        broken_by: The number of images that each stage of a suite broke.
        diagnostics: The counts of the verdict's checks, by their keys in result.json.
    """

    threat: ThreatModel
    images: Tensor
    adversarial_images: Tensor
    broken: Tensor
    is_successful: Tensor
    distance: Tensor
    min_distance: Tensor
    predictions: Predictions
    details: dict[str, Tensor]
    queries: Tensor
    has_zero_gradient: Tensor
    is_rejected: Tensor
    broken_by: Counter[str]
    diagnostics: Counter[str]
