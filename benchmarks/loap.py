"""The schedule of LOAP (Rao et al., 2020), the reference attack for patches, written from its description."""

import torch
from torch.nn import functional

RESTARTS = 30
STEPS = 100
STEP_SIZE = 0.05
SHIFTS = ((-2, 0), (2, 0), (0, -2), (0, 2))


def paste_patches(images, contents, locations):
    """Return `images` (N, C, H, W) with `contents` (N, C, S, S) at the top left corners `locations` (N, 2)."""
    offsets = torch.arange(contents.shape[-1], device=images.device)
    image_indices = torch.arange(len(images), device=images.device)[:, None, None]
    y = (locations[:, :1] + offsets)[:, :, None]
    x = (locations[:, 1:] + offsets)[:, None, :]
    patched = images.clone()
    patched[image_indices, :, y, x] = contents.permute(0, 2, 3, 1)
    return patched


def run_loap(model, images, labels, size, restarts=RESTARTS):
    """Return which images are robust (N,), and each image's passes (N,). An image is removed at its first error."""
    with torch.no_grad():
        is_robust = model(images).argmax(1) == labels
    pass_counts = torch.zeros_like(labels)
    for _ in range(restarts):
        _run_restart(model, images, labels, size, is_robust, pass_counts)
    return is_robust, pass_counts


def _run_restart(model, images, labels, size, is_robust, pass_counts):
    device = images.device
    shifts = torch.tensor(SHIFTS, device=device)
    max_location = torch.tensor(images.shape[2:], device=device) - size
    locations = (torch.rand(len(images), 2, device=device) * (max_location + 1)).long()
    contents = torch.rand(*images.shape[:2], size, size, device=device)
    for _ in range(STEPS):
        rows = is_robust.nonzero()[:, 0]
        if not len(rows):
            return
        content = contents[rows].requires_grad_()
        logits = model(paste_patches(images[rows], content, locations[rows]))
        loss = functional.cross_entropy(logits, labels[rows], reduction="none")
        (gradient,) = torch.autograd.grad(loss.sum(), content)
        contents[rows] = (contents[rows] + STEP_SIZE * gradient.sign()).clamp(0, 1)

        shifted = (locations[rows, None] + shifts).clamp_min(0).minimum(max_location)
        shifted_rows = rows.repeat_interleave(len(shifts))
        with torch.no_grad():
            shifted_logits = model(paste_patches(images[shifted_rows], contents[shifted_rows], shifted.flatten(0, 1)))
        shifted_losses = functional.cross_entropy(shifted_logits, labels[shifted_rows], reduction="none")
        best_loss, best_shift = shifted_losses.view(len(rows), -1).max(1)
        is_improved = best_loss > loss
        locations[rows[is_improved]] = shifted[is_improved, best_shift[is_improved]]

        is_correct_after_shift = (shifted_logits.argmax(1) == labels[shifted_rows]).view(len(rows), -1).all(1)
        is_robust[rows] = (logits.argmax(1) == labels[rows]) & is_correct_after_shift
        pass_counts[rows] += 2 + len(shifts)
