import logging
from collections import Counter

import pytest
import torch
from helpers import Linear, Wrapped, make_cnn
from scipy.stats import hypergeom
from torch import nn

import askvit
from askvit.attacks.gradient import gradient_check
from askvit.attacks.suites import escalation, masking
from askvit.evaluation import context

FULL_ROUNDS = escalation.ROUNDS


@pytest.fixture(autouse=True)
def shorten_escalation(monkeypatch):
    monkeypatch.setattr(escalation, "ROUNDS", escalation.ROUNDS[:2])


def scale_gradient(compute_factor):
    """Return an identity whose gradient is multiplied by `compute_factor(images)`, which no trace can see."""

    def transform(images):
        if images.requires_grad:
            images.register_hook(lambda gradient: gradient * compute_factor(images.detach()))
        return images

    return transform


def hide_last_columns(images):
    return torch.arange(6) < 4


def make_diagnostics(checked_count, failed_count, broken_count=0):
    keys = (
        gradient_check.GRADIENT_FREE_RAN,
        gradient_check.GRADIENT_FREE_FAILED,
        gradient_check.GRADIENT_FREE_SUCCEEDED,
    )
    return Counter(dict(zip(keys, (checked_count, failed_count, broken_count), strict=True)))


@pytest.mark.parametrize("robust_count", [10, 20, 30, 40, 100, 500, 100_000])
def test_masking_of_a_tenth_is_missed_in_under_5_percent_of_runs(robust_count):
    masked_count = robust_count // 10
    first_size = min(masking.MIN_SAMPLE_SIZE, robust_count)
    extended_size = min(masking.EXTENDED_SAMPLE_FACTOR * masking.MIN_SAMPLE_SIZE, robust_count)

    miss_rate = hypergeom.pmf(0, robust_count, masked_count, first_size)
    if not masking.is_masked(make_diagnostics(extended_size, failed_count=1)):
        miss_rate += hypergeom.pmf(1, robust_count, masked_count, extended_size) * first_size / extended_size

    assert masking.is_masked(make_diagnostics(extended_size, failed_count=2))
    assert miss_rate < 0.05


def test_single_failure_that_breaks_an_image_is_masking():
    assert masking.is_masked(make_diagnostics(90, failed_count=1, broken_count=1))


def test_masking_confined_to_last_shard_is_found(monkeypatch):
    monkeypatch.setattr(context, "get_shard_size", lambda shape, device: 64)
    model = Linear(count=75)
    model.images[:, 0, 0, 0] = 0.1
    model.images[-11:, 0, 0, 0] = 0.9
    labels = model(model.images).argmax(1)
    masked_model = Wrapped(
        model, scale_gradient(lambda images: hide_last_columns(images) | (images[:, :1, :1, :1] < 0.5))
    )

    result = askvit.evaluate(masked_model, (model.images, labels), eps=0.005)

    assert "The gradients are masked" in result.warnings[0]


def test_escalation_finds_exact_robust_set_in_every_shard(monkeypatch):
    monkeypatch.setattr(escalation, "ROUNDS", FULL_ROUNDS)
    monkeypatch.setattr(context, "get_shard_size", lambda shape, device: 16)
    model = Linear(count=30)
    eps = model.get_median_eps("linf")
    expected_robust = model.compute_distances("linf") > eps

    result = askvit.evaluate(Wrapped(model, scale_gradient(hide_last_columns)), model.data, eps=eps)

    assert result.attacks[0].broken_by["escalation"] > 0
    assert result.attacks[0].diagnostics["escalated"] > 16
    assert torch.equal(result.robust, expected_robust)
    assert not result.reliable


def test_escalation_logs_its_cause_and_duration(caplog):
    model = Linear(count=30)

    with caplog.at_level(logging.INFO, "askvit"):
        askvit.evaluate(Wrapped(model, scale_gradient(hide_last_columns)), model.data, eps=0.01)

    assert "beat the gradient search" in caplog.text
    assert "should take about" in caplog.text


def test_reversed_gradient_fails_unbounded_check():
    model = Linear(count=30)

    result = askvit.evaluate(Wrapped(model, scale_gradient(lambda images: -1)), model.data, eps=0.2)

    assert result.attacks[0].diagnostics["unbounded failed"] == 8
    assert result.robust_accuracy == 0
    assert not result.reliable


@pytest.mark.parametrize("seed", range(3))
def test_smooth_model_gives_no_warning(seed):
    model, data = make_cnn(count=60, seed=seed)

    result = askvit.evaluate(model, data, eps=0.002, seed=seed)

    assert result.attacks[0].diagnostics["audit ran"] > 10
    assert result.reliable


def test_model_at_chance_is_not_escalated():
    model = Linear(count=30)
    random_labels = model.labels ^ torch.arange(30) % 2

    result = askvit.evaluate(Wrapped(model, scale_gradient(lambda images: -1)), (model.images, random_labels), eps=0.2)

    assert ["chance" in warning for warning in result.warnings] == [True]
    assert list(result.attacks[0].broken_by) == ["gradient search"]


def test_constant_model_gives_warning_after_few_passes():
    model = Linear(3, count=60)
    constant_model = Wrapped(model, after=lambda logits: 0 * logits + torch.tensor([0, 1, 0]))

    result = askvit.evaluate(constant_model, model.data)

    assert ["predicts '1' for every image" in warning for warning in result.warnings] == [True]
    assert result.attacks[0].pass_counter.forward < 20 * 60


def test_model_built_in_inference_mode_is_attacked_with_gradients():
    model = Linear(count=40)
    with torch.inference_mode():
        network = nn.Sequential(nn.Flatten(), nn.Linear(108, 2))
        network[1].load_state_dict(model.state_dict())
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(network, model.data, eps=eps)

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)
    assert result.reliable


def test_rare_failures_in_large_sample_are_tolerated():
    assert not masking.is_masked(make_diagnostics(450, failed_count=3))


def test_smooth_model_of_tiny_images_raises_no_alarm():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
    model = askvit.train(nn.Sequential(*layers, nn.Linear(512, 10)), "digits", eps=0.15, epochs=8, attack_steps=2)

    assert askvit.evaluate(model, limit=200).attacks[0].diagnostics["audit failed"] == 0
