"""APGD (Croce and Hein, 2020): projected ascent with momentum, whose step size halves when the loss stalls."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.base import Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices
from askvit.errors import require_choice
from askvit.threat_models.lp import L2, Linf, broadcast_per_sample, normalize_per_sample

MIN_INCREASE_FRACTION = 0.75  # the step size halves unless more than this fraction of an interval increased the loss


def get_checkpoints(steps: int) -> dict[int, int]:
    """Map each iteration after which the step size may halve to the length of the interval that ends there."""
    interval = max(int(0.22 * steps), 1)
    interval_decrement = max(int(0.03 * steps), 1)
    min_interval = max(int(0.06 * steps), 1)
    checkpoints = {}
    iteration = interval
    while iteration <= steps:
        checkpoints[iteration] = interval
        interval = max(interval - interval_decrement, min_interval)
        iteration += interval
    return checkpoints


@register_attack
@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    """APGD on the cross-entropy loss, or on another of `LOSSES`."""

    steps: int = 100
    restarts: int = 1
    loss: str = "ce"
    supported_threat_models = (Linf, L2)
    supports_targets = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("loss", self.loss, losses.LOSSES)

    def run(self, state: AttackState) -> None:
        for _ in range(self.restarts):
            _run_apgd(state, state.start(), state.orient_loss(losses.LOSSES[self.loss]), self.steps)


@register_attack
@dataclass(frozen=True, kw_only=True)
class APGDT(Attack):
    """APGD on the targeted DLR loss, toward each of the top incorrect classes. Any misclassification is a success."""

    steps: int = 100
    targets: int = 9
    supported_threat_models = (Linf, L2)

    @property
    def name(self) -> str:
        return "apgd-t"

    def run(self, state: AttackState) -> None:
        for target_classes in state.rank_target_classes(self.targets).T:
            active = state.start()
            active.target_class = target_classes[active.rows]
            _run_apgd(state, active, losses.targeted_dlr, self.steps, ("target_class",))


def _run_apgd(
    state: AttackState, active: ActiveSet, loss: losses.Loss, steps: int, argument_names: tuple[str, ...] = ()
) -> None:
    """Run APGD once. `argument_names` are the attributes of `active` that `loss` takes after the goal."""
    if not active:
        return
    threat = state.threat
    checkpoints = get_checkpoints(steps)

    def evaluate_iterate() -> Tensor:
        """Update `active.gradient` and `active.loss`, and return the unverified successes."""
        arguments = [getattr(active, name) for name in argument_names]
        logits, active.gradient = state.gradient(active, active.x, loss, *arguments)
        active.loss = loss(logits, active.goal, *arguments)
        return state.succeeds(logits, active.goal)

    noise = threat.sample_perturbation(active.clean, state.generator)
    active.x = threat.project(active.clean + normalize_per_sample(noise, threat.order) * threat.eps, active.clean)
    active.previous_x = active.x
    is_successful = evaluate_iterate()
    active.best_x = active.x.clone()
    active.best_gradient = active.gradient.clone()
    active.best_loss = active.loss
    active.checkpoint_loss = active.loss
    active.step_size = torch.full_like(active.loss, 2 * threat.eps)
    active.increase_count = torch.zeros_like(active.goal)
    active.was_halved = torch.ones_like(is_successful)

    for iteration in range(1, steps + 1):
        state.check(active, active.x, is_successful)
        if not active:
            return
        next_x = threat.step(active.x, active.gradient, broadcast_per_sample(active.step_size), active.clean)
        if iteration > 1:
            # x + 0.75 (next_x - x) + 0.25 (x - previous_x)
            next_x.mul_(0.75).add_(active.x, alpha=0.5).sub_(active.previous_x, alpha=0.25)
            next_x = threat.project(next_x, active.clean)
        active.previous_x = active.x
        active.x = next_x
        previous_loss = active.loss
        is_successful = evaluate_iterate()
        active.increase_count = active.increase_count + (active.loss > previous_loss)
        is_improved = active.loss > active.best_loss
        active.best_loss = active.loss.where(is_improved, active.best_loss)
        _copy_rows(is_improved, (active.x, active.best_x), (active.gradient, active.best_gradient))

        if iteration in checkpoints:
            state.check(active, active.x, is_successful)  # before the reset to `best_x` discards a success
            _halve_stalled_step_sizes(active, checkpoints[iteration])
            is_successful = torch.zeros_like(active.was_halved)
    state.check(active, active.x, is_successful)
    state.finish(active.rows, active.best_x)


def _halve_stalled_step_sizes(active: ActiveSet, interval: int) -> None:
    """Halve the step size of each image whose loss oscillates or stalls, and reset it to its best iterate."""
    is_stalled = ~active.was_halved & (active.best_loss <= active.checkpoint_loss)
    active.was_halved = (active.increase_count <= MIN_INCREASE_FRACTION * interval) | is_stalled
    active.step_size = active.step_size.where(~active.was_halved, active.step_size / 2)
    _copy_rows(active.was_halved, (active.best_x, active.x), (active.best_gradient, active.gradient))
    active.increase_count = torch.zeros_like(active.goal)
    active.checkpoint_loss = active.best_loss


def _copy_rows(mask: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    indices = mask_to_indices(mask)
    for source, destination in pairs:
        destination.index_copy_(0, indices, source.index_select(0, indices))
