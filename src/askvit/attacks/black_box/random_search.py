"""Score-based random search: the loop that keeps each proposal if it increases the margin loss."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.base import Access, Attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices

SCHEDULE_LENGTH = 10_000  # the number of queries for which the papers state their schedules


@dataclass(frozen=True, kw_only=True)
class RandomSearch(Attack):
    """A subclass implements `make_start` and `propose_candidates`."""

    queries: int = 5000
    required_access = Access.SCORES
    supports_targets = True
    full_precision = True  # a small proposal changes the logits by less than bf16 resolves

    @abstractmethod
    def make_start(self, state: AttackState, clean: Tensor) -> Tensor:
        """Return the initial iterates (N, C, H, W)."""

    @abstractmethod
    def propose_candidates(self, state: AttackState, active: ActiveSet, step_index: int) -> tuple[Tensor, Tensor]:
        """Return the indices (K,) in `active` of the images to query, and their candidates (K, C, H, W)."""

    def run(self, state: AttackState) -> None:
        active = state.start()
        active.x = self.make_start(state, active.clean)
        self.run_from_start(state, active)

    def run_from_start(self, state: AttackState, active: ActiveSet) -> None:
        """Search from `active.x`. The images that remain in `active` have their best margin in `active.loss`."""
        loss = state.orient_loss(losses.margin)
        logits = state.query(active.rows, active.x)
        active.loss = loss(logits, active.goal)
        state.remove_verified(active, active.x, state.succeeds(logits, active.goal))
        for step_index in range(self.queries - 1):
            if not active:
                return
            indices, candidates = self.propose_candidates(state, active, step_index)
            if not len(indices):
                continue
            logits = state.query(active.rows[indices], candidates)
            goals = active.goal[indices]
            candidate_losses = loss(logits, goals)
            is_successful = state.succeeds(logits, goals)
            accepted_indices = mask_to_indices((candidate_losses > active.loss[indices]) | is_successful)
            active.x[indices[accepted_indices]] = candidates[accepted_indices]
            active.loss[indices[accepted_indices]] = candidate_losses[accepted_indices]
            success_mask = torch.zeros_like(active.goal, dtype=torch.bool).index_put((indices,), is_successful)
            state.remove_verified(active, active.x, success_mask)
        state.finish(active.rows, active.x)
