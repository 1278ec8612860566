import copy

import pytest
import torch
from torch import nn

from askvit.training.optimizer import Optimizer


def orthogonalize_singular_values(values):
    """The Newton-Schulz iteration of Muon acts on each normalized singular value as this quintic polynomial."""
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return values


@pytest.mark.parametrize(("name", "reference_class"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam)])
def test_adam_variants_match_torch(name, reference_class):
    layer = nn.Linear(40, 40, bias=False)
    reference_layer = copy.deepcopy(layer)
    optimizer = Optimizer(layer, 2, name, weight_decay=0.05, bf16=False)
    reference_optimizer = reference_class(reference_layer.parameters(), 0.01, weight_decay=0.05)

    for gradient in torch.randn(3, 40, 40):
        layer.weight.grad = gradient
        reference_layer.weight.grad = gradient.clone()
        optimizer.step(0.01)
        reference_optimizer.step()

    torch.testing.assert_close(layer.weight, reference_layer.weight)


@pytest.mark.parametrize(
    ("layer", "long_edge"),
    [(nn.Linear(48, 32, bias=False), 48), (nn.Linear(32, 64, bias=False), 64), (nn.Conv2d(4, 32, 3, bias=False), 36)],
    ids=["wide", "tall", "convolution"],
)
def test_muon_matches_singular_value_decomposition(layer, long_edge):
    optimizer = Optimizer(layer, 2, "muon", weight_decay=0.5, bf16=False)
    expected = layer.weight.detach().double().flatten(1)
    momentum = torch.zeros_like(expected)

    for gradient in torch.randn(3, *layer.weight.shape, generator=torch.Generator().manual_seed(0)):
        layer.weight.grad = gradient.clone()
        optimizer.step(0.1)

        momentum = 0.9 * momentum + gradient.flatten(1)
        left, singular_values, right = torch.linalg.svd(gradient.flatten(1) + 0.9 * momentum, full_matrices=False)
        update = left * orthogonalize_singular_values(singular_values) @ right
        expected = (1 - 0.1 * 0.5) * expected - 0.1 * 0.2 * long_edge**0.5 * update

    torch.testing.assert_close(layer.weight.double().flatten(1), expected, atol=1e-5, rtol=0)


def test_muon_leaves_head_narrow_weights_and_biases_to_adamw():
    module = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 40))
    optimizer = Optimizer(module, 40, "muon", weight_decay=0, bf16=False)
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
        parameter.grad = torch.ones_like(parameter)

    optimizer.step(0.3)

    # The first step of Adam moves each value by its learning rate, which is two thirds of Muon's.
    muon_names = [name for name, value in module.named_parameters() if not value.allclose(torch.tensor(-0.2))]
    assert muon_names == ["1.weight"]
