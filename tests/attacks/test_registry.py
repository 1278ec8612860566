from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import Linear

import askvit
from askvit import InputError
from askvit.attacks import PGD, Attack, losses, registry


@dataclass(frozen=True, kw_only=True)
class MarginStep(Attack):
    scale: float = 0.5

    def run(self, state):
        active = state.start()
        _, active.gradient = state.gradient(active, active.clean, losses.margin)
        step_size = self.scale * state.threat.eps
        state.finish(active.rows, state.threat.step(active.clean, active.gradient, step_size, active.clean))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_registered_attack_runs_by_name(norm, monkeypatch):
    monkeypatch.setattr(registry, "ATTACKS", {})
    registry.register_attack(MarginStep)
    model = Linear(count=30)
    eps = model.get_median_eps(norm)

    result = askvit.evaluate(model, model.data, eps=eps, norm=norm, attacks="marginstep:scale=2")

    assert torch.equal(result.robust, model.compute_distances(norm) > eps)


@pytest.mark.parametrize("spec", [MarginStep, MarginStep(), [MarginStep()]], ids=["class", "instance", "list"])
def test_unregistered_attack_is_resolved(spec):
    assert registry.resolve_attacks(spec) == [MarginStep()]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pdg", "Did you mean pgd"),
        ("pgd:step=3", "Did you mean steps"),
        ("pgd:steps=0", "steps of pgd cannot be 0"),
        ("pgd:steps=2.5", "steps of pgd cannot be 2.5"),
        ("pgd:steps=true", "steps of pgd cannot be True"),
        ("pgd:random_start=2", "random_start of pgd cannot be 2"),
        ("pgd:step_size=-1", "step_size of pgd cannot be -1"),
        ("pgd:loss=x", "Unknown loss"),
        ([], "at least one attack"),
        (3, "got int"),
    ],
)
def test_invalid_spec_is_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        registry.resolve_attacks(spec)


@pytest.mark.parametrize("step_size", [float("nan"), float("inf")])
def test_non_finite_setting_is_rejected(step_size):
    with pytest.raises(InputError, match="step_size of pgd"):
        PGD(step_size=step_size)


@pytest.mark.parametrize("step_size", [1, 0.5, np.float64(0.5)], ids=repr)
def test_valid_setting_keeps_its_spelling(step_size):
    assert str(PGD(step_size=step_size)) == f"pgd:step_size={step_size}"
