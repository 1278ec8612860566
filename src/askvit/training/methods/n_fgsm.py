"""Noise-FGSM (de Jorge et al., 2022)."""

from dataclasses import replace

from torch import Tensor

from askvit.options import Recipe
from askvit.threat_models.lp import LpThreatModel
from askvit.training.methods.base import register_method
from askvit.training.methods.pgd import PGDMethod

NOISE_SCALE = 2  # in units of eps


@register_method("n-fgsm")
class NoiseFGSMMethod(PGDMethod):
    """Noise of twice eps, then one step of eps that is not projected back toward the clean image."""

    default_attack_steps = 1

    def validate_recipe(self) -> Recipe:
        if self.recipe.attack_steps > 1:
            return replace(self.recipe, objective="pgd")
        return self.recipe

    def initialize_ascent(self, threat: LpThreatModel, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        noisy_images = (images + NOISE_SCALE * noise).clamp_(0, 1)
        return noisy_images, noisy_images

    def get_step_size(self, eps: float) -> float:
        return eps
