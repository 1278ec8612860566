"""The accuracy under each corruption and severity, and the metrics that summarize it."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import Tensor

from askvit.evaluation import metrics
from askvit.report.corruptions import PUBLISHED
from askvit.report.statistics import Z
from askvit.threat_models.corruptions.catalog import MAX_SEVERITY
from askvit.threat_models.corruptions.threat_model import NAMES, Condition

# AlexNet's top-1 error on ImageNet-C, averaged over the five severities.
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}


@dataclass(frozen=True, repr=False)
class CorruptionResult:
    """The `corruptions` of a `Result`. Every image counts, also one that is misclassified when clean."""

    source: str
    """Either "generated" or "published"."""
    conditions: list[Condition]
    """The (name, severity) of each column of `is_correct`."""
    is_correct: Tensor
    """Whether each image is classified correctly under each condition, (N, conditions)."""
    is_robust: Tensor
    """Whether each image is correct under every condition, and when clean if the data has clean images."""
    copy_groups: Tensor
    """Equal for the copies of one image, which count once in a confidence interval."""
    has_alexnet_baseline: bool = False
    """Whether the data is ImageNet-C and all of ImageNet's classes compete."""

    @property
    def mean_accuracy(self) -> float:
        """The accuracy averaged over the corruptions and severities: the conventional metric."""
        return metrics.compute_accuracy(self.is_correct.flatten())

    @property
    def mean_accuracy_interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `mean_accuracy`. Each distinct image is one observation."""
        _, group_indices, copy_counts = self.copy_groups.unique(return_inverse=True, return_counts=True)
        return _compute_mean_interval(group_indices.bincount(self.image_accuracies) / copy_counts)

    @property
    def worst_case_accuracy(self) -> float:
        """The fraction of the images that are `is_robust`."""
        return metrics.compute_accuracy(self.is_robust)

    @property
    def image_accuracies(self) -> Tensor:
        """The fraction (N,) of the conditions under which each image is correct."""
        return self.is_correct.sum(1).double() / len(self.conditions)

    @property
    def accuracies(self) -> dict[str, dict[int, float]]:
        """The accuracy by corruption and then by severity."""
        accuracies: dict[str, dict[int, float]] = {}
        for condition, is_correct in zip(self.conditions, self.is_correct.T, strict=True):
            accuracies.setdefault(condition.name, {})[condition.severity] = metrics.compute_accuracy(is_correct)
        return {name: accuracies[name] for name in NAMES if name in accuracies}

    @property
    def corruption_errors(self) -> dict[str, float]:
        """The error relative to AlexNet's of each corruption that has all severities, if `has_alexnet_baseline`."""
        return {
            name: (1 - fmean(by_severity.values())) / ALEXNET_ERRORS[name]
            for name, by_severity in self.accuracies.items()
            if self.has_alexnet_baseline and len(by_severity) == MAX_SEVERITY
        }

    @property
    def mce(self) -> float | None:
        """The mean corruption error, where AlexNet has 1. None unless `corruption_errors` has all 15 corruptions."""
        errors = self.corruption_errors
        return fmean(errors.values()) if len(errors) == len(NAMES) else None

    @property
    def has_clean_images(self) -> bool:
        """False for a published set."""
        return self.source != PUBLISHED

    def to_dict(self) -> dict[str, Any]:
        """Return the value of the key "corruptions" in result.json."""
        accuracies = self.accuracies
        errors = self.corruption_errors
        severities = sorted({condition.severity for condition in self.conditions})
        return {
            "source": self.source,
            "mean_accuracy": self.mean_accuracy,
            "mean_accuracy_interval": self.mean_accuracy_interval,
            "worst_case_accuracy": self.worst_case_accuracy,
            "worst_case_accuracy_interval": metrics.compute_interval(self.is_robust, self.copy_groups),
            "mce": self.mce,
            "severities": severities,
            "accuracy_by_severity": [
                fmean(row[severity] for row in accuracies.values() if severity in row) for severity in severities
            ],
            "by_corruption": [
                {
                    "name": name,
                    "accuracy": fmean(row.values()),
                    "accuracy_by_severity": [row.get(severity) for severity in severities],
                    "corruption_error": errors.get(name),
                }
                for name, row in accuracies.items()
            ],
            "per_image_accuracy": [round(accuracy, 4) for accuracy in self.image_accuracies.tolist()],
        }

    def __repr__(self) -> str:
        names = ("source", "mean_accuracy", "worst_case_accuracy", "mce")
        return f"CorruptionResult({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def add_corruptions_to_record(record: dict[str, Any], corruptions: CorruptionResult) -> None:
    """Add the key "corruptions" to the content of result.json, and null the metrics that need missing clean images."""
    record["corruptions"] = corruptions.to_dict()
    if corruptions.has_clean_images:
        return
    record |= dict.fromkeys(("clean_accuracy", "clean_accuracy_interval", "balanced_clean_accuracy", "success_rate"))
    for attack_record in record["attacks"]:
        attack_record["success_rate"] = None
    for class_record in record["classes"]:
        class_record["clean"] = None


def _compute_mean_interval(values: Tensor) -> tuple[float, float]:
    """Return the 95% interval of the mean of `values` (N,) in [0, 1]. For zeros and ones it is Agresti and Coull's.

    It is the normal interval after adding Z^2 / 2 zeros and as many ones, which keeps it wide for few or equal values.
    """
    count = len(values) + Z**2
    center = (float(values.sum()) + Z**2 / 2) / count
    variance = (float(values.square().sum()) + Z**2 / 2) / count - center**2
    half_width = Z * math.sqrt(variance / count)
    return max(center - half_width, 0.0), min(center + half_width, 1.0)
