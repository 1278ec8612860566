import math

import pytest
import torch
from helpers import Linear, Wrapped, make_cnn

import askvit
from askvit.attacks import Verdict
from askvit.attacks.geometric import patch_rounds
from askvit.attacks.geometric.patch_check import check_patch_gradients
from askvit.attacks.geometric.patch_optimizer import PatchOptimizer
from askvit.attacks.geometric.patch_search import PatchRound, PatchSearch
from askvit.attacks.gradient.gradient_check import GRADIENT_FREE_FAILED, GRADIENT_FREE_RAN
from askvit.attacks.runner import AttackRunner
from askvit.classifiers.wrapping import wrap_classifier
from askvit.threat_models.patch import Patch


@torch.no_grad()
def compute_robust_set(model, size):
    """An image is robust if its margin to every class exceeds the largest sum of gains over a square."""
    weight = model.weight.view(-1, *model.images.shape[1:])
    gradients = weight[None] - weight[model.labels][:, None]  # (N, classes, C, H, W)
    gains = torch.where(gradients > 0, 1 - model.images[:, None], -model.images[:, None]) * gradients
    window_sums = gains.sum(2).unfold(2, size, 1).unfold(3, size, 1).sum((4, 5))
    return (model(model.images) + window_sums.amax((2, 3))).argmax(1) == model.labels


def make_linear(classes=3, shape=(1, 9, 12), count=16, interpolation_weight=0.1):
    """A linear model on images interpolated toward their class's weights, so that some are robust to a patch."""
    model = Linear(classes, shape, count)
    class_patterns = (model.weight.detach()[model.labels] > 0).view_as(model.images).float()
    model.images = model.images.lerp(class_patterns, interpolation_weight)
    model.labels = model(model.images).argmax(1)
    model.data = model.images, model.labels
    return model


def run_search(search, model, data, size):
    with wrap_classifier(model, data[0]) as classifier, torch.no_grad():
        state = AttackRunner(classifier, Patch(size)).make_state(Verdict(), *data, index=0)
        search(state)
    return state


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(patch_rounds, "GRADIENT_ROUNDS", patch_rounds.GRADIENT_ROUNDS[:3])
    monkeypatch.setattr(patch_rounds, "RANDOM_SEARCH_ROUNDS", patch_rounds.RANDOM_SEARCH_ROUNDS[2:3])


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return images.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.randn_like(gradient)


@pytest.mark.parametrize(("classes", "shape"), [(2, (1, 9, 12)), (40, (3, 12, 7))])
def test_verdict_gives_exact_robust_set_of_linear_model(classes, shape):
    model = make_linear(classes, shape)
    expected_robust = compute_robust_set(model, 2)

    result = askvit.evaluate(model, model.data, threat="patch:size=2")

    assert 0 < expected_robust.sum() < len(expected_robust)
    assert torch.equal(result.robust, expected_robust)
    assert result.reliable


@pytest.mark.usefixtures("short_rounds")
def test_curve_gives_exact_robust_set_at_each_size():
    model = make_linear()

    result = askvit.evaluate(model, model.data, threat="patch:size=1,3")

    robust_sets = [result.is_robust_at(Patch(size)).tolist() for size in (1, 3)]
    assert robust_sets == [compute_robust_set(model, size).tolist() for size in (1, 3)]


def test_patch_as_large_as_the_image_breaks_every_image():
    model = make_linear(shape=(1, 6, 6))

    assert askvit.evaluate(model, model.data, threat="patch:size=6").robust_accuracy == 0


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("search", [patch_rounds.run_patch_random_search, patch_rounds.run_patch_escalation])
def test_search_without_informative_gradients_gives_exact_robust_set(search):
    model = make_linear(shape=(1, 5, 6), interpolation_weight=0.5)

    state = run_search(search, Wrapped(model, before=NoisyGradient.apply), model.data, size=2)

    assert torch.equal(~state.broken, compute_robust_set(model, 2))


@pytest.mark.usefixtures("short_rounds")
def test_verdict_with_labels_alone_gives_exact_robust_set_for_one_pixel():
    model = make_linear(shape=(1, 4, 4), count=12)

    result = askvit.evaluate(lambda images: model(images).argmax(1), model.data, threat="patch:size=1")

    assert torch.equal(result.robust, compute_robust_set(model, 1))


@pytest.mark.usefixtures("short_rounds")
def test_surrogate_gradients_break_a_model_that_rounds_its_input():
    model = make_linear()
    rounding_model = Wrapped(model, before=lambda images: (images * 255).round() / 255)

    result = askvit.evaluate(rounding_model, model.data, threat="patch:size=2")

    assert torch.equal(result.robust, compute_robust_set(model, 2))


def test_gradient_round_solves_each_cell_of_a_linear_model():
    model = make_linear(classes=2, shape=(1, 18, 24), interpolation_weight=0)
    gradient_round = PatchRound(math.inf, PatchSearch.propose_by_gradient)

    def search(state):
        PatchSearch(state, PatchOptimizer.ascend_contents).run((gradient_round,))

    assert torch.equal(~run_search(search, model, model.data, size=1).broken, compute_robust_set(model, 1))


def test_misleading_gradients_fail_the_check():
    model = make_linear(shape=(3, 14, 14), count=8)

    state = run_search(check_patch_gradients, Wrapped(model, before=NoisyGradient.apply), model.data, size=2)

    assert state.diagnostics[GRADIENT_FREE_FAILED] >= 4


@pytest.mark.usefixtures("short_rounds")
def test_smooth_network_passes_the_checks():
    model, data = make_cnn(count=16)

    diagnostics = askvit.evaluate(model, data, threat="patch:size=1").attacks[0].diagnostics

    assert diagnostics[GRADIENT_FREE_RAN] > 0
    assert diagnostics[GRADIENT_FREE_FAILED] == 0
