"""The verdict under an Lp threat model."""

from askvit.attacks.black_box.square import Square
from askvit.attacks.gradient.gradient_check import check_gradients
from askvit.attacks.suites.definition import VerdictDefinition, register_verdict
from askvit.attacks.suites.escalation import run_escalation
from askvit.attacks.suites.gradient_search import run_lp_search
from askvit.threat_models.lp import LpThreatModel

register_verdict(
    LpThreatModel,
    VerdictDefinition(
        search=run_lp_search, gradient_free_search=Square().run, check=check_gradients, escalation=run_escalation
    ),
)
