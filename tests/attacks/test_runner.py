"""Properties that every attack has. A linear model's distances to its decision boundary are known exactly."""

import copy
from dataclasses import FrozenInstanceError
from types import SimpleNamespace

import pytest
import torch
from attack_cases import ATTACK_SPECS, SPARSE_ONLY_SPECS, SPEC_NORM_PAIRS, run_attack
from helpers import Linear, Wrapped, make_cnn

import askvit
from askvit import InputError
from askvit.attacks.registry import ATTACKS, resolve_attacks
from askvit.attacks.runner import AttackRunner
from askvit.classifiers.wrapping import wrap_classifier
from askvit.threat_models.lp import Linf
from askvit.threat_models.registry import make_threat_model

QUERY_ATTACKS = ["rgf", "prgf", "parsimonious", "square"]
TARGETED_SPECS = [
    "fgsm",
    "bim",
    "pgd:restarts=2:loss=margin",
    "di2fgsm",
    "mdi2fgsm",
    "cw:rounds=4:steps=100:first_c=0.1",
    "rgf:queries=920:probes=10",
    "prgf:queries=920:probes=10:subspace=true",
    "parsimonious:queries=950",
    "apgd:steps=10",
    "square:queries=900",
]
CONVERGED_SPECS = {
    "rgf": "rgf:queries=1500",
    "prgf": "prgf:queries=1500",
    "parsimonious": "parsimonious:queries=600",
    "square": "square:queries=600",
    "apgd": "apgd:steps=20",
    "apgd-t": "apgd-t:steps=20",
    "fab": "fab:steps=10",
    "rays": "rays:queries=400",
    "cgba": "cgba:queries=1000",
}


def get_attack_name(spec):
    return spec.split(":")[0]


def test_specs_cover_every_registered_attack():
    assert {*map(get_attack_name, ATTACK_SPECS + SPARSE_ONLY_SPECS), "autoattack", "verdict"} == set(ATTACKS)


def test_targeted_specs_cover_every_targeted_attack():
    expected_names = {name for name, attack_class in ATTACKS.items() if attack_class.supports_targets}

    assert set(map(get_attack_name, TARGETED_SPECS + SPARSE_ONLY_SPECS)) == expected_names


@pytest.mark.parametrize(
    ("spec", "norm"),
    [
        ("fgsm", "linf"),
        ("pgd:loss=margin", "linf"),
        ("parsimonious:queries=600", "linf"),
        *[(spec, norm) for spec in ("bim", "pgd", "apgd", "apgd-t", "fab:steps=30") for norm in ("linf", "l2")],
    ],
)
def test_attack_finds_exact_robust_set_of_binary_model(spec, norm):
    model = Linear(count=40)
    eps = model.get_median_eps(norm)

    output = run_attack(model, model.data, spec, eps, norm)

    assert torch.equal(output.broken, model.compute_distances(norm) <= eps)


@pytest.mark.parametrize(
    ("name", "norm"), [(get_attack_name(spec), norm) for spec, norm in SPEC_NORM_PAIRS if not spec.startswith("cw")]
)
def test_attack_breaks_images_well_within_eps_and_none_beyond(name, norm):
    model = Linear(4, count=40, shape=(3, 8, 8))
    eps = model.get_median_eps(norm)
    distances = model.compute_distances(norm)

    output = run_attack(model, model.data, CONVERGED_SPECS.get(name, name), eps, norm)

    assert (distances < eps / 3).sum() >= 5
    assert output.broken[distances < eps / 3].all()
    assert not output.broken[distances > eps].any()


@pytest.mark.parametrize(
    ("spec", "norm"),
    [
        ("cw:rounds=7:steps=150:first_c=0.01", "l2"),
        *[(spec, norm) for spec in ("deepfool", "fab:steps=30") for norm in ("linf", "l2")],
    ],
)
def test_minimum_norm_attack_reports_exact_distance_beyond_eps(spec, norm):
    model = Linear(4, count=30)
    shifted_model = Wrapped(model, after=lambda logits: logits - 20)

    result = askvit.evaluate(shifted_model, model.data, eps=1e-5, norm=norm, attacks=spec)

    ratios = result.attacks[0].distance / model.compute_distances(norm)
    assert ratios.isfinite().all()
    assert ratios.min() > 0.999
    assert ratios.median() < 1.05
    assert result.robust.all()


