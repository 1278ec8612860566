"""Splits images into training, validation and held-out sets, with all copies of an image in the same set."""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.data.dataset import ImageSet
from askvit.data.splits import HELD_OUT_DIVISOR
from askvit.runtime.rng import make_generator

logger = logging.getLogger(__name__)

SPLIT_SEED = 0  # not the run's seed, so that all runs on the same data hold out the same images
VALIDATION_DIVISOR = 10
MAX_VALIDATION_COUNT = 1000
MIN_VALIDATION_COUNT = 100  # for a 95% interval within 10 points
SMALL_CLASS_VALIDATION_DIVISOR = 5  # a class gives up to a fifth of its images to reach its part of that minimum
MIN_IMAGE_COUNT = 5


@dataclass(frozen=True)
class Split:
    """Sorted indices into the images that were split."""

    training_indices: Tensor
    validation_indices: Tensor
    held_out_indices: Tensor
    notes: tuple[str, ...]

    @property
    def used_indices(self) -> Tensor:
        return torch.cat([self.training_indices, self.validation_indices])


def split_images(images: ImageSet, groups: Tensor | None, has_test_split: bool) -> Split:
    """Split `images`, holding none out if `has_test_split`.

    `groups` is `CopyAnalysis.groups`. None gives the split of askvit 0.4.2, which ignores copies and small classes.
    """
    is_legacy = groups is None
    indices = torch.arange(len(images))
    group_count = len(images) if groups is None else len(groups.unique())
    notes: tuple[str, ...] = ()
    if group_count < MIN_IMAGE_COUNT:
        notes = (
            f"Only {group_count} images are distinct, so the validation and held-out images copy training images.",
        )
    elif group_count < len(images):
        notes = (f"{len(images) - group_count:,} images are copies of others. Each was put in its original's split.",)
    for note in notes:
        logger.info("%s", note)
    if groups is None or group_count < MIN_IMAGE_COUNT:
        groups = indices

    is_held_out = torch.zeros(len(images), dtype=torch.bool)
    if not has_test_split:
        is_held_out = _sample_groups(images, groups, len(images) // HELD_OUT_DIVISOR)
    used_indices = indices[~is_held_out]
    validation_count = min(max(len(used_indices) // VALIDATION_DIVISOR, 1), MAX_VALIDATION_COUNT)
    is_validation = _sample_groups(images[used_indices], groups[used_indices], validation_count)
    if not is_legacy:
        is_validation = _extend_validation(is_validation, images.labels[used_indices], groups[used_indices])
    return Split(used_indices[~is_validation], used_indices[is_validation], indices[is_held_out], notes)


def _extend_validation(is_validation: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """Return `is_validation` (N,) with more groups of each class that lacks its part of `MIN_VALIDATION_COUNT`."""
    classes = labels.unique()
    class_quota = math.ceil(MIN_VALIDATION_COUNT / len(classes))
    generator = make_generator(SPLIT_SEED)
    for label in classes:
        is_in_class = labels == label
        sampled_count = len(groups[is_in_class & is_validation].unique())
        if sampled_count >= class_quota:
            continue
        candidates = groups[is_in_class & ~is_validation].unique()
        target_count = min(class_quota, (sampled_count + len(candidates)) // SMALL_CLASS_VALIDATION_DIVISOR)
        added_indices = torch.randperm(len(candidates), generator=generator)[: max(target_count - sampled_count, 0)]
        is_validation = is_validation | torch.isin(groups, candidates[added_indices])
    return is_validation


def _sample_groups(images: ImageSet, groups: Tensor, count: int) -> Tensor:
    """Return (N,) bool: a stratified sample of about `count` images, and at least one, that divides no group.

    An image without copies is sampled exactly as it would be if no image had any.
    """
    is_sampled = torch.zeros(len(images), dtype=torch.bool)
    is_sampled[images.sample_stratified(count, SPLIT_SEED)] = True
    _, group_ids, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    has_copies = group_sizes[group_ids] > 1
    if not has_copies.any():
        return is_sampled

    is_sampled &= ~has_copies
    group_ends = group_sizes.cumsum(0)
    representatives = group_ids.argsort(stable=True)[group_ends - group_sizes][group_sizes > 1]
    sampled_group_count = max(round(len(representatives) * count / len(images)), int(not is_sampled.any()))
    sampled_representatives = representatives[
        images[representatives].sample_stratified(sampled_group_count, SPLIT_SEED)
    ]
    return is_sampled | torch.isin(groups, groups[sampled_representatives])
