"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016): steps to the nearest linearized decision boundary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks.base import Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import AttackState
from askvit.threat_models.lp import L2, Linf, broadcast_per_sample, compute_norm

MIN_STEP_SIZE = 1e-4


@register_attack
@dataclass(frozen=True, kw_only=True)
class DeepFool(Attack):
    """Considers the boundaries of the top `rivals` incorrect classes."""

    steps: int = 50
    rivals: int = 9
    overshoot: float = 0.02
    supported_threat_models = (Linf, L2)
    full_precision = True
    is_minimum_norm = True
    ignores_eps = True

    def run(self, state: AttackState) -> None:
        threat = state.threat
        active = state.start()
        active.target_classes = state.rank_target_classes(self.rivals)[active.rows]
        active.x = active.clean
        active.perturbation = torch.zeros_like(active.clean)
        for _ in range(self.steps):
            # `gradients` has the shape (N, rivals, C, H, W).
            logits, gradients = state.gradient(active, active.x, _compute_margins, active.target_classes)
            margins = _compute_margins(logits, active.goal, active.target_classes)
            distances = margins.abs() / compute_norm(gradients, threat.dual_order)
            min_distance, nearest_indices = distances.nan_to_num(torch.inf, torch.inf).min(1)
            direction = threat.get_ascent_direction(gradients[torch.arange(len(active)), nearest_indices])
            step_size = broadcast_per_sample(min_distance.nan_to_num(posinf=0) + MIN_STEP_SIZE)
            active.perturbation = active.perturbation + step_size * direction
            active.x = (active.clean + (1 + self.overshoot) * active.perturbation).clamp_(0, 1)

            # This forward pass saves each misclassified image one backward pass for every target class.
            is_misclassified = state.succeeds(state.search_model.compute_logits(active.x), active.goal)
            state.finish_nearest(active.rows[is_misclassified], active.x[is_misclassified])
            active.remove(state.distance[active.rows].isfinite() | min_distance.isinf())
            if not active:
                return


def _compute_margins(logits: Tensor, labels: Tensor, target_classes: Tensor) -> Tensor:
    """Return the logits of `target_classes` (N, K) minus the label's."""
    return logits.gather(1, target_classes) - logits.gather(1, labels[:, None])
