"""Proposes candidate patches for a group of images, and improves their contents and locations."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from askvit.attacks import losses
from askvit.attacks.geometric.candidates import iterate_pending_pairs, submit_candidates
from askvit.attacks.geometric.patch_candidates import Patches
from askvit.attacks.gradient.ascent import accumulate_momentum
from askvit.attacks.state import ActiveSet, AttackState
from askvit.threat_models.patch import Patch, crop_patches, paste_patches

MOMENTUM = 0.3
DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))


def compute_exploration_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the targeted margin (N,), or the untargeted log-odds where the target is the label."""
    return losses.log_odds_loss(logits, labels).where(
        targets == labels, losses.targeted_margin(logits, labels, targets)
    )


def compute_margin_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the margin (N,) to the leading class, whatever the target."""
    return losses.margin(logits, labels)


@dataclass(frozen=True)
class PatchOptimizer:
    """Every patch that the model misclassifies is submitted to the verifier, and ends the passes on its image.

    Attributes:
        rows: The images' indices (N,) in `state`.
        loss: What gradient ascent maximizes. It takes the logits, the labels and the candidates' targets.
    """

    state: AttackState[Patch]
    rows: Tensor
    loss: losses.Loss = compute_exploration_loss

    def sample_patches(self, grid_size: int, target_classes: Tensor) -> Patches:
        """Return a random patch in each cell of a square grid, with a random one of `target_classes` (N, T)."""
        cell_indices = torch.arange(grid_size, device=self.rows.device)
        cells = torch.cartesian_prod(cell_indices, cell_indices)
        fractions = (cells + self._draw_uniform(len(cells), 2)) / grid_size
        target_indices = (self._draw_uniform(len(cells)) * target_classes.shape[1]).long()
        return Patches.create_unscored(
            self.state.threat.scale_locations(fractions, self.state.images),
            self.sample_contents(len(cells)),
            target_classes.gather(1, target_indices),
        )

    def sample_contents(self, count: int) -> Tensor:
        """Return random contents (N, count, C, S, S)."""
        state = self.state
        contents = state.threat.sample_contents(len(self.rows) * count, state.images, state.generator)
        return contents.unflatten(0, (len(self.rows), count))

    def solve_linearized(self, target_classes: Tensor, grid_size: int = 1) -> Patches:
        """Return the patch that is optimal if the model is linear, for each of `target_classes` (N, T) and cell."""
        size = self.state.threat.size
        shape = (*target_classes.shape, grid_size**2)
        locations = target_classes.new_zeros(*shape, 2)
        contents = self.state.images.new_zeros(*shape, self.state.images.shape[1], size, size)
        for pairs in iterate_pending_pairs(self.state, self.rows, target_classes.shape[1]):
            rows = self.rows[pairs[0]]
            clean = self.state.images[rows]
            _, gradient = self._compute_gradient(rows, clean, target_classes[pairs])
            extremes = (gradient > 0).to(clean.dtype)
            gains = (gradient * (extremes - clean)).sum(1)
            window_gains = functional.avg_pool2d(functional.avg_pool2d(gains, (size, 1), 1), (1, size), 1)
            _, window_indices = functional.adaptive_max_pool2d(window_gains, grid_size, return_indices=True)
            cell_locations = torch.stack(torch.unravel_index(window_indices.flatten(1), window_gains.shape[1:]), 2)
            locations[pairs] = cell_locations
            contents[pairs] = torch.stack([crop_patches(extremes, cell, size) for cell in cell_locations.unbind(1)], 1)
        targets = target_classes.repeat_interleave(grid_size**2, 1)
        return self.score(Patches.create_unscored(locations.flatten(1, 2), contents.flatten(1, 2), targets))

    def score(self, patches: Patches, gradients: Tensor | None = None) -> Patches:
        """Return `patches` with their margins. `gradients` (N, K, C, S, S) receives those of the contents."""
        state = self.state
        margins = torch.full_like(patches.margins, -torch.inf)
        for pairs in iterate_pending_pairs(state, self.rows, patches.count):
            rows = self.rows[pairs[0]]
            locations = patches.locations[pairs]
            images = paste_patches(state.images[rows], patches.contents[pairs], locations)
            if gradients is None:
                logits = state.query(rows, images)
            else:
                logits, gradient = self._compute_gradient(rows, images, patches.targets[pairs])
                gradients[pairs] = crop_patches(gradient, locations, state.threat.size)
            margins[pairs] = submit_candidates(state, rows, images, logits)
        return replace(patches, margins=margins)

    def ascend_contents(self, patches: Patches, steps: int, initial_step_size: float = 1.0) -> Patches:
        """Return each candidate's best iterate over `steps` sign steps, whose size decays along a cosine."""
        best_patches = patches
        gradients = torch.zeros_like(patches.contents, memory_format=torch.contiguous_format)
        velocity = torch.zeros_like(gradients).flatten(0, 1)
        for step_index in range(steps):
            best_patches = best_patches.keep_better(self.score(patches, gradients))
            velocity = accumulate_momentum(velocity, gradients.flatten(0, 1), MOMENTUM)
            step_size = initial_step_size * (1 + math.cos(math.pi * step_index / (steps + 1))) / 2
            contents = patches.contents + step_size * velocity.sign().view_as(gradients)
            patches = replace(patches, contents=contents.clamp_(0, 1))
        return best_patches.keep_better(self.score(patches))

    def mutate_contents(self, patches: Patches, steps: int) -> Patches:
        """Random search: each step gives one random rectangle another extreme color, unless that lowers the margin."""
        patches = self.score(patches)
        count, channel_count, size = patches.contents.shape[1:4]
        offsets = torch.arange(size, device=self.rows.device)
        for _ in range(steps):
            sides = (size ** self._draw_uniform(count, 2, 1)).floor()
            starts = (self._draw_uniform(count, 2, 1) * (size - sides + 1)).floor()
            is_inside_y, is_inside_x = ((offsets >= starts) & (offsets < starts + sides)).unbind(2)
            is_inside = is_inside_y[:, :, None, :, None] & is_inside_x[:, :, None, None, :]
            mean_colors = (patches.contents * is_inside).sum((3, 4)) / sides.prod(2)
            is_bright = mean_colors > self._draw_uniform(count, channel_count)  # a gray value can reach either extreme
            channel_priorities = self._draw_uniform(count, channel_count)  # the highest is always inverted
            is_inverted = channel_priorities >= channel_priorities.amax(2, keepdim=True).clamp_max(0.5)
            colors = (is_bright ^ is_inverted).to(patches.contents.dtype)[..., None, None]
            mutated_patches = replace(patches, contents=colors.where(is_inside, patches.contents))
            patches = patches.keep_better(self.score(mutated_patches))
        return patches

    def move_patches(self, patches: Patches, distance: int) -> Patches:
        """Move each patch by `distance` pixels in the best of four directions, unless that lowers the margin."""
        neighbors = patches.repeat(len(DIRECTIONS))
        offsets = neighbors.locations.new_tensor(DIRECTIONS).repeat(patches.count, 1) * distance
        neighbors = self.score(self.offset_patches(neighbors, offsets))
        return patches.keep_better(neighbors.select_group_best(len(DIRECTIONS)))

    def offset_patches(self, patches: Patches, offsets: Tensor) -> Patches:
        """Return unscored `patches`, moved by `offsets` (..., 2) as far as the image allows."""
        max_location = offsets.new_tensor(self.state.images.shape[2:]) - self.state.threat.size
        locations = (patches.locations + offsets).clamp_min(0).minimum(max_location)
        return Patches.create_unscored(locations, patches.contents, patches.targets)

    def restart_nearby(self, patches: Patches, count: int, radius: int) -> Patches:
        """Return `count` patches of random content for each of `patches`, at most `radius` pixels away."""
        patches = patches.repeat(count)
        offsets = (self._draw_uniform(patches.count, 2) * (2 * radius + 1)).long() - radius
        return self.offset_patches(replace(patches, contents=self.sample_contents(patches.count)), offsets)

    def _draw_uniform(self, *shape: int) -> Tensor:
        """Return values (N, *shape) in [0, 1)."""
        return torch.rand(len(self.rows), *shape, generator=self.state.generator, device=self.rows.device)

    def _compute_gradient(self, rows: Tensor, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        active = ActiveSet(rows=rows, goal=self.state.labels[rows])
        return self.state.gradient(active, images, self.loss, targets)
