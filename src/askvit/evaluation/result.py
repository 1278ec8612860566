"""What an evaluation found. `result_serialization` maps it to result.json."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from askvit.adaptive.steps import DiscreteStep
from askvit.attacks.predictions import Predictions
from askvit.classifiers.counting import PassCounter
from askvit.errors import require_fraction
from askvit.evaluation import metrics
from askvit.evaluation.corruptions_result import CorruptionResult
from askvit.evaluation.result_serialization import serialize_result
from askvit.evaluation.shard_result import AttackOutcome
from askvit.threat_models.base import ThreatModel


@dataclass
class AttackResult:
    """What one attack found, at the largest eps. Every tensor has one entry for each image that was scored."""

    attack: str
    """The attack's name, with the settings that differ from its defaults."""
    settings: dict[str, Any]
    """All of the attack's settings."""
    broken: Tensor
    """Whether a verified adversarial example was found. Images that are misclassified when clean are not attacked."""
    is_successful: Tensor
    """Whether the target class was reached. For an untargeted attack it equals `broken`."""
    has_zero_gradient: Tensor
    """Whether the attack met a zero or non-finite gradient."""
    is_rejected: Tensor
    """Whether the attack proposed an example outside the threat model or the pixel range."""
    min_distance: Tensor
    """The norm of the smallest verified perturbation, or inf if there is none."""
    distance: Tensor | None
    """For a minimum-norm attack, the norm of its smallest perturbation, which may exceed eps, or inf if it found
    none. None for other attacks."""
    queries: Tensor
    """The number of queries that a black-box attack made."""
    details: dict[str, Tensor] = field(default_factory=dict)
    """Further tensors of the attack's own, by name. They are zero for an image that was not attacked."""
    broken_by: Counter[str] = field(default_factory=Counter)
    """For a suite, the number of images that each stage broke."""
    diagnostics: Counter[str] = field(default_factory=Counter)
    """The counts from the checks for gradient masking."""
    pass_counter: PassCounter = field(default_factory=PassCounter)
    """The number of `forward` and `backward` passes of single images through the scored model."""
    seconds: float = 0.0
    """The time in the attack, summed over the processes."""

    @classmethod
    def create_empty(cls, attack: str, settings: dict[str, Any], image_count: int, has_distances: bool) -> AttackResult:
        return cls(
            attack=attack,
            settings=settings,
            broken=torch.zeros(image_count, dtype=torch.bool),
            is_successful=torch.zeros(image_count, dtype=torch.bool),
            has_zero_gradient=torch.zeros(image_count, dtype=torch.bool),
            is_rejected=torch.zeros(image_count, dtype=torch.bool),
            min_distance=torch.full((image_count,), torch.inf),
            distance=torch.full((image_count,), torch.inf) if has_distances else None,
            queries=torch.zeros(image_count, dtype=torch.long),
        )

    def add_outcome(self, outcome: AttackOutcome) -> None:
        indices = outcome.image_indices
        self.broken[indices] |= outcome.broken
        self.is_successful[indices] |= outcome.is_successful
        self.has_zero_gradient[indices] |= outcome.has_zero_gradient
        self.is_rejected[indices] |= outcome.is_rejected
        self.min_distance[indices] = self.min_distance[indices].minimum(outcome.min_distance.float())
        if self.distance is not None:
            self.distance[indices] = self.distance[indices].minimum(outcome.distance.float())
        self.queries[indices] += outcome.queries
        for name, values in outcome.details.items():
            if name not in self.details:
                self.details[name] = values.new_zeros(len(self.broken), *values.shape[1:])
            self.details[name][indices] = values
        self.broken_by.update(outcome.broken_by)
        self.diagnostics.update(outcome.diagnostics)
        self.pass_counter.forward += outcome.forward_count
        self.pass_counter.backward += outcome.backward_count
        self.seconds += outcome.seconds

    def is_broken_at(self, threat: ThreatModel) -> Tensor:
        return self.broken & threat.is_feasible(self.min_distance)


