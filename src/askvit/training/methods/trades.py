"""TRADES (Zhang et al., 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.classifiers.module import ModuleClassifier
from askvit.errors import InputError, format_option
from askvit.options import Recipe
from askvit.training.methods.base import register_method
from askvit.training.methods.pgd import PGDMethod


@register_method("trades")
class TRADESMethod(PGDMethod):
    """Cross-entropy on the clean image, plus `trades_beta` times the KL divergence to an example that maximizes it."""

    option_names = ("attack_steps", "trades_beta")
    forward_passes_per_image = 2

    def validate_recipe(self) -> Recipe:
        if self.recipe.attack_steps == 1:
            raise InputError(
                f"TRADES needs 2 or more steps, got {format_option('attack_steps', 1)}. The gradient of its divergence "
                "is zero at the clean image."
            )
        return self.recipe

    def make_attack_loss(
        self, classifier: ModuleClassifier, images: Tensor, labels: Tensor
    ) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
        return compute_kl_divergence, classifier.compute_logits(images)

    def compute_loss(self, classifier: ModuleClassifier, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        clean_logits, adversarial_logits = classifier.forward(torch.cat([images, examples])).chunk(2)
        label_loss = self.compute_label_loss(clean_logits, labels, clean_logits)
        divergence = compute_kl_divergence(adversarial_logits, clean_logits).sum()
        return label_loss + self.recipe.trades_beta * divergence


def compute_kl_divergence(logits: Tensor, clean_logits: Tensor) -> Tensor:
    """Return KL(clean || adversarial), shape (N,), from logits (N, num_classes)."""
    return F.kl_div(logits.log_softmax(1), clean_logits.log_softmax(1), reduction="none", log_target=True).sum(1)