def test_minimum_norm_attack_succeeds_only_within_eps():
    model = Linear(3, count=40)
    eps = model.get_median_eps("l2")

    output = run_attack(model, model.data, "cw:rounds=4:steps=50:first_c=0.01", eps, "l2")

    assert torch.equal(output.broken, output.distance <= eps)
    assert 12 < output.broken.sum() < 28


@pytest.fixture(
    scope="module",
    params=[(spec, norm, shape) for spec, norm in SPEC_NORM_PAIRS for shape in [(3, 12, 12), (1, 9, 14)]],
    ids=str,
)
def cnn_attack(request):
    """One attack on a CNN that is partly frozen and partly in training mode, with copies of its inputs."""
    spec, norm, shape = request.param
    model, (images, labels) = make_cnn(shape, count=12)
    model.train()[1].eval()
    model[0].weight.requires_grad_(False)
    case = SimpleNamespace(model=model, images=images, labels=labels)
    case.initial_model = copy.deepcopy(model)
    case.initial_images = images.clone()
    case.initial_rng_state = torch.get_rng_state()
    case.output = run_attack(model, (images, labels), spec, {"linf": 0.03, "l2": 0.3}[norm], norm)
    case.final_rng_state = torch.get_rng_state()
    return case


def describe_parameters(model):
    return [(parameter.grad, parameter.requires_grad, parameter.stride()) for parameter in model.parameters()]


def test_attack_returns_valid_examples(cnn_attack):
    output = cnn_attack.output
    examples = output.adversarial_images
    distances = (examples - cnn_attack.images).flatten(1).norm(output.threat.order, dim=1)
    is_misclassified = copy.deepcopy(cnn_attack.model).eval()(examples).argmax(1) != cnn_attack.labels

    assert examples.shape == cnn_attack.images.shape
    assert torch.equal(examples, examples.clamp(0, 1))
    assert distances.max() <= output.threat.eps * 1.0001
    assert output.broken.any()
    assert is_misclassified[output.broken].all()
    assert not output.is_rejected.any()


def test_attack_has_no_side_effects(cnn_attack):
    model = cnn_attack.model
    initial_model = cnn_attack.initial_model

    assert torch.equal(cnn_attack.images, cnn_attack.initial_images)
    assert torch.equal(cnn_attack.final_rng_state, cnn_attack.initial_rng_state)
    torch.testing.assert_close(model.state_dict(), initial_model.state_dict(), atol=0, rtol=0)
    assert [module.training for module in model.modules()] == [module.training for module in initial_model.modules()]
    assert describe_parameters(model) == describe_parameters(initial_model)


@pytest.mark.parametrize(("spec", "norm"), SPEC_NORM_PAIRS)
def test_attack_at_eps_zero_leaves_images_unchanged(spec, norm):
    model = Linear(count=5)
    (attack,) = resolve_attacks(spec)
    with wrap_classifier(model, model.images) as classifier, torch.no_grad():
        runner = AttackRunner(classifier, make_threat_model(0, norm), surrogate=classifier)
        state = runner.make_state(attack, *model.data, 0)
        initial_forward_count = classifier.pass_counter.forward

        attack.run(state)  # `runner.run` would skip it

    assert classifier.pass_counter.forward > initial_forward_count
    assert torch.equal(state.adversarial_images, model.images)
    assert not state.broken.any()


def test_runner_skips_attack_at_eps_zero():
    model = Linear(count=5)

    output = run_attack(model, model.data, lambda *arguments: pytest.fail("The attack ran."), eps=0)

    assert torch.equal(output.adversarial_images, model.images)


def test_output_is_frozen():
    model = Linear(count=5)
    output = run_attack(model, model.data, "fgsm", 0.1)

    with pytest.raises(FrozenInstanceError):
        output.broken = None


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_result_is_independent_of_batch_size(spec, batch_size):
    model = Linear(3, count=10, dtype=torch.float64)
    norm = "linf" if (spec, "linf") in SPEC_NORM_PAIRS else "l2"
    options = {"eps": model.get_median_eps(norm), "norm": norm, "attacks": spec, "prior": model}
    expected = askvit.evaluate(model, model.data, batch_size=64, **options)

    result = askvit.evaluate(model, model.data, batch_size=batch_size, **options)

    assert torch.equal(result.robust, expected.robust)


