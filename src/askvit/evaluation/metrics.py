"""Accuracies with their confidence intervals, overall and by class. Copies of an image count once in an interval."""

import torch
from torch import Tensor

from askvit.report.statistics import compute_wilson_interval


def compute_accuracy(is_correct: Tensor) -> float:
    return int(is_correct.sum()) / len(is_correct)


def compute_interval(is_correct: Tensor, copy_groups: Tensor) -> tuple[float, float]:
    """Return the 95% Wilson interval over the distinct images. An image is correct only if all its copies are."""
    group_count = len(copy_groups.unique())
    incorrect_group_count = len(copy_groups[~is_correct].unique())
    return compute_wilson_interval(group_count - incorrect_group_count, group_count)


def compute_class_accuracies(is_correct: Tensor, labels: Tensor) -> Tensor:
    """Return the accuracy of each class that has images, in order of class index."""
    image_counts = labels.bincount()
    correct_counts = labels[is_correct].bincount(minlength=len(image_counts))
    has_images = image_counts > 0
    return correct_counts[has_images].double() / image_counts[has_images]


def compute_class_intervals(is_correct: Tensor, labels: Tensor, copy_groups: Tensor) -> dict[int, tuple[float, float]]:
    """Return the interval of each class that has images, by class index."""
    class_indices, image_counts = labels.unique(return_counts=True)
    image_indices = torch.split(labels.argsort(stable=True), image_counts.tolist())
    return {
        label: compute_interval(is_correct[indices], copy_groups[indices])
        for label, indices in zip(class_indices.tolist(), image_indices, strict=True)
    }
