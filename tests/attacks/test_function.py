from pathlib import Path

import pytest
import torch
from helpers import Linear, make_cnn

import askvit
from askvit import InputError

PLUGIN_SOURCE = """
import torch

def run_fgsm(model, images, labels, threat):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(-model(images), 1 - labels).backward()
    return (images + threat.eps * images.grad.sign()).clamp(0, 1)
"""


def test_plugin_function_attacks_frozen_copy_of_model():
    Path("plugin.py").write_text(PLUGIN_SOURCE)
    model = Linear(count=30)
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(model, model.data, eps=eps, attacks="plugin.py:run_fgsm")

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)
    assert model.weight.grad is None


@pytest.mark.parametrize(
    "perturb", [lambda x: 1 - x, lambda x: x * torch.nan, lambda x: x - 0.01], ids=["distance", "nan", "range"]
)
def test_infeasible_candidates_are_rejected(perturb):
    model = Linear(count=20)
    model.images[:, 0, 0, 0] = 0
    data = (model.images, model(model.images).argmax(1))

    result = askvit.evaluate(model, data, eps=0.02, attacks=lambda model, images, labels, threat: perturb(images))

    assert result.robust.all()
    assert "20 examples outside" in result.warnings[0]


@pytest.mark.parametrize(("return_value", "message"), [(None, "got NoneType"), (torch.zeros(2), r"got \(2,\)")])
def test_invalid_return_value_is_rejected(return_value, message):
    model = Linear(count=4)

    with pytest.raises(InputError, match=message):
        askvit.evaluate(model, model.data, eps=0.02, attacks=lambda *arguments: return_value)


def test_training_flags_are_restored_after_exception():
    model, data = make_cnn()
    model.train()[1].eval()
    expected_flags = [module.training for module in model.modules()]

    with pytest.raises(ZeroDivisionError):
        askvit.evaluate(model, data, eps=0.1, attacks=lambda *arguments: 1 / 0)

    assert [module.training for module in model.modules()] == expected_flags
