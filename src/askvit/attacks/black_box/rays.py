"""RayS (Chen and Gu, 2020): a label-only search for the signs of an Linf perturbation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks.base import Access, Attack
from askvit.attacks.black_box.square import sample_signs
from askvit.attacks.black_box.surrogate_start import SURROGATE_SCALES, make_surrogate_examples
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices
from askvit.threat_models.lp import Linf, broadcast_per_sample

MAX_RADIUS = 1.0  # every pixel is 0 or 1
MAX_SHRINK_FRACTION = 0.1
CYCLES_PER_RESTART = 4  # through all blocks; the steps of the radius halve in each


@register_attack
@dataclass(frozen=True, kw_only=True)
class RayS(Attack):
    """Keeps a sign for each pixel value, and the radius at which these signs are misclassified.

    A query flips one block of signs. If the result is still misclassified, the flip is kept, and the next queries
    shrink the radius in steps proportional to the block's size. Each image has its own position among the blocks, so
    every batch holds one query of every image. The blocks are rectangles, where the paper has runs of the flat image.
    """

    queries: int = 10_000
    required_access = Access.LABELS
    supported_threat_models = (Linf,)
    full_precision = True
    direct_only = True

    def run(self, state: AttackState) -> None:
        blocks = Blocks.create(state.images)
        active = state.start()
        active.signs = torch.ones_like(active.clean)
        active.radius = active.clean.new_full((len(active),), MAX_RADIUS)
        active.flip_count = torch.zeros_like(active.goal)  # the number of blocks that it has finished
        active.is_shrinking = torch.zeros_like(active.goal, dtype=torch.bool)
        start_query_count = _start_from_surrogate(state, active, self.queries)
        for _ in range(self.queries - start_query_count):
            if not active:
                return
            _run_step(state, active, blocks)
            _restart_converged_images(state, active, blocks)
        state.finish(active.rows, state.threat.project(active.clean + active.signs, active.clean))


@dataclass(frozen=True)
class Blocks:
    """The whole image, and then the cells of each channel's quadtree from coarse to fine, halving one side at a time.

    Block b holds the pixel values whose `codes` are in [starts[b], ends[b]).
    """

    codes: Tensor  # (C, H, W) the channel, followed by the interleaved bits of the row and the column (Z-order)
    starts: Tensor
    ends: Tensor
    fractions: Tensor  # of the image's values that each block holds

    @classmethod
    def create(cls, images: Tensor) -> Blocks:
        channel_count, height, width = images.shape[1:]
        bit_count = (max(height, width) - 1).bit_length()
        rows = (torch.arange(height).view(-1, 1) << bit_count) // height
        columns = (torch.arange(width) << bit_count) // width
        codes = torch.arange(channel_count).view(-1, 1, 1).expand(-1, height, width)
        for bit in reversed(range(bit_count)):
            codes = 4 * codes + 2 * (rows >> bit & 1) + (columns >> bit & 1)

        levels = []
        block_count = 0
        for shift in reversed(range(int(codes.max()).bit_length() + 1)):
            prefixes, sizes = (codes >> shift).unique(return_counts=True)
            if len(prefixes) > block_count:
                block_count = len(prefixes)
                levels.append(torch.stack([prefixes << shift, (prefixes + 1) << shift, sizes]))
        starts, ends, sizes = torch.cat(levels, dim=1).to(images.device, torch.int32)
        return cls(codes.to(starts), starts, ends, sizes.to(images.dtype) / codes.numel())

    def __len__(self) -> int:
        return len(self.starts)

    def get_masks(self, indices: Tensor) -> Tensor:
        """Return which pixel values (N, C, H, W) the blocks at `indices` (N,) hold."""
        is_after_start = self.codes >= broadcast_per_sample(self.starts[indices])
        return is_after_start & (self.codes < broadcast_per_sample(self.ends[indices]))


def _run_step(state: AttackState, active: ActiveSet, blocks: Blocks) -> None:
    """Query each image once: at a smaller radius if its last query was misclassified, or else with a block flipped."""
    block_indices = active.flip_count % len(blocks)
    flip_masks = blocks.get_masks(block_indices) & broadcast_per_sample(~active.is_shrinking)
    signs = active.signs.where(~flip_masks, -active.signs)
    cycle_indices = active.flip_count // len(blocks)
    shrink_fractions = blocks.fractions[block_indices].clamp_max(MAX_SHRINK_FRACTION) / 2**cycle_indices
    radius = active.radius * (1 - shrink_fractions * active.is_shrinking)
    _query_direction(state, active, signs, radius)
    active.flip_count += ~active.is_shrinking


def _query_direction(state: AttackState, active: ActiveSet, signs: Tensor, radius: Tensor) -> None:
    """Keep `signs` and `radius` where they are misclassified, and remove the images that they break within eps."""
    radius = radius.clamp_min(state.threat.eps)
    candidates = active.clean.addcmul(broadcast_per_sample(radius), signs).clamp_(0, 1)
    is_misclassified = state.succeeds(state.query(active.rows, candidates), active.goal)
    accepted_indices = mask_to_indices(is_misclassified)
    active.signs[accepted_indices] = signs[accepted_indices]
    active.radius[accepted_indices] = radius[accepted_indices]
    is_within_eps = radius <= state.threat.eps
    active.is_shrinking = is_misclassified & ~is_within_eps
    state.remove_verified(active, candidates, is_misclassified & is_within_eps)


def _start_from_surrogate(state: AttackState, active: ActiveSet, max_query_count: int) -> int:
    """Take the signs of a surrogate's examples and find their radius. Return the number of queries for each image."""
    examples = make_surrogate_examples(state, active)
    if examples is None:
        return 0
    is_decreased = (examples < active.clean) | (examples == 0)
    active.signs.masked_fill_(is_decreased, -1)
    scales = SURROGATE_SCALES[:max_query_count]
    for scale in scales:
        if active:
            _query_direction(state, active, active.signs, active.radius.clamp_max(scale * state.threat.eps))
    return len(scales)


def _restart_converged_images(state: AttackState, active: ActiveSet, blocks: Blocks) -> None:
    """Give random signs to the images that have finished their cycles, so that they may reach another class."""
    indices = mask_to_indices(active.flip_count == CYCLES_PER_RESTART * len(blocks))
    if len(indices):
        active.signs[indices] = sample_signs(state, len(indices), *active.signs.shape[1:])
        active.radius[indices] = MAX_RADIUS
        active.flip_count[indices] = 0
