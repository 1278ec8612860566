from dataclasses import replace

import torch
from helpers import Linear, make_cnn
from torch.nn import functional as F
from training_helpers import THREAT_MODEL, assert_identical, make_batch, make_trainer

from askvit.options import Recipe

AWP_RECIPE = Recipe(objective="plain", shift=False, clip=0, awp=0.1)


def test_gradient_is_taken_at_perturbed_weights():
    model = Linear(4, count=10)

    def compute_gradient(weight):
        return torch.autograd.grad(
            F.cross_entropy(model.images.flatten(1) @ weight.T + model.bias, model.labels), weight
        )[0]

    gradient = compute_gradient(model.weight)
    expected = compute_gradient(model.weight + 0.1 * model.weight.norm() * gradient / gradient.norm())

    make_trainer(model, AWP_RECIPE).train_step(make_batch(*model.data), [THREAT_MODEL], AWP_RECIPE, lr=0)

    torch.testing.assert_close(model.weight.grad, expected)


def test_step_restores_weights_and_updates_batch_norm_once():
    model, data = make_cnn()
    initial_weight = model[0].weight.clone()
    initial_count = int(model[1].num_batches_tracked)
    recipe = replace(AWP_RECIPE, objective="pgd", attack_steps=1)

    make_trainer(model, recipe).train_step(make_batch(*data), [THREAT_MODEL], recipe, lr=0)

    assert_identical(model[0].weight, initial_weight)
    assert model[1].num_batches_tracked == initial_count + 1
