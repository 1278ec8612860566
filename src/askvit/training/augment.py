"""Data augmentation, applied to a whole batch on its device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.options import Recipe
from askvit.threat_models.lp import broadcast_per_sample
from askvit.training.batches import TrainBatch
from askvit.training.user_functions import UserTransform

SHIFT_DIVISOR = 16  # the maximum shift is the shorter edge divided by this
PATCHES_PER_EDGE = 8
MIN_PATCH_SIZE = 2
MAX_PATCH_SIZE = 16
PATCH_PROBABILITY = 0.1  # of each transform, for each patch
PATCH_NOISE_STD = 0.01 * 0.226  # the paper's 0.01 is in units of ImageNet's standard deviation
MIN_CROP_AREA = 0.8  # as a fraction of a patch
MAX_CUTMIX_AREA = 0.5  # so that the label, which the attack uses, remains the most probable class


def augment_batch(batch: TrainBatch, recipe: Recipe, transform: UserTransform | None = None) -> Tensor:
    """Return the augmented images (N, C, H, W). Stored adversarial examples are unchanged."""
    images = batch.images
    if recipe.shift:
        images = _shift_images(batch)
    if recipe.flip:
        is_flipped = batch.sample_uniform() < 0.5
        images = images.flip(3).where(broadcast_per_sample(is_flipped), images)
    if recipe.patch_crop or recipe.patch_noise or recipe.patch_flip:
        images = _augment_patches(images, batch, recipe)
    if transform:
        images = transform.transform_images(images).clamp(0, 1)
    return images.where(broadcast_per_sample(batch.is_original), batch.images)


def has_soft_labels(recipe: Recipe) -> bool:
    """Return whether `mix_batch` returns class probabilities."""
    return bool(recipe.cutmix or recipe.label_smoothing)


def mix_batch(batch: TrainBatch, recipe: Recipe, num_classes: int) -> tuple[Tensor, Tensor]:
    """Apply CutMix and label smoothing.

    Returns:
        The images (N, C, H, W), and the labels for the loss: class probabilities (N, num_classes) if
        `has_soft_labels`, and otherwise class indices (N,).
    """
    if not has_soft_labels(recipe):
        return batch.images, batch.labels
    images = batch.images
    probabilities = images.new_zeros(len(images), num_classes).scatter_(1, batch.labels[:, None], 1)
    if recipe.cutmix:
        is_pasted = _sample_boxes(batch, recipe.cutmix)
        images = images.roll(1, 0).where(is_pasted, images)
        pasted_fractions = is_pasted.to(images.dtype).mean((2, 3))
        probabilities = probabilities.lerp(probabilities.roll(1, 0), pasted_fractions)
    return images, (1 - recipe.label_smoothing) * probabilities + recipe.label_smoothing / num_classes


def _sample_boxes(batch: TrainBatch, probability: float) -> Tensor:
    """Return masks (N, 1, H, W). Each is one random box with `probability`, and otherwise empty."""
    selection_samples, area_samples, *offset_samples = batch.sample_uniform(4).T
    is_selected = batch.is_original & (selection_samples < probability)
    scales = (MAX_CUTMIX_AREA * area_samples).sqrt() * is_selected
    axis_masks = []
    for size, samples in zip(batch.images.shape[2:], offset_samples, strict=True):
        lengths = (scales * size).floor()
        starts = (samples * (size - lengths + 1)).floor()
        positions = torch.arange(size, device=scales.device)
        axis_masks.append((positions >= starts[:, None]) & (positions < (starts + lengths)[:, None]))
    row_mask, column_mask = axis_masks
    return row_mask[:, None, :, None] & column_mask[:, None, None, :]


def _shift_images(batch: TrainBatch) -> Tensor:
    image_count, _, height, width = batch.images.shape
    max_shift = min(height, width) // SHIFT_DIVISOR
    top, left = (batch.sample_uniform(2) * (2 * max_shift + 1)).long().T
    padded_images = F.pad(batch.images, (max_shift,) * 4, mode="reflect")
    windows = padded_images.unfold(2, height, 1).unfold(3, width, 1)  # (N, C, top offsets, left offsets, H, W)
    return windows[torch.arange(image_count, device=top.device), :, top, left]


def _augment_patches(images: Tensor, batch: TrainBatch, recipe: Recipe) -> Tensor:
    """Crop, add noise to and flip each patch independently. A border narrower than a patch is unchanged."""
    images = images.clone()
    short_edge = min(images.shape[2:])
    patch_size = min(max(short_edge // PATCHES_PER_EDGE, MIN_PATCH_SIZE), MAX_PATCH_SIZE, short_edge)
    # A view of `images`, with shape (N, rows, columns, C, patch_size, patch_size).
    patch_grid = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).movedim(1, 3)
    patches = patch_grid.flatten(0, 2)
    samples = batch.sample_uniform(*patch_grid.shape[1:3], 6).flatten(0, 2).T
    is_cropped, is_noisy, is_flipped = map(broadcast_per_sample, samples[:3] < PATCH_PROBABILITY)
    if recipe.patch_crop:
        patches = _crop_patches(patches, *samples[3:]).where(is_cropped, patches)
    if recipe.patch_noise:
        noise = batch.sample_normal(*patch_grid.shape[1:]).flatten(0, 2)
        patches = patches + PATCH_NOISE_STD * is_noisy * noise
    if recipe.patch_flip:
        patches = patches.flip(3).where(is_flipped, patches)
    patch_grid.copy_(patches.reshape(patch_grid.shape).clamp(0, 1))
    return images


def _crop_patches(patches: Tensor, area_samples: Tensor, x_samples: Tensor, y_samples: Tensor) -> Tensor:
    """Crop `patches` (P, C, S, S) and resize them back. The samples (P,) are uniform in [0, 1)."""
    scale = (MIN_CROP_AREA + (1 - MIN_CROP_AREA) * area_samples).sqrt()
    x_offset = (1 - scale) * (2 * x_samples - 1)
    y_offset = (1 - scale) * (2 * y_samples - 1)
    zero = torch.zeros_like(scale)
    matrices = torch.stack([scale, zero, x_offset, zero, scale, y_offset], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices.to(patches), list(patches.shape), align_corners=True)
    return F.grid_sample(patches, grid, align_corners=True)
