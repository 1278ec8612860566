"""Sparse-RS (Croce et al., 2022): a score-based random search that moves a few perturbed pixels in each query."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks.black_box.random_search import SCHEDULE_LENGTH, RandomSearch
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState
from askvit.threat_models.sparse import L0, L1, get_changed_pixels

# `alpha` is divided by the next divisor after each of these queries, in a schedule of SCHEDULE_LENGTH queries.
MILESTONES = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)
SAMPLED_VALUES_PER_EPS = 4  # a value is 0.5 from a random corner on average, so these could spend eps twice


@register_attack
@dataclass(frozen=True, kw_only=True)
class SparseRS(RandomSearch):
    """The paper defines it for L0. Under L1 it moves single values, and the budget that they release."""

    queries: int = 10_000
    alpha: float = 0.3  # the first queries move alpha * eps / 2 pixels, and at least one
    supported_threat_models = (L0, L1)

    @property
    def name(self) -> str:
        return "sparse-rs"

    def make_start(self, state: AttackState, clean: Tensor) -> Tensor:
        return _move_perturbation(state, clean, clean, moved_count=0)

    def propose_candidates(self, state: AttackState, active: ActiveSet, step_index: int) -> tuple[Tensor, Tensor]:
        divisor = DIVISORS[bisect_left(MILESTONES, step_index * SCHEDULE_LENGTH // self.queries)]
        moved_count = max(math.floor(self.alpha * state.threat.eps / divisor), 1)
        candidates = _move_perturbation(state, active.x, active.clean, moved_count)
        return torch.arange(len(active), device=candidates.device), candidates


def _move_perturbation(state: AttackState, x: Tensor, clean: Tensor, moved_count: int) -> Tensor:
    """Reset `moved_count` random perturbed elements of `x` (N, C, H, W), and spend the rest of eps on random others."""
    move_elements = _move_pixels if isinstance(state.threat, L0) else _move_values
    return move_elements(state, x.flatten(2), clean.flatten(2), moved_count).view(x.shape)


def _move_pixels(state: AttackState, x: Tensor, clean: Tensor, moved_count: int) -> Tensor:
    """`x` and `clean` are (N, C, H * W). New pixels take random corners of the color cube."""
    is_perturbed = get_changed_pixels(x, clean)[:, 0]
    priorities = _sample_uniform(state, is_perturbed.shape) + is_perturbed
    pixel_count = min(math.floor(state.threat.eps), x.shape[2])
    moved_indices = priorities.topk(min(moved_count, pixel_count)).indices
    selected_indices = priorities.scatter(1, moved_indices, -1).topk(pixel_count).indices
    is_kept = is_perturbed.scatter(1, moved_indices, False).gather(1, selected_indices)
    indices = selected_indices[:, None].expand(-1, x.shape[1], -1)
    colors = x.gather(2, indices).where(is_kept[:, None], _sample_uniform(state, indices.shape).round_())
    return clean.scatter(2, indices, colors)


def _move_values(state: AttackState, x: Tensor, clean: Tensor, moved_count: int) -> Tensor:
    """`x` and `clean` are (N, C, H * W). New values move to 0 or 1, one after another, until eps is spent."""
    x = x.flatten(1)
    clean = clean.flatten(1)
    value_count = x.shape[1]
    priorities = _sample_uniform(state, x.shape) + (x != clean)
    moved_indices = priorities.topk(min(moved_count, value_count)).indices
    x = x.scatter(1, moved_indices, clean.gather(1, moved_indices))
    unused_eps = state.threat.eps - (x - clean).abs_().sum(1, keepdim=True)

    shape = (len(x), min(math.ceil(SAMPLED_VALUES_PER_EPS * state.threat.eps), value_count))
    indices = torch.randint(value_count, shape, generator=state.generator, device=x.device)
    deltas = _sample_uniform(state, shape).round_() - x.gather(1, indices)
    magnitudes = deltas.abs()
    max_magnitudes = (unused_eps - (magnitudes.cumsum(1) - magnitudes)).clamp_min_(0)
    return x.scatter_add_(1, indices, deltas.clamp(-max_magnitudes, max_magnitudes)).clamp_(0, 1)


def _sample_uniform(state: AttackState, shape: tuple[int, ...]) -> Tensor:
    return state.images.new_empty(shape).uniform_(generator=state.generator)