@pytest.mark.parametrize("spec", TARGETED_SPECS)
def test_targeted_attack_reaches_target(spec):
    model = Linear(4, count=20)
    targets = (model.labels + 1) % 4

    output = run_attack(model, model.data, spec, 0.3, targets=targets)

    predictions = model(output.adversarial_images).argmax(1)
    assert output.is_successful.sum() >= 15
    assert torch.equal(predictions[output.is_successful], targets[output.is_successful])


@pytest.mark.parametrize("name", QUERY_ATTACKS)
def test_query_attack_counts_queries_on_non_differentiable_model(name):
    model = Linear(3, count=12)
    batch_sizes = []

    def record_and_detach(images):
        batch_sizes.append(len(images))
        return torch.from_numpy(images.numpy())

    with (
        wrap_classifier(Wrapped(model, record_and_detach), model.images) as classifier,
        wrap_classifier(model, model.images) as surrogate,
    ):
        runner = AttackRunner(classifier, Linf(model.get_median_eps("linf")), surrogate=surrogate)
        batch_sizes.clear()
        output = runner.run(resolve_attacks(f"{name}:queries=333")[0], *model.data, 0)

    assert output.broken.any()
    assert 260 < output.queries.max() <= 333
    assert sum(batch_sizes) == output.queries.sum() + len(model.images)  # each image is verified once


@pytest.mark.parametrize("name", QUERY_ATTACKS)
def test_query_attack_terminates_on_constant_model(name):
    model = Linear(count=4)
    constant_model = Wrapped(model, before=lambda images: 0 * images)
    labels = constant_model(model.images).argmax(1)

    output = run_attack(constant_model, (model.images, labels), f"{name}:queries=300", 0.1)

    assert not output.broken.any()


def count_backward_passes(stop_early):
    model = Linear(count=50)
    with wrap_classifier(model, model.images) as classifier:
        AttackRunner(classifier, Linf(0.9)).run(askvit.attacks.BIM(steps=10), *model.data, 0, stop_early=stop_early)
    return classifier.pass_counter.backward


def test_early_stopping_saves_backward_passes():
    assert count_backward_passes(stop_early=True) < 200


def test_every_step_runs_without_early_stopping():
    assert count_backward_passes(stop_early=False) == 50 * 10


@pytest.mark.parametrize("gradient_scale", [float("nan"), 0, 1e-20])
@pytest.mark.parametrize(
    "spec", ["pgd", "mdi2fgsm:diversity=0", "apgd:steps=20", "deepfool", "fab:steps=5", "cw:rounds=5:steps=20"]
)
def test_zero_gradients_are_flagged_and_do_not_affect_other_images(spec, gradient_scale):
    model = Linear(count=30)
    model.images[:, 0, 0, 0] = 0.1
    model.images[:3, 0, 0, 0] = 0.9
    data = (model.images, model(model.images).argmax(1))

    def scale_gradient(images):
        if images.requires_grad:
            scales = torch.where(images.detach()[:, :1, :1, :1] > 0.8, gradient_scale, 1)
            images.register_hook(lambda gradient: gradient * scales)
        return images

    expected = run_attack(model, data, spec, 0.05)

    output = run_attack(Wrapped(model, scale_gradient), data, spec, 0.05)

    assert output.adversarial_images.isfinite().all()
    assert torch.equal(output.broken[3:], expected.broken[3:])
    assert output.has_zero_gradient.nonzero().flatten().tolist() == [0, 1, 2]


def test_gradient_attack_rejects_non_differentiable_model():
    model = Linear(count=4)
    detached_model = Wrapped(model, torch.Tensor.detach).requires_grad_(False)

    with pytest.raises(InputError, match="needs gradients"):
        askvit.evaluate(detached_model, model.data, eps=0.1, attacks="pgd")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "prgf"}, "Pass prior"),
        ({"attacks": "parsimonious", "norm": "l2"}, "linf only, got norm='l2'"),
        ({"attacks": "fab", "target": "random"}, "no targeted form"),
        ({"attacks": "verdict", "transfer_from": Linear()}, "only scores the model itself"),
    ],
)
def test_incompatible_attack_is_rejected(options, message):
    model = Linear(count=4)

    with pytest.raises(InputError, match=message):
        askvit.evaluate(model, model.data, eps=0.1, **options)
