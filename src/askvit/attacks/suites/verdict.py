"""The default suite."""

from dataclasses import dataclass
from typing import Any

from askvit.attacks.base import Access, Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import AttackState
from askvit.attacks.suites.black_box_search import run_black_box_search
from askvit.attacks.suites.definition import get_verdict_definition
from askvit.classifiers.function import is_black_box
from askvit.threat_models.base import ThreatModel


@register_attack
@dataclass(frozen=True, kw_only=True)
class Verdict(Attack):
    """The threat model's own search, followed by the checks for gradient masking. It has no settings."""

    required_access = Access.LABELS
    supported_threat_models = (ThreatModel,)
    direct_only = True
    is_suite = True

    def run(self, state: AttackState[Any]) -> None:
        definition = get_verdict_definition(state.threat)
        if definition.gradient_free_search and is_black_box(state.reference_model.module):
            run_black_box_search(state, definition.gradient_free_search)
        else:
            definition.search(state)
