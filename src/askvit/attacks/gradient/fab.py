"""Targeted FAB (Croce and Hein, 2020): projection onto the linearized boundary, biased toward the clean image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.base import Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices
from askvit.threat_models.lp import L2, Linf, LpThreatModel, broadcast_per_sample, compute_norm

MAX_CLEAN_WEIGHT = 0.1  # the paper's alpha_max
OVERSHOOT = 1.05  # eta
BACKWARD_STEP = 0.9  # beta
MAX_NEWTON_ITERATIONS = 12


@register_attack
@dataclass(frozen=True, kw_only=True)
class FAB(Attack):
    """As in the original, an image that is broken within eps skips the remaining target classes."""

    steps: int = 100
    targets: int = 9
    supported_threat_models = (Linf, L2)
    full_precision = True
    is_minimum_norm = True

    def run(self, state: AttackState) -> None:
        for target_classes in state.rank_target_classes(self.targets).T:
            if active := state.start():
                self._minimize_distance(state, active, target_classes[active.rows])

    def _minimize_distance(self, state: AttackState, active: ActiveSet, target_classes: Tensor) -> None:
        threat = state.threat
        clean = active.clean
        x = clean
        best_x = clean.clone()
        best_distance = clean.new_full((len(active),), torch.inf)
        for _ in range(self.steps):
            logits, normal = state.gradient(active, x, losses.targeted_margin, target_classes)
            margin = losses.targeted_margin(logits, active.goal, target_classes)
            clean_margin = margin + _compute_inner_product(normal, clean - x)
            iterate_delta = project_onto_hyperplane(threat, x, normal, margin)
            clean_delta = project_onto_hyperplane(threat, clean, normal, clean_margin)
            iterate_norm = compute_norm(iterate_delta, threat.order).clamp_min(1e-8)
            clean_norm = compute_norm(clean_delta, threat.order).clamp_min(1e-8)
            clean_weight = (iterate_norm / (iterate_norm + clean_norm)).clamp_max(MAX_CLEAN_WEIGHT)
            x = x.add(iterate_delta, alpha=OVERSHOOT)
            x.lerp_(clean.add(clean_delta, alpha=OVERSHOOT), broadcast_per_sample(clean_weight)).clamp_(0, 1)

            is_misclassified = state.succeeds(state.search_model.compute_logits(x), active.goal)
            distance = threat.compute_distance(x, clean)
            nearer_indices = mask_to_indices(is_misclassified & (distance < best_distance))
            best_x[nearer_indices] = x[nearer_indices]
            best_distance[nearer_indices] = distance[nearer_indices]
            misclassified_indices = mask_to_indices(is_misclassified)
            x[misclassified_indices] = clean[misclassified_indices].lerp_(x[misclassified_indices], BACKWARD_STEP)
        has_example = best_distance.isfinite()
        state.finish_nearest(active.rows[has_example], best_x[has_example])


def project_onto_hyperplane(threat: LpThreatModel, x: Tensor, normal: Tensor, offset: Tensor) -> Tensor:
    """Return the smallest `delta` (N, C, H, W) with `<normal, delta> = -offset` and `x + delta` in [0, 1].

    `delta` is a multiple of the ascent direction, clipped to [0, 1]. The inner product is concave and piecewise linear
    in that multiple, so Newton's method from 0 converges from below in a few iterations, without sorting.
    """
    signs = normal.sign().mul_(broadcast_per_sample(-offset.sign()))
    max_magnitudes = (0.5 - x).mul_(signs).add_(0.5)
    weights = normal.abs()
    direction = threat.get_ascent_magnitudes(normal)
    pixel_slopes = weights * direction
    required_product = offset.abs()
    scale = (required_product / pixel_slopes.sum((1, 2, 3))).nan_to_num_(0, 0)
    for _ in range(MAX_NEWTON_ITERATIONS):
        magnitudes = torch.minimum(direction * broadcast_per_sample(scale), max_magnitudes)
        residual = required_product - _compute_inner_product(weights, magnitudes)
        slope = _compute_inner_product(pixel_slopes, (max_magnitudes - magnitudes).sign_())
        is_unconverged = (residual > 1e-4 * required_product) & (slope > 0)
        if not is_unconverged.any():
            break
        scale = scale + (residual / slope).where(is_unconverged, 0)
    return magnitudes.mul_(signs)


def _compute_inner_product(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2, 3))
