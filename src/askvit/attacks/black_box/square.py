"""Square (Andriushchenko, Croce, Flammarion and Hein, 2020): a score-based random search over square windows."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.attacks.black_box.random_search import SCHEDULE_LENGTH, RandomSearch
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices
from askvit.threat_models.lp import L2, Linf, broadcast_per_sample, compute_norm, normalize_per_sample
from askvit.threat_models.sparse import L0, L1, SparseThreatModel

# The queries after which the window's area halves, in a schedule of SCHEDULE_LENGTH queries.
AREA_MILESTONES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
type Window = tuple[slice, slice, slice, slice]


@register_attack
@dataclass(frozen=True, kw_only=True)
class Square(RandomSearch):
    """The paper defines proposals for Linf and L2. L1 and L0 move eps to the window, and others take a step in it."""

    first_area: float = 0.8  # the fraction of the image that the first windows cover
    rescale: bool = True  # scale the schedule to `queries`, which AutoAttack does not

    def make_start(self, state: AttackState, clean: Tensor) -> Tensor:
        """Return tiles for L2, and otherwise vertical stripes."""
        sample_perturbation = _sample_tiles if isinstance(state.threat, L2) else _sample_stripes
        return state.threat.project(clean + sample_perturbation(state, clean), clean)

    def propose_candidates(self, state: AttackState, active: ActiveSet, step_index: int) -> tuple[Tensor, Tensor]:
        propose = PROPOSAL_FUNCTIONS.get(type(state.threat), _propose_projected_step)
        return propose(state, active, self._get_window_size(step_index, active.x.shape[2:].numel()))

    def _get_window_size(self, step_index: int, pixel_count: int) -> int:
        if self.rescale:
            step_index = step_index * SCHEDULE_LENGTH // self.queries
        halving_count = bisect_left(AREA_MILESTONES, step_index)
        return round((self.first_area / 2**halving_count * pixel_count) ** 0.5)


def sample_signs(state: AttackState[Any], *shape: int) -> Tensor:
    return state.images.new_empty(shape).bernoulli_(generator=state.generator).mul_(2).sub_(1)


def _sample_window(state: AttackState[Any], size: int) -> Window:
    """Return one window for the whole shard, as in the original."""
    height, width = state.images.shape[2:]
    relative_top, relative_left = torch.rand(2, generator=state.generator, device=state.generator.device).tolist()
    top = int(relative_top * (height - size + 1))
    left = int(relative_left * (width - size + 1))
    return slice(None), slice(None), slice(top, top + size), slice(left, left + size)


def _sample_stripes(state: AttackState, clean: Tensor) -> Tensor:
    image_count, channel_count, _, width = clean.shape
    return state.threat.eps * sample_signs(state, image_count, channel_count, 1, width)


def _propose_linf(state: AttackState, active: ActiveSet, window_size: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the images that the proposal changes, and their candidates. The others need no query."""
    window = _sample_window(state, min(max(window_size, 1), *active.x.shape[2:]))
    signs = sample_signs(state, *active.x.shape[:2], 1, 1)
    patch = (active.clean[window] + state.threat.eps * signs).clamp_(0, 1)
    indices = mask_to_indices(compute_norm(patch - active.x[window], torch.inf) > state.threat.eps / 1000)
    candidates = active.x.index_select(0, indices)
    candidates[window] = patch[indices]
    return indices, candidates


def _propose_projected_step(state: AttackState, active: ActiveSet, window_size: int) -> tuple[Tensor, Tensor]:
    """Return all indices, and the candidates after a step of size eps with a random sign in each channel's window."""
    window = _sample_window(state, min(max(window_size, 1), *active.x.shape[2:]))
    direction = torch.zeros_like(active.x)
    direction[window] = sample_signs(state, *active.x.shape[:2], 1, 1)
    candidates = state.threat.step(active.x, direction, state.threat.eps, active.clean)
    return torch.arange(len(active), device=candidates.device), candidates


