"""The AutoAttack suites (Croce and Hein, 2020), for results that are comparable with published ones."""

from dataclasses import dataclass

from askvit.attacks.base import Attack
from askvit.attacks.black_box.square import Square
from askvit.attacks.gradient.apgd import APGD, APGDT
from askvit.attacks.gradient.fab import FAB
from askvit.attacks.registry import register_attack
from askvit.attacks.state import AttackState
from askvit.errors import require_choice
from askvit.threat_models.lp import L2, Linf

STAGES: dict[str, dict[str, Attack]] = {
    "standard": {"apgd": APGD(), "apgd-t": APGDT(), "fab": FAB(), "square": Square(queries=5000, rescale=False)},
    "rand": {"apgd": APGD(), "apgd-dlr": APGD(loss="dlr")},
}


@register_attack
@dataclass(frozen=True, kw_only=True)
class AutoAttack(Attack):
    """Each stage attacks the images that are still robust."""

    version: str = "standard"  # or "rand", for a stochastic model
    supported_threat_models = (Linf, L2)
    full_precision = True
    is_suite = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("version", self.version, STAGES)

    def run(self, state: AttackState) -> None:
        for name, stage in STAGES[self.version].items():
            with state.record_stage(name):
                if state.start():
                    stage.run(state)
