"""The base class of the training methods, and their registry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from askvit.attacks import losses
from askvit.attacks.state import mask_to_indices
from askvit.classifiers.module import ModuleClassifier
from askvit.errors import require_choice
from askvit.options import Recipe
from askvit.runtime.eval_mode import set_eval_mode
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel, broadcast_per_sample
from askvit.training.batches import TrainBatch
from askvit.training.user_functions import UserLoss

METHODS: dict[str, type[TrainingMethod]] = {}
SAMPLES_PER_ATTACK_STEP = 3  # under a threat model without gradients


@dataclass(frozen=True)
class TrainingMethod:
    """The options, the attack and the loss of one `objective`, and its response to catastrophic overfitting.

    A subclass overrides `generate_examples`, and whatever else differs from cross-entropy on an attacked batch.
    """

    recipe: Recipe
    user_loss: UserLoss | None = None  # replaces cross-entropy

    option_names: ClassVar[tuple[str, ...]] = ()
    """The fields of `Recipe` that this method reads and some others do not. The others reject them."""
    default_attack_steps: ClassVar[int] = 0
    default_norm: ClassVar[str | None] = None
    is_adversarial: ClassVar[bool] = True
    """If False, eps defaults to 0, batches are not attacked, and clean accuracy selects the best weights."""

    @property
    def forward_passes_per_image(self) -> int:
        """The forward passes in `compute_loss`, which keeps the activations of all of them."""
        return 2 if self.user_loss and self.user_loss.takes_clean_logits else 1

    @property
    def detects_overfitting(self) -> bool:
        """Whether a large gap between one-step and robust accuracy means catastrophic overfitting.

        It does not if the model is trained without an attack, or with one on only a part of each batch.
        """
        return self.recipe.attack_steps > 0

    def validate_recipe(self) -> Recipe:
        """Return the recipe to train with. Raise InputError if this method cannot use its values."""
        return self.recipe

    def check_compatibility(self, classifier: ModuleClassifier, threat: ThreatModel) -> None:
        """Raise InputError if this method's attack cannot run on `classifier` under `threat`."""

    def count_attacked_images(self, batch_size: int) -> int:
        """Return how many leading images of a global batch are attacked."""
        return batch_size

    def perturb_batch(self, classifier: ModuleClassifier, batch: TrainBatch, threat: ThreatModel) -> Tensor:
        """Return `batch.images` (N, C, H, W), with the attacked ones replaced by their adversarial examples."""
        if not self.is_adversarial or not threat.eps:
            return batch.images
        is_attacked = batch.is_original & (batch.get_global_indices() < self.count_attacked_images(batch.global_size))
        indices = mask_to_indices(is_attacked)
        if not len(indices):
            return batch.images
        if isinstance(threat, LpThreatModel):
            examples = self.generate_examples(
                classifier, threat, batch, indices, batch.sample_perturbation(threat)[indices]
            )
        else:
            examples = self._select_worst_samples(classifier, threat, batch, indices)
        return batch.images.index_copy(0, indices, examples)

    def generate_examples(
        self, classifier: ModuleClassifier, threat: LpThreatModel, batch: TrainBatch, indices: Tensor, noise: Tensor
    ) -> Tensor:
        """Return the adversarial examples (K, C, H, W) of `batch.images[indices]`.

        `noise` (K, C, H, W) is a random perturbation within `threat`, independent of the number of processes.
        """
        raise NotImplementedError

    def make_attack_loss(
        self, classifier: ModuleClassifier, images: Tensor, labels: Tensor
    ) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
        """Return the per-image loss that the attack maximizes, and the argument that follows its logits."""
        return losses.log_odds_loss, labels

    def compute_loss(self, classifier: ModuleClassifier, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        """Return the loss summed over the batch, from one forward pass, since DDP allows no more.

        `images` and `examples` (N, C, H, W) are the batch before and after `perturb_batch`. `labels` are class indices
        (N,), or class probabilities (N, num_classes) under CutMix or label smoothing.
        """
        if self.user_loss and self.user_loss.takes_clean_logits:
            clean_logits, logits = classifier.forward(torch.cat([images, examples])).chunk(2)
            return self.compute_label_loss(logits, labels, clean_logits)
        return self.compute_label_loss(classifier.forward(examples), labels)

    def compute_label_loss(self, logits: Tensor, labels: Tensor, clean_logits: Tensor | None = None) -> Tensor:
        """Return the user's loss, or else cross-entropy, summed over the batch."""
        if self.user_loss:
            return self.user_loss.compute_sum(logits, labels, clean_logits)
        return F.cross_entropy(logits, labels, reduction="sum")

    def strengthen_attack(self) -> Recipe | None:
        """Return the recipe to continue with after catastrophic overfitting, or None to continue unchanged."""
        return None

    def _select_worst_samples(
        self, classifier: ModuleClassifier, threat: ThreatModel, batch: TrainBatch, indices: Tensor
    ) -> Tensor:
        """Return the random perturbation (K, C, H, W) of each of `batch.images[indices]` that has the highest loss."""
        images = batch.images[indices]
        worst_images = images
        worst_losses = images.new_full((len(images),), -torch.inf)
        with freeze_for_attack(classifier.module):
            loss, loss_target = self.make_attack_loss(classifier, images, batch.labels[indices])
            for _ in range(SAMPLES_PER_ATTACK_STEP * max(self.recipe.attack_steps, 1)):
                candidates = threat.render_images(threat.sample_parameters(images, batch.generator), images)
                candidate_losses = loss(classifier.compute_logits(candidates), loss_target)
                worst_images = candidates.where(broadcast_per_sample(candidate_losses > worst_losses), worst_images)
                worst_losses = worst_losses.fmax(candidate_losses)
        return worst_images


def register_method[T: type[TrainingMethod]](objective: str) -> Callable[[T], T]:
    """Return a class decorator that makes a method available as `objective`."""

    def add_method(method_class: T) -> T:
        METHODS[objective] = method_class
        return method_class

    return add_method


def make_method(recipe: Recipe, user_loss: UserLoss | None = None) -> TrainingMethod:
    """Return the method of `recipe.objective`. Raise InputError if none is registered."""
    require_choice("objective", recipe.objective, METHODS)
    return METHODS[recipe.objective](recipe, user_loss)


@contextmanager
def freeze_for_attack(module: nn.Module) -> Iterator[None]:
    """Use eval mode and frozen parameters within the block.

    In eval mode an attack neither samples dropout nor updates BatchNorm. The parameters are frozen because a compiled
    backward pass would otherwise compute their gradients too.
    """
    trainable_parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trainable_parameters:
        parameter.requires_grad_(False)
    try:
        with set_eval_mode(module), torch.no_grad():
            yield
    finally:
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)
