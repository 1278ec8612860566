"""On a GPU, every value that is copied to the host stalls the queue of kernels."""

import pytest
import torch
from helpers import Linear
from torch.utils._python_dispatch import TorchDispatchMode

from askvit.attacks import FGSM, PGD
from askvit.attacks.gradient.successive_halving import HalvingRound, SuccessiveHalvingSearch
from askvit.attacks.runner import AttackRunner
from askvit.classifiers.wrapping import wrap_classifier
from askvit.threat_models.lp import Linf

aten = torch.ops.aten


def is_synchronizing(operator, args):
    """Return whether a GPU would have to copy a value to the host: a scalar, or the size of a masked selection."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operator in (aten._local_scalar_dense.default, aten.nonzero.default)


class SyncCounter(TorchDispatchMode):
    sync_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.sync_count += is_synchronizing(operator, args)
        return operator(*args, **kwargs or {})


def run_pgd(state, step_count):
    PGD(steps=step_count).run(state)


def run_verdict_ascent(state, step_count):
    SuccessiveHalvingSearch(state).run_ascent(state.start().rows, 1 - state.labels, HalvingRound(1, step_count))


@pytest.mark.parametrize("run_search", [run_pgd, run_verdict_ascent])
def test_unsuccessful_attack_step_synchronizes_once(run_search):
    model = Linear(count=8)
    sync_counts = {}

    with wrap_classifier(model, model.images) as classifier:
        state = AttackRunner(classifier, Linf(1e-6)).make_state(FGSM(), *model.data, 0)
        for step_count in (2, 7):
            with SyncCounter() as counter:
                run_search(state, step_count)
            sync_counts[step_count] = counter.sync_count

    assert sync_counts[7] - sync_counts[2] == 5
