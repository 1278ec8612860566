import copy
from dataclasses import replace

import pytest
import torch
from helpers import Linear, Wrapped, make_cnn
from training_helpers import PGD_10_RECIPE, THREAT_MODEL, assert_identical, make_batch, make_trainer

import askvit
from askvit import InputError
from askvit.options import Recipe

PLAIN_EMA_RECIPE = Recipe(objective="plain", shift=False, ema=0.1)


def test_pgd_10_step_updates_batch_norm_once():
    model, data = make_cnn()
    initial_count = int(model[1].num_batches_tracked)

    loss = make_trainer(model.train()).train_step(make_batch(*data), [THREAT_MODEL], PGD_10_RECIPE, lr=1e-3)

    assert loss > 0
    assert model[1].num_batches_tracked == initial_count + 1


@pytest.mark.parametrize("objective", ["pgd", "trades"])
def test_gradient_accumulation_gives_same_steps(objective):
    recipe = replace(PGD_10_RECIPE, objective=objective)

    def run_steps(accumulate):
        model = Linear(4, count=20, dtype=torch.float64)
        trainer = make_trainer(model, recipe, accumulate, dtype=torch.float64)
        losses = [trainer.train_step(make_batch(*model.data), [THREAT_MODEL], recipe, lr=0.01) for _ in range(3)]
        return losses, model.weight

    torch.testing.assert_close(run_steps(accumulate=3), run_steps(accumulate=1))


def test_use_ema_weights_loads_average_and_restores_weights():
    model = Linear(4)
    trainer = make_trainer(model, PLAIN_EMA_RECIPE)
    initial_weight = model.weight.detach().clone()
    model.weight.data += 1

    trainer.update_ema(0.25)

    with trainer.use_ema_weights([], [THREAT_MODEL], PLAIN_EMA_RECIPE):
        torch.testing.assert_close(model.weight.data, initial_weight + 0.25)
    torch.testing.assert_close(model.weight.data, initial_weight + 1)


def test_use_ema_weights_estimates_batch_norm_statistics():
    model, (images, labels) = make_cnn()
    trainer = make_trainer(model, PLAIN_EMA_RECIPE)
    trainer.ema_state["0.weight"] /= 2
    training_mean = model[1].running_mean.clone()
    batches = map(make_batch, images.chunk(2), labels.chunk(2), strict=True)

    with trainer.use_ema_weights(batches, [THREAT_MODEL], PLAIN_EMA_RECIPE) as state:
        torch.testing.assert_close(state["1.running_mean"], model[0](images).mean((0, 2, 3)))

    assert_identical(model[1].running_mean, training_mean)
    assert model[1].momentum is None


def test_use_ema_weights_keeps_frozen_batch_norm_statistics():
    model, data = make_cnn()
    model[1].train = lambda mode: model[1]
    trainer = make_trainer(model, PLAIN_EMA_RECIPE)
    trainer.ema_state["0.weight"] /= 2
    expected_mean = model[1].running_mean.clone()

    with trainer.use_ema_weights([make_batch(*data)], [THREAT_MODEL], PLAIN_EMA_RECIPE) as state:
        assert_identical(state["1.running_mean"], expected_mean)


def test_batch_norm_estimation_uses_microbatches():
    model, data = make_cnn()
    batch_sizes = []
    model.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    trainer = make_trainer(model, PLAIN_EMA_RECIPE, accumulate=3)

    with trainer.use_ema_weights([make_batch(*data)], [THREAT_MODEL], PLAIN_EMA_RECIPE):
        assert batch_sizes == [8, 8, 8]


def test_train_step_skips_update_on_nan_loss():
    model, (images, labels) = make_cnn()
    expected_state = copy.deepcopy(model.state_dict())
    nan_batch = make_batch(torch.full_like(images, torch.nan), labels)

    loss = make_trainer(model).train_step(nan_batch, [THREAT_MODEL], PGD_10_RECIPE, lr=1e-3)

    assert loss is None
    assert_identical(model.state_dict(), expected_state)


def test_consecutive_nan_losses_stop_run_and_leave_finite_weights():
    network, (images, labels) = make_cnn()
    module = Wrapped(network)

    def inject_nan_after_validation(status, fraction):
        if status.startswith("Epoch"):
            module.after = lambda logits: logits * torch.nan

    with pytest.raises(InputError, match="not finite for 10 consecutive batches"):
        askvit.train(module, (images, labels), out="a", epochs=20, eps=0, progress=inject_nan_after_validation)

    assert askvit.load(Wrapped(make_cnn()[0]), weights="a")(images).isfinite().all()
