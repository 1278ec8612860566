"""The verdict's gradient search on a stochastic model.

There an image is not simply broken or robust: each further decrease of its mean margin makes more draws wrong. So every
ascent runs to its end, and the verifier keeps the one with the lowest margin.
"""

from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.gradient.ascent import accumulate_momentum, make_cosine_schedule, run_projected_ascent
from askvit.attacks.gradient.successive_halving import MOMENTUM
from askvit.attacks.state import AttackState

STEPS = 20
TARGET_COUNT = 3


def run_expectation_search(state: AttackState) -> None:
    _run_ascent(state, losses.log_odds_loss)
    if state.search_model.num_classes > 2:
        for target_classes in state.rank_target_classes(TARGET_COUNT).T:
            _run_ascent(state, losses.targeted_margin, target_classes)


def _run_ascent(state: AttackState, loss: losses.Loss, *loss_arguments: Tensor) -> None:
    """`loss_arguments` have one row for each image of `state`."""
    active = state.start()
    active.x = active.clean
    active.velocity = active.clean.new_zeros(active.clean.shape)
    active_arguments = [argument[active.rows] for argument in loss_arguments]

    def compute_direction(step_index: int) -> Tensor:
        _, gradient = state.gradient(active, active.x, loss, *active_arguments)
        active.velocity = accumulate_momentum(active.velocity, gradient, MOMENTUM)
        return active.velocity

    run_projected_ascent(active, make_cosine_schedule(state.threat, STEPS, initial_step_size=2), compute_direction)
    state.finish(active.rows, active.x)
