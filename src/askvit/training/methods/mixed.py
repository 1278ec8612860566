"""Training on clean images with a fraction of adversarial examples, as in the ASK-ViT paper."""

from torch import Tensor

from askvit.attacks import AttackState
from askvit.attacks.registry import resolve_attacks
from askvit.attacks.runner import AttackRunner
from askvit.classifiers.module import ModuleClassifier
from askvit.errors import InputError, format_option
from askvit.options import Recipe
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel
from askvit.training.batches import TrainBatch
from askvit.training.methods.base import TrainingMethod, freeze_for_attack, register_method


@register_method("mixed")
class MixedMethod(TrainingMethod):
    """Cross-entropy on a batch in which the fraction `adversarial_share` is replaced by examples of `attack`."""

    option_names = ("attack", "adversarial_share")

    def validate_recipe(self) -> Recipe:
        if len(resolve_attacks(self.recipe.attack)) != 1:
            raise InputError(f"{format_option('attack', self.recipe.attack)} must name exactly one attack.")
        return self.recipe

    def check_compatibility(self, classifier: ModuleClassifier, threat: ThreatModel) -> None:
        (attack,) = resolve_attacks(self.recipe.attack)
        AttackRunner(classifier, threat).check_compatibility(attack, targeted=False, direct=False)

    def count_attacked_images(self, batch_size: int) -> int:
        return max(round(self.recipe.adversarial_share * batch_size), 1)

    def generate_examples(
        self, classifier: ModuleClassifier, threat: LpThreatModel, batch: TrainBatch, indices: Tensor, noise: Tensor
    ) -> Tensor:
        (attack,) = resolve_attacks(self.recipe.attack)
        state = AttackState(
            batch.images[indices],
            batch.labels[indices],
            threat,
            reference_model=classifier,
            search_model=classifier,
            generator=batch.generator,
            stop_early=False,
        )
        with freeze_for_attack(classifier.module):
            attack.run(state)
        return state.adversarial_images
