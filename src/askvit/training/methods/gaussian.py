"""Training for randomized smoothing: under Gaussian noise (Cohen et al., 2019), and SmoothAdv (Salman et al., 2019)."""

from typing import ClassVar

import torch
from torch import Tensor

from askvit.attacks.gradient.smoothed import attack_under_noise
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.outputs import predict_labels
from askvit.errors import InputError, format_option
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import L2, LpThreatModel, broadcast_per_sample
from askvit.training.batches import TrainBatch
from askvit.training.methods.base import TrainingMethod, freeze_for_attack, register_method

VALIDATION_STEP_COUNTS = (1, 10)


@register_method("gaussian")
class GaussianMethod(TrainingMethod):
    """Cross-entropy on images with noise of standard deviation `sigma`. As in certification, it is not clipped."""

    option_names: ClassVar[tuple[str, ...]] = ("sigma",)
    is_adversarial: ClassVar[bool] = False
    default_norm = L2.norm

    def perturb_batch(self, classifier: ModuleClassifier, batch: TrainBatch, threat: ThreatModel) -> Tensor:
        noise = self.recipe.sigma * batch.sample_normal(*batch.images.shape[1:]).to(batch.images.dtype)
        if not self.is_adversarial or not threat.eps:
            return batch.images + noise
        assert isinstance(threat, L2)  # `check_compatibility` has rejected the others
        with freeze_for_attack(classifier.module):
            examples = attack_under_noise(
                classifier, threat, batch.images, batch.labels, noise, self.recipe.attack_steps
            )
        return examples.where(broadcast_per_sample(batch.is_original), batch.images) + noise

    def check_compatibility(self, classifier: ModuleClassifier, threat: ThreatModel) -> None:
        if not isinstance(threat, L2):
            raise InputError(
                f"{format_option('objective', self.recipe.objective)} trains for certificates in the L2 norm, got "
                f"{threat}. Use {format_option('norm', L2.norm)}."
            )


@register_method("smooth-adv")
class SmoothAdvMethod(GaussianMethod):
    """As `GaussianMethod`, after `attack_steps` steps of an L2 attack under the same noise."""

    option_names = ("sigma", "attack_steps")
    default_attack_steps = 2
    is_adversarial = True

    @property
    def detects_overfitting(self) -> bool:
        return False


def count_correct_under_noise(
    classifier: ModuleClassifier, threat: LpThreatModel, sigma: float, images: Tensor, labels: Tensor
) -> Tensor:
    """Return (3,): the images that are correct under one draw of noise, also after one attack step, and after ten.

    The noise comes from the global generator.
    """
    noise = sigma * torch.randn_like(images)
    is_correct = predict_labels(classifier.compute_logits(images + noise)) == labels
    counts = [int(is_correct.sum())]
    for step_count in VALIDATION_STEP_COUNTS:
        if threat.eps and is_correct.any():
            images, labels, noise = (tensor[is_correct] for tensor in (images, labels, noise))
            examples = attack_under_noise(classifier, threat, images, labels, noise, step_count)
            is_correct = predict_labels(classifier.compute_logits(examples + noise)) == labels
        counts.append(int(is_correct.sum()))
    return torch.tensor(counts)