def _propose_sparse(
    state: AttackState[SparseThreatModel], active: ActiveSet, window_size: int
) -> tuple[Tensor, Tensor]:
    """Return all indices, and the candidates that spend eps first on the window, then on random perturbed values."""
    window = _sample_window(state, min(max(window_size, 1), *active.x.shape[2:]))
    weights = torch.empty_like(active.x).uniform_(generator=state.generator).mul_((active.x - active.clean).sign_())
    weights[window] = 2 * sample_signs(state, *active.x.shape[:2], 1, 1)
    return torch.arange(len(active), device=weights.device), state.threat.maximize_linear(weights, active.clean)


def _make_peak(height: int, width: int) -> Tensor:
    """Return concentric rectangles (height, width) that increase toward the center, with norm 1."""
    row_distances = torch.arange(height).sub(height // 2).abs()
    column_distances = torch.arange(width).sub(width // 2).abs()
    increments = 1 / torch.arange(1, max(height, width) // 2 + 2).square()
    values = increments.flip(0).cumsum(0).flip(0)
    return _normalize_per_channel(values[row_distances[:, None].maximum(column_distances)])


@lru_cache(64)
def _make_pattern(size: int) -> Tensor:
    """Return the paper's eta (size, size): a positive peak above a negative one, with norm 1."""
    return _normalize_per_channel(torch.cat([_make_peak(size // 2, size), -_make_peak(size - size // 2, size)]))


def _sample_pattern(state: AttackState, image_count: int, size: int) -> Tensor:
    """Return the pattern (N, C, size, size), randomly transposed, with a random sign for each image and channel."""
    pattern = _make_pattern(size).to(state.images)
    if sample_signs(state, 1) < 0:
        pattern = pattern.T
    return pattern * sample_signs(state, image_count, state.images.shape[1], 1, 1)


def _sample_tiles(state: AttackState, clean: Tensor) -> Tensor:
    height, width = clean.shape[2:]
    size = max(min(height, width) // 5, 1)
    delta = torch.zeros_like(clean)
    for top in range(height % size // 2, height - size + 1, size):
        for left in range(width % size // 2, width - size + 1, size):
            delta[:, :, top : top + size, left : left + size] = _sample_pattern(state, len(clean), size)
    return state.threat.eps * normalize_per_sample(delta)


def _propose_l2(state: AttackState, active: ActiveSet, window_size: int) -> tuple[Tensor, Tensor]:
    """Return all indices, and the candidates after moving the perturbation's energy from one window to another."""
    eps = state.threat.eps
    window_size = min(max(window_size, 3) | 1, *active.x.shape[2:])
    destination = _sample_window(state, window_size)
    source = _sample_window(state, window_size)
    delta = active.x - active.clean
    unused_energy = broadcast_per_sample((eps**2 - compute_norm(delta).square()).clamp_min(0)) / delta.shape[1]
    patch = _sample_pattern(state, len(active), window_size) + _normalize_per_channel(delta[destination])
    source_energy = delta[source].square().sum((2, 3), keepdim=True)
    delta[source] = 0
    destination_energy = delta[destination].square().sum((2, 3), keepdim=True)
    delta[destination] = _normalize_per_channel(patch) * (unused_energy + source_energy + destination_energy).sqrt()
    delta.mul_(broadcast_per_sample(eps / compute_norm(delta).clamp_min(1e-12)))
    return torch.arange(len(active), device=delta.device), delta.add_(active.clean).clamp_(0, 1)


def _normalize_per_channel(patch: Tensor) -> Tensor:
    return F.normalize(patch.flatten(-2), dim=-1).view_as(patch)


PROPOSAL_FUNCTIONS: dict[type, Callable[..., tuple[Tensor, Tensor]]] = {
    Linf: _propose_linf,
    L2: _propose_l2,
    L1: _propose_sparse,
    L0: _propose_sparse,
}
