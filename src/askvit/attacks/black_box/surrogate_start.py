"""Starting points for a black-box search, from a surrogate model."""

from torch import Tensor

from askvit.attacks.gradient.pgd import PGD
from askvit.attacks.runner import AttackRunner
from askvit.attacks.state import ActiveSet, AttackState
from askvit.errors import InputError

SURROGATE_ATTACK = PGD(steps=20, loss="margin", random_start=False)
SURROGATE_SCALES = (1, 1.25, 1.5, 2, 3, 5, 10)  # of a surrogate's perturbation, tried until it is misclassified


def make_surrogate_examples(state: AttackState, active: ActiveSet) -> Tensor | None:
    """Return the examples (N, C, H, W) that PGD finds on `state.surrogate`, or None if there is none.

    Raises:
        InputError: If the surrogate is not differentiable.
    """
    if state.surrogate is None:
        return None
    if not state.surrogate.is_differentiable:
        raise InputError("The surrogate model that starts the search must be differentiable.")
    runner = AttackRunner(state.surrogate, state.threat)
    return runner.run(SURROGATE_ATTACK, active.clean, active.goal, index=0, stop_early=False).adversarial_images
