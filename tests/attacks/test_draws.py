"""A linear model behind Gaussian noise is correct with probability Phi(margin / (sigma * norm of the weights))."""

import pytest
import torch
from helpers import Linear, Wrapped

import askvit

SIGMA = 0.3
EPS = 0.02
MODEL = Linear(count=1000)
NOISY_MODEL = Wrapped(MODEL, lambda images: images + SIGMA * torch.randn_like(images))
IMAGES = 0.25 + MODEL.images / 2
LABELS = MODEL(IMAGES).argmax(1)


def compute_expected_accuracy(eps):
    normal = (MODEL.weight[0] - MODEL.weight[1]).detach()
    logits = MODEL(IMAGES).detach()
    margins = (logits[:, 0] - logits[:, 1]).abs() - eps * normal.abs().sum()
    return float(torch.special.ndtr(margins / (SIGMA * normal.norm())).mean())


@pytest.mark.parametrize("attack", ["verdict", "pgd:steps=8", "autoattack:version=rand"])
def test_accuracies_are_those_of_single_draws(attack):
    result = askvit.evaluate(NOISY_MODEL, (IMAGES, LABELS), eps=EPS, attacks=attack, eot_samples=2, batch_size=1024)

    assert result.clean_accuracy == pytest.approx(compute_expected_accuracy(0), abs=0.04)
    assert result.robust_accuracy == pytest.approx(compute_expected_accuracy(EPS), abs=0.04)


@pytest.mark.parametrize("eot_samples", [1, 3])
def test_each_step_averages_requested_number_of_draws(eot_samples):
    data = (IMAGES[:8], LABELS[:8])

    result = askvit.evaluate(NOISY_MODEL, data, eps=EPS, attacks="pgd:steps=2", eot_samples=eot_samples)

    assert result.attacks[0].pass_counter.backward == 2 * eot_samples * result.clean.sum()
    assert "different outputs" in result.warnings[-1]
