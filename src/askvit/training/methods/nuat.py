"""Nuclear-norm adversarial training (Sriramanan et al., 2021)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.classifiers.module import ModuleClassifier
from askvit.threat_models.lp import LpThreatModel
from askvit.training.methods.base import register_method
from askvit.training.methods.pgd import PGDMethod

START_RADIUS = 0.5  # in units of eps
PENALTY_WEIGHT = 4.0  # at REFERENCE_BATCH_SIZE
REFERENCE_BATCH_SIZE = 128


@register_method("nuat")
class NuclearNormMethod(PGDMethod):
    """Cross-entropy on the clean images, plus the nuclear norm of the change in the batch's logits under attack."""

    default_attack_steps = 1
    forward_passes_per_image = 2

    def initialize_ascent(self, threat: LpThreatModel, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return threat.step(images, noise, START_RADIUS * threat.eps, images), images

    def get_step_size(self, eps: float) -> float:
        return min(eps, super().get_step_size(eps))

    def make_gradient_function(
        self, classifier: ModuleClassifier, images: Tensor, labels: Tensor
    ) -> Callable[[Tensor], Tensor]:
        clean_logits = classifier.compute_logits(images)
        return lambda iterates: classifier.compute_gradient(iterates, _compute_attack_losses, labels, clean_logits)[1]

    def compute_loss(self, classifier: ModuleClassifier, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        clean_logits, adversarial_logits = classifier.forward(torch.cat([images, examples])).chunk(2)
        label_loss = self.compute_label_loss(clean_logits, labels, clean_logits)
        return label_loss + compute_nuclear_penalty(adversarial_logits - clean_logits)


def compute_nuclear_penalty(logit_changes: Tensor) -> Tensor:
    """Return the weighted nuclear norm of `logit_changes` (N, num_classes).

    The norm grows as the square root of N, so the weight does too, and the penalty is proportional to N like the summed
    cross-entropy. Non-finite values, on which an SVD raises an error, give NaN.
    """
    finite_changes = logit_changes.nan_to_num(0, 0, 0)
    norm = torch.linalg.matrix_norm(finite_changes, "nuc").where(logit_changes.isfinite().all(), torch.nan)
    return PENALTY_WEIGHT * math.sqrt(len(logit_changes) / REFERENCE_BATCH_SIZE) * norm


def _compute_attack_losses(logits: Tensor, labels: Tensor, clean_logits: Tensor) -> Tensor:
    """Return losses (N,) whose sum is the cross-entropy plus the penalty of every second image."""
    penalty = compute_nuclear_penalty((logits - clean_logits)[::2])
    return F.cross_entropy(logits, labels, reduction="none") + penalty / len(logits)
