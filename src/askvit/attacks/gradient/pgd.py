"""FGSM, BIM, PGD, DI²-FGSM and M-DI²-FGSM: configurations of projected gradient ascent."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from askvit.attacks.base import Attack
from askvit.attacks.gradient.ascent import AscentStep, accumulate_momentum, run_projected_ascent
from askvit.attacks.losses import LOSSES
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, mask_to_indices
from askvit.errors import require_choice

# The diverse-input transform. The original upscales 299 pixels to at most 330, which a ViT does not accept, so this one
# downscales by the same ratio. Both pad with mid-gray.
MIN_SCALE = 299 / 330
PADDING_VALUE = 0.5


@register_attack
@dataclass(frozen=True, kw_only=True)
class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018)."""

    steps: int = 20
    step_size: float | None = None  # in pixel units
    restarts: int = 1
    loss: str = "ce"
    random_start: bool = True
    momentum: float = 0.0
    diversity: float = 0.0  # the probability, for each image and step, of a random resize and translation
    supports_targets = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("loss", self.loss, LOSSES)

    def get_default_step_size(self, eps: float) -> float:
        """Return the conventional 2/255 at eps=8/255, or more if `steps` steps could not traverse the ball."""
        return eps * max(0.25, 2.5 / self.steps)

    def run(self, state: AttackState) -> None:
        threat = state.threat
        step_size = self.step_size or self.get_default_step_size(threat.eps)
        schedule = [AscentStep(threat, step_size)] * self.steps
        for _ in range(self.restarts):
            active = state.start()
            active.x = active.clean
            if self.random_start:
                active.x = threat.sample_parameters(active.clean, state.generator)
            if self.momentum:
                active.velocity = torch.zeros_like(active.x)
            run_projected_ascent(active, schedule, partial(self._compute_direction, state, active))
            state.finish(active.rows, active.x)

    def _compute_direction(self, state: AttackState, active: ActiveSet, step_index: int) -> Tensor:
        is_successful, active.gradient = self._compute_gradient(state, active)
        state.check(active, active.x, is_successful)
        if not self.momentum:
            return active.gradient
        active.velocity = accumulate_momentum(active.velocity, active.gradient, self.momentum, order=1)
        return active.velocity

    def _compute_gradient(self, state: AttackState, active: ActiveSet) -> tuple[Tensor, Tensor]:
        """Return the unverified successes (N,), and the gradient (N, C, H, W) through the diverse-input transform."""
        loss = state.orient_loss(LOSSES[self.loss])
        if not self.diversity:
            logits, gradient = state.gradient(active, active.x, loss)
            return state.succeeds(logits, active.goal), gradient

        samples = torch.rand(4, len(active), generator=state.generator, device=active.x.device, dtype=active.x.dtype)
        indices = mask_to_indices(samples[0] < self.diversity)
        scales = 1 - (1 - MIN_SCALE) * samples[1, indices]
        height, width = active.x.shape[2:]
        vertical_resize = _make_resize_matrices(height, scales, samples[2, indices])
        horizontal_resize = _make_resize_matrices(width, scales, samples[3, indices])
        transformed = vertical_resize @ (active.x[indices] - PADDING_VALUE) @ horizontal_resize.mT + PADDING_VALUE
        logits, gradient = state.gradient(active, active.x.index_put((indices,), transformed), loss)
        gradient[indices] = vertical_resize.mT @ gradient[indices] @ horizontal_resize
        return state.succeeds(logits, active.goal).index_fill_(0, indices, False), gradient


def _make_resize_matrices(size: int, scales: Tensor, relative_offsets: Tensor) -> Tensor:
    """Return matrices (N, 1, size, size) that downscale an axis by nearest neighbor and translate it."""
    scaled_sizes = (scales * size).round()[:, None]
    offsets = (relative_offsets[:, None] * (size - scaled_sizes + 1)).floor()
    positions = torch.arange(size, device=scales.device)
    source_positions = ((positions - offsets + 0.5) * size / scaled_sizes).floor()
    return (source_positions[:, :, None] == positions).to(scales.dtype)[:, None]


@register_attack
@dataclass(frozen=True, kw_only=True)
class BIM(PGD):
    """The basic iterative method (Kurakin et al., 2017): PGD without a random start."""

    steps: int = 10
    random_start: bool = False

    def get_default_step_size(self, eps: float) -> float:
        """Return 1/255 at the conventional steps=10 and eps=8/255, and at steps=20 and eps=16/255."""
        return 1.25 * eps / self.steps


@register_attack
@dataclass(frozen=True, kw_only=True)
class FGSM(BIM):
    """The fast gradient sign method (Goodfellow et al., 2015): one step of size eps."""

    steps: int = 1

    def get_default_step_size(self, eps: float) -> float:
        return eps


@register_attack
@dataclass(frozen=True, kw_only=True)
class DI2FGSM(BIM):
    """BIM with diverse inputs (Xie et al., 2019)."""

    steps: int = 20
    diversity: float = 0.5


@register_attack
@dataclass(frozen=True, kw_only=True)
class MDI2FGSM(DI2FGSM):
    """BIM with diverse inputs and momentum (Xie et al., 2019)."""

    momentum: float = 1.0
