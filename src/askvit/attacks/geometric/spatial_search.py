"""The spatial verdict: the conventional grid in full, then a random search between its points. It uses no gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.geometric.candidates import (
    gather_candidates,
    get_admitted_rows,
    iterate_pending_pairs,
    submit_candidates,
    use_full_precision_search,
)
from askvit.attacks.state import AttackState
from askvit.threat_models.spatial import Spatial

MIN_ANGLE_COUNT = 31
MAX_ANGLE_STEP = 2  # degrees
SHIFT_COUNT = 5  # along each axis
COARSE_ANGLE_STRIDE = 5  # every fifth angle is tried first
# The most integer shifts in each direction that are tried at an angle of 0, with and without rotations in the budget.
MAX_INTEGER_SHIFT_COUNT = 4
MAX_INTEGER_SHIFT_COUNT_UNROTATED = 24
PARENT_COUNT = 4
# Stored keys of `broken_by`.
GRID_STAGE = "grid search"
REFINEMENT_STAGE = "search between grid points"


@dataclass(frozen=True)
class RefinementRound:
    max_gap: float  # for admission, relative to the search's progress on the image
    radius: float  # of the box around each parent, relative to the limits
    sample_count: int  # for each parent


REFINEMENT_ROUNDS = (
    RefinementRound(1.0, 0.5, 12),
    RefinementRound(0.5, 0.25, 12),
    RefinementRound(0.25, 0.5, 24),
    RefinementRound(0.15, 0.12, 12),
    RefinementRound(0.08, 0.05, 12),
    RefinementRound(0.04, 0.02, 12),
)


def make_grid(threat: Spatial) -> Tensor:
    """Return the parameters (K, 3) of the grid: coarse angles first, and within them the largest changes first."""
    angle_count = max(MIN_ANGLE_COUNT, 2 * math.ceil(threat.max_degrees / MAX_ANGLE_STEP) + 1)
    angles = torch.arange(angle_count) / (angle_count // 2) - 1
    shifts = torch.linspace(-1, 1, SHIFT_COUNT)
    grid = torch.cartesian_prod(angles, shifts, shifts)
    is_coarse = torch.isin(grid[:, 0].abs(), angles[::COARSE_ANGLE_STRIDE].abs())
    priorities = 4 * is_coarse + grid.abs().sum(1)
    grid = grid[priorities.argsort(descending=True, stable=True)] * threat.get_limits(grid)
    points = [*grid.tolist(), *_make_integer_shifts(threat).tolist()]
    return torch.tensor(list(dict.fromkeys(map(tuple, points))))  # a limit of 0 makes duplicates


def _make_integer_shifts(threat: Spatial) -> Tensor:
    """Return shifts (K, 3) by whole pixels, which do not blur the image and to which strided layers are sensitive."""
    max_count = MAX_INTEGER_SHIFT_COUNT if threat.max_degrees else MAX_INTEGER_SHIFT_COUNT_UNROTATED
    limit = math.ceil(threat.max_shift)
    shifts = torch.linspace(-limit, limit, 2 * min(limit, max_count) + 1).round()
    shifts = shifts.clamp(-threat.max_shift, threat.max_shift)
    return torch.cartesian_prod(torch.zeros(1), shifts, shifts)


def run_spatial_search(state: AttackState[Spatial]) -> None:
    rows = torch.arange(len(state.images), device=state.images.device)
    clean_margins = losses.margin(state.search_model.compute_logits(state.images), state.labels)
    with state.record_stage(GRID_STAGE):
        grid = make_grid(state.threat).to(state.images).expand(len(rows), -1, -1)
        parents, margins = _select_parents(grid, _compute_margins(state, rows, grid))

    with state.record_stage(REFINEMENT_STAGE):
        if state.search_model.bf16:
            use_full_precision_search(state)
            parents, margins = _select_parents(parents, _compute_margins(state, rows, parents))
        for refinement_round in REFINEMENT_ROUNDS:
            rows = get_admitted_rows(state, clean_margins, margins[:, 0], refinement_round.max_gap)
            samples = _sample_around(state, parents[rows], refinement_round)
            parents[rows], margins[rows] = _select_parents(
                torch.cat([samples, parents[rows]], 1),  # on a tie, as with labels alone, the search moves on
                torch.cat([_compute_margins(state, rows, samples), margins[rows]], 1),
            )
        rows = state.start().rows
        state.finish(rows, parents[rows, 0])


def _compute_margins(state: AttackState[Spatial], rows: Tensor, parameters: Tensor) -> Tensor:
    """Return the margins (N, K) of `parameters` (N, K, 3), and submit the misclassified ones."""
    margins = parameters.new_full(parameters.shape[:2], -torch.inf)
    for pairs in iterate_pending_pairs(state, rows, parameters.shape[1]):
        pair_rows = rows[pairs[0]]
        images = state.threat.render_images(parameters[pairs], state.images[pair_rows])
        margins[pairs] = submit_candidates(state, pair_rows, parameters[pairs], state.query(pair_rows, images))
    return margins


def _select_parents(parameters: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `PARENT_COUNT` best of `parameters` (N, K, 3) in descending order, and their margins."""
    margins, indices = margins.sort(descending=True, stable=True)
    return gather_candidates(parameters, indices[:, :PARENT_COUNT]), margins[:, :PARENT_COUNT]


def _sample_around(state: AttackState[Spatial], parents: Tensor, refinement_round: RefinementRound) -> Tensor:
    """Return samples near `parents` (N, K, 3). Clamping puts many on the limits, where most worst cases lie."""
    limits = state.threat.get_limits(parents)
    samples = parents.repeat(1, refinement_round.sample_count, 1)
    offsets = torch.empty_like(samples).uniform_(-1, 1, generator=state.generator)
    return (samples + offsets * limits * refinement_round.radius).clamp(-limits, limits)
