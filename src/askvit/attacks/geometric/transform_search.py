"""The verdict under a user's transform: the worst of its random draws."""

from askvit.attacks.state import AttackState
from askvit.threat_models.transform import Transform

STAGE = "transform"  # a stored key of `broken_by`


def run_transform_search(state: AttackState[Transform]) -> None:
    """Submit every draw to the verifier, since a function with a generator of its own cannot repeat one."""
    active = state.start()
    with state.record_stage(STAGE):
        for _ in range(state.threat.draw_count):
            state.finish(active.rows, state.threat.sample_parameters(active.clean, state.generator))
            active.remove(state.is_successful[active.rows])
