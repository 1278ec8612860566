"""The searches that make up the verdict under each threat model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from askvit.attacks.state import AttackState
from askvit.threat_models.base import ThreatModel

type Search = Callable[[AttackState[Any]], None]


@dataclass(frozen=True, kw_only=True)
class VerdictDefinition:
    """`search` runs on every image. `MaskingTest` decides on which images the others run, in full precision.

    Attributes:
        search: The main search. If it uses gradients, it sets `state.has_zero_gradient` where it gets none.
        gradient_free_search: For the images without a gradient. None means that `search` uses no gradients.
        check: Tests the gradients on a sample of the robust images, and counts as `gradient_check` does.
        escalation: The longer search that follows a failed check.
    """

    search: Search
    gradient_free_search: Search | None = None
    check: Search | None = None
    escalation: Search | None = None

    @property
    def uses_gradients(self) -> bool:
        return self.gradient_free_search is not None


VERDICTS: dict[type[ThreatModel], VerdictDefinition] = {}


def register_verdict(threat_class: type[ThreatModel], definition: VerdictDefinition) -> None:
    """Define the verdict of `threat_class`, and of each subclass that has none of its own."""
    VERDICTS[threat_class] = definition


def get_verdict_definition(threat: ThreatModel) -> VerdictDefinition:
    return next(VERDICTS[threat_class] for threat_class in type(threat).__mro__ if threat_class in VERDICTS)
