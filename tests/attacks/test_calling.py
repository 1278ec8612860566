import copy

import pytest
import torch
from attack_cases import ATTACK_SPECS
from helpers import Linear, Wrapped, make_cnn
from torch import nn

import askvit
from askvit import InputError
from askvit.attacks import PGD, Attack, Verdict
from askvit.attacks.registry import resolve_attacks
from askvit.threat_models.lp import Linf

MODEL = Linear(count=12)
EPS = MODEL.get_median_eps("linf")
EXPECTED_ROBUST = MODEL.compute_distances("linf") > EPS


def is_correct(model, images):
    return model(images.float()).argmax(1) == MODEL.labels


def compute_worst_case(model):
    direction = (model.weight[1 - model.labels] - model.weight[model.labels]).detach().sign()
    return (model.images + EPS * direction.view_as(model.images)).clamp(0, 1)


@pytest.mark.parametrize(
    "spec", [spec for spec in ATTACK_SPECS if issubclass(Linf, resolve_attacks(spec)[0].supported_threat_models)]
)
def test_every_attack_returns_feasible_examples(spec):
    (attack,) = resolve_attacks(spec)

    examples = attack(MODEL, MODEL.images[:3], MODEL.labels[:3], eps=0.2, seed=0, prior=MODEL)

    assert 0 < (examples - MODEL.images[:3]).abs().max() <= 0.2 + 1e-6
    assert (MODEL(examples).argmax(1) != MODEL.labels[:3]).any()


def test_pgd_returns_worst_case_for_broken_and_robust_images():
    examples = PGD(steps=10)(MODEL, *MODEL.data, eps=EPS)

    torch.testing.assert_close(examples, compute_worst_case(MODEL))


def test_verdict_breaks_exact_set_and_returns_worst_case_of_the_others():
    examples = Verdict()(MODEL, *MODEL.data, eps=EPS, seed=0)

    assert torch.equal(is_correct(MODEL, examples), EXPECTED_ROBUST)
    torch.testing.assert_close(examples[EXPECTED_ROBUST], compute_worst_case(MODEL)[EXPECTED_ROBUST])


def test_verdict_passes_through_rounding_and_warns(caplog):
    rounding_model = Wrapped(MODEL, lambda images: (images * 255).round() / 255)

    examples = Verdict()(rounding_model, *MODEL.data, eps=0.2, seed=0)

    assert not is_correct(rounding_model, examples).any()
    assert "masked or missing" in caplog.text


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_grad_mode_and_autocast_do_not_change_examples(context):
    expected = PGD(steps=2)(MODEL, *MODEL.data, eps=EPS, seed=0)

    with context():
        examples = PGD(steps=2)(MODEL, MODEL.images.clone(), MODEL.labels.clone(), eps=EPS, seed=0)

    assert torch.equal(examples, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8])
@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", torch.inf, 0.03), ("l2", 2, 0.3)])
def test_examples_keep_dtype_and_budget(dtype, norm, order, eps):
    scale = 255 if dtype == torch.uint8 else 1
    images = (MODEL.images * scale).to(dtype)

    examples = PGD(steps=3)(MODEL, images, MODEL.labels, eps=eps, norm=norm)

    distances = (examples.double() - images.double()).flatten(1).norm(order, dim=1) / scale
    assert examples.dtype == dtype
    assert eps / 2 < distances.max() <= eps * 1.0001


def test_model_in_training_is_left_as_it_was():
    model, (images, labels) = make_cnn()
    model.train()
    expected_state = copy.deepcopy(model.state_dict())

    PGD(steps=2)(model, images, labels)

    assert all(layer.training for layer in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), expected_state, atol=0, rtol=0)


def test_each_call_sees_current_weights():
    model, (images, labels) = make_cnn((3, 32, 32), count=4)
    attack = PGD(steps=1)
    attack(model, images, labels, seed=0)
    for weight in model.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))

    assert torch.equal(attack(model, images, labels, seed=0), attack(copy.deepcopy(model), images, labels, seed=0))


def test_random_start_follows_global_generator():
    attack = PGD(steps=1, step_size=1e-4)
    torch.manual_seed(0)
    first_examples = attack(MODEL, *MODEL.data)
    second_examples = attack(MODEL, *MODEL.data)
    torch.manual_seed(0)

    assert torch.equal(attack(MODEL, *MODEL.data), first_examples)
    assert not torch.equal(second_examples, first_examples)


def test_earlier_success_replaces_last_iterate_that_fails():
    class Retreat(Attack):
        def run(self, state):
            active = state.start()
            state.check(active, compute_worst_case(MODEL), ~EXPECTED_ROBUST)
            state.finish(active.rows, active.clean)

    assert torch.equal(is_correct(MODEL, Retreat()(MODEL, *MODEL.data, eps=EPS)), EXPECTED_ROBUST)


def test_targets_are_reached():
    model = Linear(4, count=12)
    targets = (model.labels + 1) % 4

    examples = PGD()(model, *model.data, eps=0.3, targets=targets)

    assert torch.equal(model(examples).argmax(1), targets)


def test_parallel_wrapper_is_attacked_through_its_module():
    examples = PGD(steps=10)(nn.DataParallel(MODEL), *MODEL.data, eps=EPS)

    assert torch.equal(is_correct(MODEL, examples), EXPECTED_ROBUST)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (MODEL.images * 2 - 1, MODEL.labels, "before normalization"),
        (MODEL.images * torch.nan, MODEL.labels, r"in \[0, 1\]"),
        (MODEL.images[0], MODEL.labels, r"\(N, C, H, W\)"),
        (MODEL.images, MODEL.labels[:3], "each of the 12 images"),
        (MODEL.images, MODEL.labels + 2, "has 2 classes"),
    ],
)
def test_invalid_tensors_are_rejected(images, labels, message):
    with pytest.raises(InputError, match=message):
        PGD()(MODEL, images, labels)


def test_evaluation_keeps_examples_and_clean_images():
    result = askvit.evaluate(MODEL, MODEL.data, eps=[EPS / 2, EPS], keep_examples=True)

    assert torch.equal(is_correct(MODEL, result.adversarial_images), EXPECTED_ROBUST)
    assert torch.equal(result.adversarial_images[EXPECTED_ROBUST], MODEL.images[EXPECTED_ROBUST])


def test_result_has_margins_of_clean_images_and_worst_cases():
    def compute_margins(images):
        logits = MODEL(images).detach()
        return (logits[:, 0] - logits[:, 1]) * (1 - 2 * MODEL.labels)

    result = askvit.evaluate(MODEL, MODEL.data, eps=EPS)

    expected_margins = compute_margins(compute_worst_case(MODEL))[EXPECTED_ROBUST]
    torch.testing.assert_close(result.clean_predictions.margin, compute_margins(MODEL.images))
    torch.testing.assert_close(result.attacked_predictions.margin[EXPECTED_ROBUST], expected_margins)
    assert torch.equal(result.attacked_predictions.predicted == MODEL.labels, EXPECTED_ROBUST)


def test_example_set_of_verdict_survives_rounding(tmp_path):
    model = Linear(4, count=40)
    images = (model.images * 255).round() / 255
    expected = askvit.evaluate(model, (images, model.labels), eps=5 / 255)

    askvit.attack(model, (images, model.labels), attacks="verdict", eps=5 / 255, out=tmp_path)

    assert torch.equal(askvit.evaluate(model, tmp_path).is_robust, expected.robust)
