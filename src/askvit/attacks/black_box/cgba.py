"""CGBA (Reza, Rahmati, Wu and Dai, 2023): a label-only L2 attack that follows the decision boundary."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks.base import Access, Attack
from askvit.attacks.black_box.surrogate_start import SURROGATE_SCALES, make_surrogate_examples
from askvit.attacks.query_limit import reserve_queries
from askvit.attacks.registry import register_attack
from askvit.attacks.state import BOUNDARY_SCALES, ActiveSet, AttackState, mask_to_indices
from askvit.classifiers.counting import QueryLimitError
from askvit.threat_models.lp import L2, broadcast_per_sample, compute_norm, normalize_per_sample

START_STEPS = 64
START_SHRINK_FACTOR = 0.8
START_BISECTION_STEPS = 7

PROBE_RADIUS = 0.25  # relative to the perturbation, and so large enough to survive rounding to 8 bits
PROBE_CENTER_RATE = 0.05  # relative to `max_angle`
# Probes hold the DCT frequencies up to a cutoff, which is FREQUENCY_CUTOFF at 1,000 queries and grows with them.
FREQUENCY_CUTOFF = 7
CUTOFF_EXPONENT = 0.7
MIN_FREQUENCY_CUTOFF = 2.25
LUMINANCE_WEIGHT = 0.7  # of the noise that the channels share

ANGLE_BISECTION_STEPS = 4
MAX_ANGLE = 1.2  # radians
CONVERGED_ANGLE = 0.01


@register_attack
@dataclass(frozen=True, kw_only=True)
class CGBA(Attack):
    """Each iteration estimates the boundary's normal from `probes` labels, and rotates the perturbation toward it.

    The rotation follows the semicircle between the clean image and the iterate, on which every point is nearer.
    """

    queries: int = 10_000
    probes: int = 30
    required_access = Access.LABELS
    supported_threat_models = (L2,)
    full_precision = True
    is_minimum_norm = True
    ignores_eps = True
    direct_only = True

    def run(self, state: AttackState) -> None:
        BoundarySearch(state, self, stop_within_eps=False).run()


class BoundarySearch:
    """The state of `CGBA`. All images make their queries in lockstep, and restart once all have converged.

    Attributes:
        stop_within_eps: Whether an image is removed at its first example within eps, and its distance is not recorded.
        active: Its `delta` is the smallest misclassified perturbation, and `distance` its norm or infinity.
        query_count: The number of queries that each remaining image has been allowed.
    """

    def __init__(self, state: AttackState, attack: CGBA, stop_within_eps: bool) -> None:
        self.state = state
        self.attack = attack
        self.stop_within_eps = stop_within_eps
        self.active = state.start()
        self.query_count = 0
        self.row_basis, self.column_basis = (_make_dct_basis(size).to(state.images) for size in state.images.shape[2:])

    def run(self) -> None:
        while self._has_queries(1):
            try:
                with reserve_queries(self.state, len(BOUNDARY_SCALES) * len(self.active)):
                    self._search_from_start()
            except QueryLimitError:
                self._submit_iterates()
                raise
            self._submit_iterates()

    def _search_from_start(self) -> None:
        active = self.active
        active.delta = torch.zeros_like(active.clean)
        active.distance = active.clean.new_full((len(active),), torch.inf)
        active.max_angle = torch.full_like(active.distance, MAX_ANGLE)
        active.probe_center = torch.ones_like(active.distance)
        if not self.query_count:
            self._start_from_surrogate()
        self._start_from_random_directions()
        iteration_cost = self.attack.probes + ANGLE_BISECTION_STEPS
        while (active.max_angle[active.distance.isfinite()] > CONVERGED_ANGLE).any():
            if not self._has_queries(iteration_cost):
                self.query_count = self.attack.queries
                return
            self._rotate_perturbations(self._estimate_tangents())
            self._remove_broken_images()

    def _start_from_surrogate(self) -> None:
        active = self.active
        examples = make_surrogate_examples(self.state, active)
        if examples is None:
            return
        active.surrogate_delta = examples - active.clean
        for scale in SURROGATE_SCALES:
            self._try_perturbations(scale * active.surrogate_delta)
            self._remove_broken_images()
        del active.surrogate_delta

    def _start_from_random_directions(self) -> None:
        """Start from another image, replace it by any smooth direction that is shorter, and bisect the length."""
        state = self.state
        active = self.active
        priorities = torch.rand(len(state.images), generator=state.generator, device=state.images.device)
        other_rows = (priorities + (state.labels != active.goal[:, None])).argmax(1)
        is_shrinking = self._try_perturbations(state.images[other_rows] - active.clean)
        max_distance = math.sqrt(state.images[0].numel())
        for direction in self._sample_directions(START_STEPS):
            random_delta = broadcast_per_sample(active.distance.clamp_max(max_distance)) * direction
            delta = active.delta.where(broadcast_per_sample(is_shrinking), random_delta)
            is_shrinking = self._try_perturbations(START_SHRINK_FACTOR * delta)
        for step_index in range(START_BISECTION_STEPS):
            self._try_perturbations((1 - 0.5 ** (step_index + 2)) * active.delta)
        self._remove_broken_images()

    def _estimate_tangents(self) -> Tensor:
        """Return the estimated boundary normals (N, C, H, W), orthogonal to `delta` and with its norm."""
        state = self.state
        active = self.active
        directions = self._sample_directions(self.attack.probes)
        units = normalize_per_sample(active.delta)
        lengths = compute_norm(active.delta)
        outcomes = []
        for chunk in directions.split(max(state.search_model.batch_size // len(active), 1)):
            # Each probe is orthogonal to `delta`. `probes` has the shape (chunk, N, C, H, W).
            radial_scales = active.probe_center - PROBE_RADIUS * chunk.flatten(1) @ units.flatten(1).T
            probes = active.clean.addcmul(radial_scales[..., None, None, None], active.delta)
            probes.addcmul_(broadcast_per_sample(PROBE_RADIUS * lengths), chunk[:, None]).clamp_(0, 1)
            logits = state.query(active.rows.repeat(len(chunk)), probes.flatten(0, 1))
            outcomes.append(state.succeeds(logits, active.goal.repeat(len(chunk))).view(len(chunk), -1))
        self.query_count += len(directions)

        is_misclassified = torch.cat(outcomes).to(directions)
        misclassified_fractions = is_misclassified.mean(0)
        # Curvature and clipping bias the probes to one side of the boundary, where they carry no information.
        active.probe_center += PROBE_CENTER_RATE * active.max_angle * (0.5 - misclassified_fractions)
        normals = torch.tensordot((is_misclassified - misclassified_fractions).T, directions, dims=1)
        tangents = normals - (normals * units).sum((1, 2, 3), keepdim=True) * units
        return normalize_per_sample(tangents) * broadcast_per_sample(lengths)

    def _rotate_perturbations(self, tangents: Tensor) -> None:
        """Bisect the angle on the semicircle from `delta` toward `tangents`, and adapt the range of the next search."""
        active = self.active
        initial_delta = active.delta.clone()
        angles = torch.zeros_like(active.max_angle)
        for step_index in range(ANGLE_BISECTION_STEPS):
            trial_angles = angles + active.max_angle / 2 ** (step_index + 1)
            cosines = broadcast_per_sample(trial_angles.cos())
            sines = broadcast_per_sample(trial_angles.sin())
            is_accepted = self._try_perturbations(cosines * (cosines * initial_delta + sines * tangents))
            angles = trial_angles.where(is_accepted, angles)
        active.max_angle = (0.6 * active.max_angle + angles).clamp_(CONVERGED_ANGLE / 2, MAX_ANGLE)

    def _try_perturbations(self, delta: Tensor) -> Tensor:
        """Query the perturbations `delta` that are shorter than the best, and return which are misclassified (N,)."""
        active = self.active
        is_accepted = torch.zeros_like(active.goal, dtype=torch.bool)
        if not self._has_queries(1):
            return is_accepted
        self.query_count += 1
        candidates = (active.clean + delta).clamp_(0, 1)
        delta = candidates - active.clean
        distance = compute_norm(delta)
        indices = mask_to_indices((distance > 0) & (distance < active.distance))
        if len(indices):
            logits = self.state.query(active.rows[indices], candidates[indices])
            indices = indices[self.state.succeeds(logits, active.goal[indices])]
        active.delta[indices] = delta[indices]
        active.distance[indices] = distance[indices]
        return is_accepted.index_fill_(0, indices, True)

    def _sample_directions(self, count: int) -> Tensor:
        """Return smooth random directions (count, C, H, W) with norm 1. All images share them."""
        images = self.state.images
        channel_count, height, width = images.shape[1:]
        noise = images.new_empty(count, channel_count + 1, height, width).normal_(generator=self.state.generator)
        coefficients = noise[:, 1:] + LUMINANCE_WEIGHT * noise[:, :1]
        frequencies = torch.hypot(torch.arange(height).to(images)[:, None], torch.arange(width).to(images))
        cutoff = max(FREQUENCY_CUTOFF * (self.query_count / 1000) ** CUTOFF_EXPONENT, MIN_FREQUENCY_CUTOFF)
        coefficients /= 1 + (frequencies / cutoff) ** 3
        return normalize_per_sample(self.row_basis.T @ coefficients @ self.column_basis)

    def _has_queries(self, query_count: int) -> bool:
        return bool(self.active) and self.query_count + query_count <= self.attack.queries

    def _remove_broken_images(self) -> None:
        if self.stop_within_eps:
            self.state.remove_verified(
                self.active, _get_iterates(self.active), self.active.distance <= self.state.threat.eps
            )

    def _submit_iterates(self) -> None:
        found = self.active.select(self.active.distance.isfinite())
        if self.stop_within_eps:
            self.state.finish(found.rows, self.state.threat.project(_get_iterates(found), found.clean))
        else:
            self.state.finish_nearest(found.rows, _get_iterates(found))


def _get_iterates(active: ActiveSet) -> Tensor:
    return (active.clean + active.delta).clamp_(0, 1)


def _make_dct_basis(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix (size, size), with one frequency in each row."""
    indices = torch.arange(size)
    basis = torch.cos(math.pi * indices[:, None] * (indices + 0.5) / size)
    return basis / basis.norm(dim=1, keepdim=True)
