"""The short attacks of a validation."""

from dataclasses import dataclass

from askvit.attacks import FGSM, PGD
from askvit.attacks.base import Access, Attack
from askvit.attacks.gradient.successive_halving import CoarseRound, SuccessiveHalvingSearch
from askvit.attacks.state import AttackState
from askvit.attacks.suites.gradient_search import WARMUP_STEPS
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel

MARGIN_ROUND = CoarseRound(0.3, 5)


@dataclass(frozen=True, kw_only=True)
class MarginSearch(Attack):
    """The start of the verdict: an untargeted ascent, then one of the margin to each class that came close."""

    def run(self, state: AttackState) -> None:
        search = SuccessiveHalvingSearch(state)
        search.run_warmup(WARMUP_STEPS)
        search.run_round(MARGIN_ROUND)


@dataclass(frozen=True, kw_only=True)
class RandomSearch(Attack):
    """Tries `sample_count` random perturbations of each image."""

    sample_count: int = 10
    required_access = Access.SCORES
    supported_threat_models = (ThreatModel,)

    def run(self, state: AttackState[ThreatModel]) -> None:
        active = state.start()
        for _ in range(self.sample_count):
            if not active:
                return
            parameters = state.threat.sample_parameters(active.clean, state.generator)
            logits = state.query(active.rows, state.threat.render_images(parameters, active.clean))
            state.remove_verified(active, parameters, state.succeeds(logits, active.goal))


@dataclass(frozen=True)
class ValidationAttacks:
    """`search` gives the robust accuracy. A large gap to `one_step` is the sign of catastrophic overfitting."""

    name: str  # of `search`, as it follows "under" in a status line
    search: Attack
    one_step: Attack | None = None


LEGACY_ATTACKS = ValidationAttacks("PGD-10", PGD(steps=10), FGSM())  # for a run that askvit 0.4.2 started


def select_validation_attacks(threat: ThreatModel) -> ValidationAttacks:
    if isinstance(threat, LpThreatModel):
        return ValidationAttacks("a margin search", MarginSearch(), FGSM())
    return ValidationAttacks(f"{RandomSearch.sample_count} random samples", RandomSearch())
