from dataclasses import replace

import pytest
import torch
from helpers import Linear, Wrapped, make_cnn
from torch import nn
from torch.nn import functional as F
from training_helpers import CPU, PGD_10_RECIPE, THREAT_MODEL, make_batch, read_record, train_cnn

import askvit
from askvit.classifiers.module import ModuleClassifier
from askvit.options import Recipe
from askvit.training.methods.base import METHODS, TrainingMethod, make_method
from askvit.training.methods.nuat import compute_nuclear_penalty

NUAT = make_method(Recipe(objective="nuat", attack_steps=1))
TRADES = make_method(replace(PGD_10_RECIPE, objective="trades"))


def perturb_images(method, model):
    return method.perturb_batch(ModuleClassifier(model, CPU), make_batch(*model.data), THREAT_MODEL)


def compute_divergence(model, images):
    clean_probabilities = model(model.images).softmax(1)
    return (clean_probabilities * (clean_probabilities / model(images).softmax(1)).log()).sum()


def train_on_non_robust_features(**options):
    """Return the robust accuracy at eps=0.1 on data with one robust pixel that is correct for 90% of the images.

    The other pixels always predict the label, but their signal is smaller than eps.
    """
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(600) % 2
    signs = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.04 * signs + 0.02 * torch.randn(600, 1, 8, 8, generator=generator)
    label_noise = torch.where(torch.rand(600, 1, generator=generator) < 0.9, 1, -1)
    images[:, :, 0, 0] = 0.5 + 0.45 * signs[..., 0, 0] * label_noise
    torch.manual_seed(0)
    module = Wrapped(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), before=lambda pixels: pixels - 0.5)
    model = askvit.train(module, (images, labels), out="run", epochs=5, batch_size=48, lr=0.1, **options)
    return askvit.evaluate(model, (images, labels), eps=0.1, attacks="fgsm").robust_accuracy  # exact for this model


def test_training_without_attack_relies_on_non_robust_features():
    assert train_on_non_robust_features(eps=0) < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "n-fgsm"},
        {"objective": "pgd", "attack_steps": 3},
        {"objective": "trades", "attack_steps": 3},
        {"objective": "nuat"},
        {"objective": "mixed", "attack": "pgd:steps=3", "adversarial_share": 0.9},
    ],
    ids=lambda options: options["objective"],
)
def test_adversarial_training_ignores_non_robust_features(options):
    assert train_on_non_robust_features(eps=0.1, **options) > 0.7


def test_pgd_reaches_boundary_of_threat_model():
    model, (images, labels) = make_cnn()

    examples = make_method(PGD_10_RECIPE).perturb_batch(
        ModuleClassifier(model, CPU), make_batch(images, labels), THREAT_MODEL
    )

    assert float((examples - images).abs().max()) == pytest.approx(0.03, abs=1e-6)


def test_n_fgsm_perturbs_by_up_to_three_times_eps():
    model = Linear()

    examples = perturb_images(make_method(Recipe(attack_steps=1)), model)

    assert float((examples - model.images).abs().max()) == pytest.approx(0.09, abs=1e-3)


@pytest.mark.parametrize("attack", ["pgd", "fgsm", "mdi2fgsm"])
def test_mixed_method_attacks_only_its_fraction(attack):
    model = Linear(count=30)

    examples = perturb_images(make_method(Recipe(objective="mixed", attack=attack)), model)

    distances = THREAT_MODEL.compute_distance(examples, model.images)
    assert distances.tolist() == pytest.approx([0.03] * 6 + [0] * 24, rel=0.01)
    assert F.cross_entropy(model(examples), model.labels) > F.cross_entropy(model(model.images), model.labels)


def test_trades_loss_matches_formula():
    model = Linear(4, count=10)
    examples = perturb_images(TRADES, model)
    cross_entropy = F.cross_entropy(model(model.images), model.labels, reduction="sum")

    loss = TRADES.compute_loss(ModuleClassifier(model, CPU), model.images, examples, model.labels)

    torch.testing.assert_close(loss, cross_entropy + 6 * compute_divergence(model, examples))


def test_trades_attack_maximizes_divergence():
    model = Linear(4, count=10)
    noisy_images = model.images + make_batch(model.images).sample_perturbation(THREAT_MODEL)

    assert compute_divergence(model, perturb_images(TRADES, model)) > 10 * compute_divergence(model, noisy_images)


def test_nuat_loss_matches_formula():
    model = Linear(4, count=128)
    examples = perturb_images(NUAT, model)
    cross_entropy = F.cross_entropy(model(model.images), model.labels, reduction="sum")
    singular_values = torch.linalg.svdvals(model(examples) - model(model.images))

    loss = NUAT.compute_loss(ModuleClassifier(model, CPU), model.images, examples, model.labels)

    torch.testing.assert_close(loss, cross_entropy + 4 * singular_values.sum())


def test_nuat_attack_steps_by_eps_from_half_of_eps_within_the_ball():
    model = Linear(4, count=10)
    is_unclipped = (model.images - 0.5).abs() < 0.45

    magnitudes = (perturb_images(NUAT, model) - model.images)[is_unclipped].abs()

    assert magnitudes.round(decimals=4).unique().tolist() == pytest.approx([0.015, 0.03])


def test_nuclear_penalty_is_proportional_to_batch_size():
    logit_changes = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))

    penalty = compute_nuclear_penalty(logit_changes.repeat(9, 1))

    torch.testing.assert_close(penalty, 9 * compute_nuclear_penalty(logit_changes))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nuclear_penalty_of_non_finite_logits_is_nan(value):
    assert compute_nuclear_penalty(torch.tensor([[1.0, value], [0, 2]])).isnan()


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (Recipe(objective="n-fgsm", attack_steps=1), Recipe(objective="pgd", attack_steps=3)),
        (Recipe(objective="trades", attack_steps=4), Recipe(objective="trades", attack_steps=9)),
        (Recipe(objective="nuat", attack_steps=1), Recipe(objective="nuat", attack_steps=3)),
        (Recipe(objective="pgd", attack_steps=9), None),
        (Recipe(objective="mixed"), None),
        (Recipe(objective="plain"), None),
    ],
)
def test_strengthen_attack_triples_steps_up_to_nine(recipe, expected):
    assert make_method(recipe).strengthen_attack() == expected


def test_registered_method_trains_without_other_changes(monkeypatch):
    distances = []

    class RandomNoiseMethod(TrainingMethod):
        def generate_examples(self, classifier, threat, batch, indices, noise):
            return (batch.images[indices] + noise).clamp(0, 1)

        def compute_loss(self, classifier, images, examples, labels):
            distances.append(float((examples - images).abs().max()))
            return super().compute_loss(classifier, images, examples, labels)

    monkeypatch.setitem(METHODS, "noise", RandomNoiseMethod)

    train_cnn("a", objective="noise", eps=0.1, eps_warmup=0, ema=0, epochs=1)

    assert distances == pytest.approx([0.1] * 5, abs=1e-3)
    assert read_record("a")["config"]["objective"] == "noise"
    assert read_record("a")["config"]["attack_steps"] is None