@dataclass(repr=False)
class Result:
    """What `evaluate` returns. Every tensor has one entry for each image that was scored, in input order."""

    model: str
    """The name of the scored model."""
    data: str
    """The title of the data."""
    threat_models: list[ThreatModel]
    """One threat model for each eps, in ascending order."""
    transfer_from: str | None
    """The name of the model that the examples were made on, or None for a direct attack."""
    target: str | None
    """The target class or "random", or None for an untargeted attack."""
    class_names: list[str]
    """The name of each class, by class index."""
    rows: Tensor
    """Each image's index in the data."""
    names: list[str]
    """Each image's name, such as the path of its file."""
    digests: list[str]
    """Each image's hash, at the model's input size."""
    copy_groups: Tensor
    """Equal for the copies of one image, which count once in a confidence interval."""
    labels: Tensor
    """Each image's class index."""
    clean_predictions: Predictions
    """The `predicted` class, its `confidence` and the label's logit `margin` on each clean image."""
    attacked_predictions: Predictions
    """The same on each image's strongest perturbation, or on the clean image if it was not attacked."""
    attacks: list[AttackResult]
    """One `AttackResult` for each attack, in the order requested."""
    notes: list[str]
    """How the model and the data were read, and which checks passed."""
    model_hash: str
    """The hash of the model's weights."""
    date: str
    """When the evaluation started, in ISO 8601 format."""
    adversarial_images: Tensor | None = None
    """With `keep_examples`, the verified examples (N, C, H, W) on the CPU; the clean image where none was found."""
    corruptions: CorruptionResult | None = None
    """Under the threat model "corruptions": `mean_accuracy`, `accuracies` by corruption and severity, and `mce`."""
    discrete_steps: list[DiscreteStep] = field(default_factory=list)
    """The non-differentiable operations that tracing found in the forward pass."""
    warnings: list[str] = field(default_factory=list)
    """The reasons to doubt the measurement. Each rules out `reliable`."""
    query_count: int | None = None
    """For a function, the number of images that it was called on, including probes and interrupted runs."""
    max_queries: int | None = None
    """The limit on `query_count`, if there was one."""
    reliable: bool = False
    """Whether a full suite ran directly on the model, and no warning was raised."""

    @property
    def threat(self) -> ThreatModel:
        """The threat model with the largest eps, to which every metric except `curve` refers."""
        return self.threat_models[-1]

    @property
    def image_count(self) -> int:
        """The number of images that were scored."""
        return len(self.labels)

    @property
    def predicted(self) -> Tensor:
        """The predicted class of each clean image, or -1 if its logits hold NaN."""
        return self.clean_predictions.predicted

    @property
    def clean(self) -> Tensor:
        """Whether each clean image is classified correctly."""
        return self.predicted == self.labels

    @property
    def is_robust(self) -> Tensor:
        """Whether each image is correct when clean and broken by no attack, direct or transferred."""
        return torch.stack([self.clean, *(~attack.broken for attack in self.attacks)]).all(0)

    @property
    def robust(self) -> Tensor | None:
        """`is_robust`, or None after a transfer attack, which says nothing about a direct attack."""
        if self.transfer_from:
            return None
        return self.is_robust

    @property
    def clean_accuracy(self) -> float:
        """The fraction of the images that are `clean`, or NaN for a published corruption set, which has none."""
        if self.corruptions and not self.corruptions.has_clean_images:
            return math.nan
        return metrics.compute_accuracy(self.clean)

    @property
    def robust_accuracy(self) -> float | None:
        """The fraction of the images that are `robust`, or None after a transfer attack."""
        if self.transfer_from:
            return None
        return metrics.compute_accuracy(self.is_robust)

    @property
    def transfer_accuracy(self) -> float | None:
        """The accuracy on the transferred examples, or None after a direct attack."""
        if not self.transfer_from:
            return None
        return metrics.compute_accuracy(self.is_robust)

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean clean accuracy of the classes that have images, or NaN if `clean_accuracy` is."""
        if math.isnan(self.clean_accuracy):
            return math.nan
        return float(metrics.compute_class_accuracies(self.clean, self.labels).mean())

    @property
    def balanced_robust_accuracy(self) -> float | None:
        """The mean robust accuracy of the classes that have images, or None after a transfer attack."""
        if self.transfer_from:
            return None
        return float(metrics.compute_class_accuracies(self.is_robust, self.labels).mean())

    @property
    def worst_class_robust_accuracy(self) -> float | None:
        """The lowest robust accuracy of a class that has images, or None after a transfer attack."""
        if self.transfer_from:
            return None
        return float(metrics.compute_class_accuracies(self.is_robust, self.labels).min())

    @property
    def curve(self) -> dict[float, float]:
        """The accuracy under attack at each eps."""
        return {threat.eps: metrics.compute_accuracy(self.is_robust_at(threat)) for threat in self.threat_models}

    def add_outcome(self, outcome: AttackOutcome) -> None:
        """Add `outcome` to its attack. A verified example replaces an image's attacked prediction, or else a lower
        margin does."""
        indices = outcome.image_indices
        was_broken = torch.stack([attack.broken[indices] for attack in self.attacks]).any(0)
        has_lower_margin = outcome.predictions.margin < self.attacked_predictions.margin[indices]
        is_stronger = has_lower_margin.where(outcome.broken == was_broken, outcome.broken)
        self.attacked_predictions[indices[is_stronger]] = outcome.predictions[is_stronger]
        if self.adversarial_images is not None and outcome.examples is not None:
            is_kept = is_stronger & outcome.broken
            self.adversarial_images[indices[is_kept]] = outcome.examples[is_kept]
        self.attacks[outcome.attack_index].add_outcome(outcome)

    def is_robust_at(self, threat: ThreatModel) -> Tensor:
        """Return whether each image is robust under `threat`, which is one of `threat_models`."""
        if not threat.eps:
            return self.clean
        if threat == self.threat:
            return self.is_robust
        return torch.stack([self.clean, *(~attack.is_broken_at(threat) for attack in self.attacks)]).all(0)

    def meets(self, robust_accuracy: float = 0.0, *, class_robust_accuracy: float = 0.0) -> bool:
        """Return whether the result is reliable, and reaches these fractions with 95% confidence.

        Args:
            robust_accuracy: Required of the lower bound of the confidence interval over all images.
            class_robust_accuracy: Required of the lower bound of the interval of every class that has images.
        """
        require_fraction("robust_accuracy", robust_accuracy)
        require_fraction("class_robust_accuracy", class_robust_accuracy)
        if not self.reliable:
            return False
        lower_bound, _ = metrics.compute_interval(self.is_robust, self.copy_groups)
        class_intervals = metrics.compute_class_intervals(self.is_robust, self.labels, self.copy_groups)
        class_lower_bound = min(lower for lower, _ in class_intervals.values())
        return lower_bound >= robust_accuracy and class_lower_bound >= class_robust_accuracy

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics and the per-image results as plain values, with the keys of result.json."""
        return serialize_result(self)

    def __repr__(self) -> str:
        accuracy_name = "transfer_accuracy" if self.transfer_from else "robust_accuracy"
        names = ("image_count", "clean_accuracy", accuracy_name, "reliable")
        values = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"Result({self.threat}, {values})"
