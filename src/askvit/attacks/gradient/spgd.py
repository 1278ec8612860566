"""Sparse-PGD (Zhong, Huang and Liu, 2024): ascends dense colors, and the scores that select which pixels take them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.base import Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import AttackState, mask_to_indices
from askvit.threat_models.lp import broadcast_per_sample, normalize_per_sample
from askvit.threat_models.sparse import L0

COLOR_STEP_SIZE = 0.25
SCORE_STEP_SIZE = 0.25  # the root mean square of a step
MAX_UNCHANGED_STEPS = 3  # of the mask, after which the scores are sampled again
MARGIN_LOSS_THRESHOLD = -0.5  # above this margin loss, it replaces cross-entropy


@register_attack
@dataclass(frozen=True, kw_only=True)
class SPGD(Attack):
    """The mask has the `eps` pixels of highest score. Its gradient passes straight through to the scores' sigmoid."""

    steps: int = 10_000
    projected: bool = False  # update only the colors inside the mask, instead of all in proportion to their scores
    supported_threat_models = (L0,)
    supports_targets = True

    def run(self, state: AttackState[L0]) -> None:
        threat = state.threat
        loss = state.orient_loss(_compute_loss)
        active = state.start()
        noise = torch.empty_like(active.clean).uniform_(-1, 1, generator=state.generator)
        active.colors = noise.add_(active.clean).clamp_(0, 1)
        active.scores = _sample_scores(state, len(active))
        active.mask = threat.select_pixels(active.scores)
        active.unchanged_count = torch.zeros_like(active.goal)
        active.best_x = active.clean
        active.best_loss = active.clean.new_full((len(active),), -torch.inf)
        score_step_size = SCORE_STEP_SIZE * math.sqrt(active.clean.shape[2:].numel())
        for _ in range(self.steps):
            x = active.colors.where(active.mask, active.clean)
            logits, active.gradient = state.gradient(active, x, loss)
            margins = state.orient_loss(losses.margin)(logits, active.goal)
            active.best_x = x.where(broadcast_per_sample(margins > active.best_loss), active.best_x)
            active.best_loss = active.best_loss.fmax(margins)
            state.check(active, x, state.succeeds(logits, active.goal))
            if not active:
                return

            weights = active.scores.sigmoid()
            mask_gradient = (active.gradient * (active.colors - active.clean)).sum(1, keepdim=True)
            score_direction = normalize_per_sample(mask_gradient * weights * (1 - weights))
            color_direction = (active.gradient * (active.mask if self.projected else weights)).sign_()
            active.colors = active.colors.add(color_direction, alpha=COLOR_STEP_SIZE).clamp_(0, 1)
            active.scores = active.scores.add(score_direction, alpha=score_step_size)

            is_unchanged = (threat.select_pixels(active.scores) == active.mask).all((1, 2, 3))
            active.unchanged_count = (active.unchanged_count + 1) * is_unchanged
            stalled_indices = mask_to_indices(active.unchanged_count >= MAX_UNCHANGED_STEPS)
            active.scores[stalled_indices] = _sample_scores(state, len(stalled_indices))
            active.unchanged_count[stalled_indices] = 0
            active.mask = threat.select_pixels(active.scores)
        state.finish(active.rows, active.best_x)


def _sample_scores(state: AttackState[L0], image_count: int) -> Tensor:
    return state.images.new_empty(image_count, 1, *state.images.shape[2:]).normal_(generator=state.generator)


def _compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    margins = losses.margin(logits, labels)
    return margins.where(margins > MARGIN_LOSS_THRESHOLD, losses.log_odds_loss(logits, labels))
