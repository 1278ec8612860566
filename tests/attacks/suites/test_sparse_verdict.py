import pytest
import torch
from attack_cases import SPARSE_ONLY_SPECS, run_attack
from helpers import Linear, Wrapped, make_cnn
from sparse_cases import compute_worst_margins

import askvit
from askvit import InputError
from askvit.attacks import PGD
from askvit.attacks.suites import escalation
from askvit.threat_models.registry import make_threat_model

parametrize_norm = pytest.mark.parametrize("norm", ["l1", "l0"])
EPS = {"l1": 1.5, "l0": 2}


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return images.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(("classes", "shape"), [(2, (3, 6, 6)), (40, (1, 16, 16))])
@parametrize_norm
def test_verdict_finds_exact_robust_set(norm, classes, shape):
    model = Linear(classes, shape, count=24)
    expected_broken = compute_worst_margins(model, norm, 1) < 0

    output = run_attack(model, model.data, "verdict", 1, norm)

    assert 0 < expected_broken.sum() < 24
    assert torch.equal(output.broken, expected_broken)


@parametrize_norm
def test_curve_is_exact_and_reliable(norm):
    model = Linear(count=6)

    result = askvit.evaluate(model, model.data, norm=norm, eps=[1, 2])

    robust_sets = [result.is_robust_at(threat).tolist() for threat in result.threat_models]
    assert robust_sets == [(compute_worst_margins(model, norm, eps) > 0).tolist() for eps in (1, 2)]
    assert result.reliable


@parametrize_norm
def test_verdict_breaks_image_whose_worst_margin_is_barely_negative(norm):
    model = Linear(count=1)
    with torch.no_grad():
        model.bias[model.labels] -= compute_worst_margins(model, norm, EPS[norm]).float() + 1e-3

    output = run_attack(model, model.data, "verdict", EPS[norm], norm)

    assert output.broken.all()


@parametrize_norm
def test_verdict_raises_no_masking_alarm_on_smooth_model(norm):
    model, (images, labels) = make_cnn()

    result = askvit.evaluate(model, (images[:10], labels[:10]), norm=norm, eps=1)

    assert result.robust.any()
    assert result.warnings == []


@parametrize_norm
def test_verdict_searches_model_without_gradients(norm):
    model = Linear(count=12, shape=(1, 4, 4))
    weight = model.weight.detach().numpy()
    bias = model.bias.detach().numpy()

    result = askvit.evaluate(
        lambda images: images.flatten(1).numpy() @ weight.T + bias, model.data, norm=norm, eps=EPS[norm]
    )

    assert torch.equal(result.robust, compute_worst_margins(model, norm, EPS[norm]) > 0)


@parametrize_norm
def test_verdict_escalates_on_reversed_gradients(norm):
    model = Linear(count=8, shape=(1, 4, 4))
    is_breakable = compute_worst_margins(model, norm, 1) < -0.1
    data = (model.images[is_breakable], model.labels[is_breakable])

    result = askvit.evaluate(Wrapped(model, ReversedGradient.apply), data, norm=norm, eps=1)

    assert not result.robust.any()
    assert not result.reliable


@parametrize_norm
def test_check_finds_gradient_that_hides_half_of_the_image(norm, monkeypatch):
    def hide_right_half(images):
        if images.requires_grad:
            images.register_hook(lambda gradient: gradient * (torch.arange(28) < 14))
        return images

    monkeypatch.setattr(escalation, "ROUNDS", ())
    model = Linear(count=12, shape=(1, 28, 28))
    with torch.no_grad():
        model.weight.view(2, 28, 28)[..., :14] *= 0.3
    data = (model.images, model(model.images).argmax(1))

    result = askvit.evaluate(Wrapped(model, hide_right_half), data, norm=norm, eps=1)

    assert any("gradients are masked" in warning for warning in result.warnings)


@pytest.mark.parametrize("spec", ["fgsm", "bim:steps=5:step_size=1.5", "pgd:steps=40"])
@parametrize_norm
def test_projected_ascent_finds_exact_robust_set(norm, spec):
    model = Linear(count=40)

    output = run_attack(model, model.data, spec, EPS[norm], norm)

    assert torch.equal(output.broken, compute_worst_margins(model, norm, EPS[norm]) < 0)


@pytest.mark.parametrize(
    ("spec", "norm"),
    [
        ("spgd:steps=60", "l0"),
        ("spgd:steps=100:projected=true", "l0"),
        ("sparse-rs:queries=300", "l0"),
        ("sparse-rs:queries=300", "l1"),
        ("square:queries=300", "l0"),
        ("square:queries=300", "l1"),
        ("mdi2fgsm", "l0"),
        ("mdi2fgsm", "l1"),
    ],
)
def test_attack_breaks_images_well_within_eps_with_feasible_examples(spec, norm):
    model = Linear(4, count=40)
    is_well_within_eps = compute_worst_margins(model, norm, 1) < 0

    output = run_attack(model, model.data, spec, 3, norm)

    assert is_well_within_eps.sum() >= 5
    assert output.broken[is_well_within_eps].all()
    assert not output.is_rejected.any()


@pytest.mark.parametrize("spec", SPARSE_ONLY_SPECS)
def test_targeted_attack_reaches_target(spec):
    model = Linear(4, count=10)
    targets = (model.labels + 1) % 4

    output = run_attack(model, model.data, spec, 15, "l0", targets=targets)

    assert torch.equal(model(output.adversarial_images).argmax(1), targets)


@pytest.mark.parametrize("spec", ["verdict", "pgd", *SPARSE_ONLY_SPECS])
def test_l0_eps_may_exceed_pixel_count(spec):
    model = Linear(count=5)

    assert run_attack(model, model.data, spec, 100, "l0").broken.all()


@pytest.mark.parametrize("name", ["apgd", "apgd-t", "fab", "deepfool", "cw", "autoattack", "rgf", "parsimonious"])
@parametrize_norm
def test_attack_for_dense_norms_is_rejected(norm, name):
    model = Linear(count=2)

    with pytest.raises(InputError, match=f"{name} is defined for linf"):
        askvit.evaluate(model, model.data, norm=norm, attacks=name)


@parametrize_norm
def test_uint8_examples_are_within_eps(norm):
    model = Linear(count=10)
    levels = (model.images * 255).byte()
    threat = make_threat_model(EPS[norm], norm)

    examples = PGD(steps=5)(model, levels, model.labels, threat=threat)

    distances = threat.compute_distance(examples / 255, levels / 255)
    assert distances.min() > 0.7 * threat.eps
    assert threat.is_feasible(distances).all()
