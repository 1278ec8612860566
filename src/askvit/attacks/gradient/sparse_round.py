"""A round of successive halving under L1 or L0, where an ascent has to choose which few values to change."""

from dataclasses import dataclass, replace

import torch

from askvit.attacks.gradient.ascent import AscentStep
from askvit.attacks.gradient.successive_halving import CoarseRound
from askvit.attacks.state import ActiveSet, AttackState
from askvit.threat_models.lp import LpThreatModel, normalize_per_sample

RELAXED_STEP_FRACTION = 0.7  # of the steps, over which eps decays to its nominal value


@dataclass(frozen=True)
class SparseRound(CoarseRound):
    """Starts at several times eps, and drops the least useful values as eps decays geometrically.

    The step size is a constant multiple of the current eps. Noise in the initial velocity makes each repetition take
    another path, even from the same start.
    """

    noise: float = 0.0  # the norm of the initial velocity, where that of a gradient is 1

    def make_schedule(self, threat: LpThreatModel) -> list[AscentStep]:
        schedule = []
        for step_index in range(self.steps):
            exponent = max(1 - step_index / (RELAXED_STEP_FRACTION * self.steps), 0)
            eps = threat.eps * (1 + self.relaxation) ** exponent
            schedule.append(AscentStep(replace(threat, eps=eps), self.initial_step_size * eps))
        return schedule

    def initialize_ascent(self, state: AttackState, active: ActiveSet) -> None:
        super().initialize_ascent(state, active)
        noise = torch.empty_like(active.clean).normal_(generator=state.generator)
        active.velocity = self.noise * normalize_per_sample(noise)
