"""PGD adversarial training (Madry et al., 2018)."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from askvit.attacks import PGD
from askvit.attacks.gradient.ascent import AscentStep, run_projected_ascent
from askvit.attacks.state import ActiveSet
from askvit.classifiers.module import ModuleClassifier
from askvit.options import Recipe
from askvit.threat_models.lp import LpThreatModel
from askvit.training.batches import TrainBatch
from askvit.training.methods.base import TrainingMethod, freeze_for_attack, register_method

ATTACK_STEP_FACTOR = 3
MAX_INCREASED_ATTACK_STEPS = 9


@register_method("pgd")
class PGDMethod(TrainingMethod):
    """Cross-entropy on the result of `attack_steps` steps of projected ascent from a random start."""

    option_names: ClassVar[tuple[str, ...]] = ("attack_steps",)
    default_attack_steps = 10

    def generate_examples(
        self, classifier: ModuleClassifier, threat: LpThreatModel, batch: TrainBatch, indices: Tensor, noise: Tensor
    ) -> Tensor:
        images = batch.images[indices]
        start, center = self.initialize_ascent(threat, images, noise)
        active = ActiveSet(x=start, clean=center)
        schedule = [AscentStep(threat, self.get_step_size(threat.eps))] * self.recipe.attack_steps
        with freeze_for_attack(classifier.module):
            compute_gradient = self.make_gradient_function(classifier, images, batch.labels[indices])
            run_projected_ascent(active, schedule, lambda step_index: compute_gradient(active.x))
        return active.x

    def make_gradient_function(
        self, classifier: ModuleClassifier, images: Tensor, labels: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from the iterates (K, C, H, W) of the attack on `images` to its loss's gradient."""
        loss, loss_target = self.make_attack_loss(classifier, images, labels)
        return lambda iterates: classifier.compute_gradient(iterates, loss, loss_target)[1]

    def strengthen_attack(self) -> Recipe | None:
        if self.recipe.attack_steps >= MAX_INCREASED_ATTACK_STEPS:
            return None
        attack_steps = min(ATTACK_STEP_FACTOR * self.recipe.attack_steps, MAX_INCREASED_ATTACK_STEPS)
        return replace(self, recipe=replace(self.recipe, attack_steps=attack_steps)).validate_recipe()

    def initialize_ascent(self, threat: LpThreatModel, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the starting point and the center of the projection, both (K, C, H, W)."""
        return (images + noise).clamp_(0, 1), images

    def get_step_size(self, eps: float) -> float:
        return PGD(steps=self.recipe.attack_steps).get_default_step_size(eps)
