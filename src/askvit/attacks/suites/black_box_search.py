"""The verdict for a function without gradients, under a threat model whose own search needs them."""

from typing import Any

from askvit.attacks.black_box.cgba import CGBA, BoundarySearch
from askvit.attacks.black_box.rays import RayS
from askvit.attacks.black_box.square import Square
from askvit.attacks.black_box.surrogate_start import make_surrogate_examples
from askvit.attacks.query_limit import stop_at_query_limit
from askvit.attacks.state import AttackState
from askvit.attacks.suites.definition import Search
from askvit.threat_models.lp import L2, Linf

BLACK_BOX_STAGE = "black-box search"  # a stored key of `broken_by`
LABEL_ONLY_THREAT_MODELS = (Linf, L2)  # these have a label-only attack, and can start from a surrogate's examples


def run_black_box_search(state: AttackState[Any], gradient_free_search: Search) -> None:
    """Run the search that suits the function's outputs, or else the threat model's `gradient_free_search`."""
    with state.record_stage(BLACK_BOX_STAGE), stop_at_query_limit(state):
        if isinstance(state.threat, L2):  # Square's L2 proposals are weaker, although they use the scores
            BoundarySearch(state, CGBA(), stop_within_eps=True).run()
        elif not isinstance(state.threat, Linf):
            gradient_free_search(state)
        elif state.reference_model.returns_labels:
            RayS().run(state)
        else:
            _run_square(state)


def _run_square(state: AttackState) -> None:
    active = state.start()
    examples = make_surrogate_examples(state, active)
    square = Square()
    active.x = square.make_start(state, active.clean) if examples is None else examples
    square.run_from_start(state, active)
