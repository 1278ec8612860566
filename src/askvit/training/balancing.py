"""Gives every class the same weight, in the training batches and in validation metrics."""

import torch
from torch import Tensor

from askvit.data.dataset import ImageSet
from askvit.runtime.rng import make_generator

MIN_IMBALANCE_RATIO = 1.5  # of the largest class to the smallest


def is_imbalanced(labels: Tensor) -> bool:
    """Return whether the classes that occur in `labels` (N,) differ in size by `MIN_IMBALANCE_RATIO` or more."""
    _, class_sizes = labels.unique(return_counts=True)
    return int(class_sizes.max()) >= MIN_IMBALANCE_RATIO * int(class_sizes.min())


def sample_balanced_indices(labels: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` shuffled indices into `labels` (N,), divided equally among its classes.

    An image is repeated only after every image of its class has been sampled.
    """
    order = torch.randperm(len(labels), generator=generator)
    order = order[labels[order].argsort(stable=True)]
    _, class_sizes = labels.unique(return_counts=True)
    class_offsets = class_sizes.cumsum(0) - class_sizes
    num_classes = len(class_sizes)
    positions = torch.randperm(count, generator=generator)
    classes = torch.randperm(num_classes, generator=generator)[positions % num_classes]
    ranks = positions // num_classes % class_sizes[classes]
    return order[class_offsets[classes] + ranks]


def sample_balanced_images(images: ImageSet, max_count: int) -> ImageSet:
    """Return all `images`, or a fixed sample of up to `max_count` that has an equal quota for each class."""
    if len(images) <= max_count:
        return images
    return images[sample_balanced_indices(images.labels, max_count, make_generator(0)).unique()]


def compute_image_weights(labels: Tensor, balance: bool) -> Tensor:
    """Return weights (N,) that sum to 1: equal for all classes if `balance`, and otherwise for all images."""
    weights = torch.ones(len(labels), dtype=torch.float64)
    if balance:
        weights /= labels.bincount()[labels]
    return weights / weights.sum()


def compute_effective_count(labels: Tensor, balance: bool) -> int:
    """Return the number of equally weighted images whose mean is as precise as the weighted mean over `labels`."""
    return round(1 / float(compute_image_weights(labels, balance).square().sum()))
