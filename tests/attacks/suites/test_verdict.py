import json
from pathlib import Path

import pytest
import torch
from helpers import Linear, Wrapped, make_cnn

import askvit
from askvit.attacks import Verdict
from askvit.attacks.gradient.successive_halving import SuccessiveHalvingSearch
from askvit.attacks.runner import AttackRunner
from askvit.attacks.suites.gradient_search import REPEATED_IN_FP32
from askvit.classifiers.wrapping import wrap_classifier
from askvit.cli import main
from askvit.threat_models.lp import Linf

OUTPUT_TRANSFORMS = {
    "logits": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "times 1000": lambda logits: logits * 1000,
    "times 0.001": lambda logits: logits * 0.001,
    "minus 20": lambda logits: logits - 20,
}
GRADIENT_MASKS = {
    "zero": lambda images: images.detach() + 0 * images,
    "round": lambda images: (images * 255).round() / 255,
    "detach": torch.Tensor.detach,
}


def assert_exact_and_reliable(result, model):
    assert torch.equal(result.robust, model.compute_distances(result.threat.norm) > result.threat.eps)
    assert result.reliable
    assert not result.warnings


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("transform_name", OUTPUT_TRANSFORMS)
def test_verdict_is_exact_for_any_output_transform(transform_name, norm):
    model = Linear(10, count=60)
    transformed_model = Wrapped(model, after=OUTPUT_TRANSFORMS[transform_name])

    result = askvit.evaluate(transformed_model, model.data, eps=model.get_median_eps(norm), norm=norm)

    assert_exact_and_reliable(result, model)
    assert any("probabilities" in note for note in result.notes) == (transform_name == "softmax")


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("num_classes", [2, 3, 4, 8, 100])
def test_verdict_is_exact_for_any_num_classes(num_classes, norm):
    model = Linear(num_classes, count=60, shape=(1, 7, 11), seed=num_classes)

    result = askvit.evaluate(model, model.data, eps=model.get_median_eps(norm), norm=norm)

    assert_exact_and_reliable(result, model)


def test_verdict_finds_class_with_low_logit_and_large_gradient():
    model = Linear(10, shape=(3, 12, 12))
    model.weight.data[0] *= 30
    model.bias.data[0] = -model.weight[0].sum() / 2 - 500
    model.labels = model(model.images).argmax(1)

    result = askvit.evaluate(model, (model.images, model.labels), eps=0.03)

    assert torch.equal(result.robust, model.compute_distances("linf") > 0.03)


def test_verdict_finds_class_that_is_distant_from_every_image():
    model = Linear(10, shape=(3, 12, 12), count=40)
    model.images = 0.5 + 0.02 * (model.images - 0.5)
    model.weight.data[0] *= 30
    reach = 0.03 * model.weight[0].abs().sum()
    model.bias.data[0] = -model.weight[0].sum() / 2 - reach + 30
    model.bias.data[1] += 30
    model.labels = model(model.images).argmax(1)
    expected = model.compute_distances("linf") > 0.03

    result = askvit.evaluate(model, (model.images, model.labels), eps=0.03)

    assert 0 < expected.sum() < 40
    assert torch.equal(result.robust, expected)


def test_distant_classes_add_almost_no_passes():
    model = Linear(3, count=60)
    distant_offsets = -100 - torch.arange(97)
    wide_model = Wrapped(model, after=lambda logits: torch.cat([logits, logits[:, :1] + distant_offsets], dim=1))

    narrow_count, wide_count = (
        askvit.evaluate(network, model.data, eps=model.get_median_eps("linf")).attacks[0].pass_counter.backward
        for network in (model, wide_model)
    )

    assert wide_count < 1.1 * narrow_count


@pytest.mark.parametrize(
    ("gain_fraction", "expected_screening_gaps", "expected_first_round_gaps"),
    [(0.9, [1.1], [0.35]), (1.1, [1.1, torch.inf], [0.35, 0.6])],
)
def test_gain_above_bound_restarts_search_with_wide_plan(
    monkeypatch, gain_fraction, expected_screening_gaps, expected_first_round_gaps
):
    model = Linear(3, count=20)
    halving_rounds = []

    def report_gain(search, halving_round):
        halving_rounds.append(halving_round)
        return gain_fraction * halving_round.max_gap if halving_round.steps == 4 else 0

    monkeypatch.setattr(SuccessiveHalvingSearch, "run_round", report_gain)
    with wrap_classifier(model, model.images) as classifier:
        AttackRunner(classifier, Linf(1e-6)).run(Verdict(), *model.data, 0)

    screening_gaps = [halving_round.max_gap for halving_round in halving_rounds if halving_round.steps == 1]
    first_round_gaps = [halving_round.max_gap for halving_round in halving_rounds if halving_round.steps == 4]
    assert screening_gaps == expected_screening_gaps
    assert first_round_gaps == expected_first_round_gaps


@pytest.fixture(scope="module")
def apgd_result():
    return askvit.evaluate(*make_cnn(count=60), eps=0.004, attacks="apgd,apgd-t", precision="fp32")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verdict_matches_apgd_on_cnn_with_fewer_passes(precision, apgd_result):
    result = askvit.evaluate(*make_cnn(count=60), eps=0.004, precision=precision)

    assert result.reliable
    assert 0.2 < result.robust_accuracy <= apgd_result.robust_accuracy
    assert result.attacks[0].pass_counter.forward < apgd_result.attacks[1].pass_counter.forward


@pytest.mark.parametrize("mask_name", GRADIENT_MASKS)
def test_verdict_breaks_model_with_masked_gradients(mask_name):
    model, data = make_cnn(count=20)

    result = askvit.evaluate(Wrapped(model, GRADIENT_MASKS[mask_name]).requires_grad_(False), data, eps=0.1)

    assert result.robust_accuracy == 0
    assert not result.reliable
    assert "discrete steps" in result.warnings[0]


@pytest.mark.parametrize(("gradient_scale", "max_distance"), [(float("nan"), 0.015), (0, 0.015), (1e-20, 0.03)])
def test_verdict_is_exact_and_reports_images_with_zero_gradient(gradient_scale, max_distance):
    model = Linear(count=30)
    distances = model.compute_distances("linf")
    masked_indices = distances.where(distances < max_distance, 0).topk(3).indices
    masked_images = model.images[masked_indices]

    def scale_gradient(images):
        if images.requires_grad:
            is_masked = torch.cdist(images.detach().flatten(1), masked_images.flatten(1), torch.inf).amin(1) < 0.1
            scales = torch.where(is_masked, gradient_scale, 1).view(-1, 1, 1, 1)
            images.register_hook(lambda gradient: gradient * scales)
        return images

    result = askvit.evaluate(Wrapped(model, scale_gradient), model.data, eps=0.02)

    assert torch.equal(result.robust, distances > 0.02)
    assert not result.reliable
    assert "gradients on 3 images" in result.warnings[0]


@pytest.fixture(scope="module")
def randomized_case():
    model = Linear(count=24)
    noisy_model = Wrapped(model, lambda images: images + 0.05 * torch.randn_like(images))
    return model, noisy_model, askvit.evaluate(noisy_model, model.data, eps=model.get_median_eps("linf"))


def test_randomized_model_is_reported_as_unreliable(randomized_case):
    _, _, result = randomized_case

    assert not result.reliable
    assert "mean of 20" in result.warnings[0]


def test_randomized_model_gives_reproducible_result(randomized_case):
    model, noisy_model, expected = randomized_case

    result = askvit.evaluate(noisy_model, model.data, eps=expected.threat.eps)

    assert torch.equal(result.robust, expected.robust)


def test_search_is_repeated_in_fp32_when_bf16_error_is_large():
    model, (images, labels) = make_cnn(count=40)
    with wrap_classifier(model, images) as classifier:
        bf16_output = AttackRunner(classifier, Linf(2e-4), bf16=True).run(Verdict(), images, labels, 0)
        fp32_output = AttackRunner(classifier, Linf(2e-4), bf16=False).run(Verdict(), images, labels, 0)

    assert bf16_output.diagnostics[REPEATED_IN_FP32] > 0
    assert fp32_output.diagnostics[REPEATED_IN_FP32] == 0
    assert torch.equal(bf16_output.broken, fp32_output.broken)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_verdict_is_independent_of_batch_size(batch_size):
    model = Linear(3, count=20, dtype=torch.float64)

    result = askvit.evaluate(model, model.data, eps=model.get_median_eps("linf"), batch_size=batch_size)

    assert_exact_and_reliable(result, model)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_robustness_curve_is_exact_at_every_eps(norm):
    model = Linear(3)
    distances = model.compute_distances(norm)
    sorted_distances = distances.sort().values
    eps_values = [float(sorted_distances[index : index + 2].mean()) for index in (150, 32, 90)]

    result = askvit.evaluate(model, model.data, eps=[0, *eps_values], norm=norm, out="out")

    assert result.curve == {eps: int((distances > eps).sum()) / 200 for eps in (0, *eps_values)}
    assert result.threat.eps == max(eps_values)
    assert torch.equal(result.robust, distances > max(eps_values))
    assert "<polyline" in Path("out/report.html").read_text()


def test_minimum_norm_attack_runs_once_for_whole_curve():
    model = Linear(3)
    (expected,) = askvit.evaluate(model, model.data, eps=0.02, attacks="deepfool").attacks

    result = askvit.evaluate(model, model.data, eps="0.01,0.02", attacks="deepfool")

    assert result.attacks[0].pass_counter == expected.pass_counter
    assert result.curve == {eps: int((expected.distance > eps).sum()) / 200 for eps in (0.01, 0.02)}


def test_curve_is_monotonic_when_attack_fails_at_larger_eps():
    def attack_small_eps_only(model, images, labels, threat):
        return images - threat.eps if threat.eps < 0.1 else images

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 1))
    model[1].weight.data[:] = 1
    model[1].bias.data[:] = -0.5
    images = torch.tensor([0.51, 0.54, 0.7, 0.9]).view(4, 1, 1, 1)

    result = askvit.evaluate(model, (images, [1] * 4), eps="0.02,0.05,0.3", attacks=attack_small_eps_only)

    assert list(result.curve.values()) == [0.75, 0.5, 0.5]


def run_evaluate_command(run_directory, options):
    """Return the exit status."""
    try:
        main(["evaluate", str(run_directory), "--out", "out", *options.split()])
    except SystemExit as system_exit:
        return system_exit.code
    return 0


@pytest.mark.parametrize(
    ("options", "expected_status", "message"),
    [
        ("--require-robust 0.8", 0, "Passed"),
        ("--require-robust 0.9", 1, "More test images"),
        ("--require-robust 0.1 --attacks pgd", 1, "that takes verdict or autoattack"),
        ("--require-robust 0.1 --eps 0", 1, "not reliable"),
    ],
)
def test_require_robust_sets_exit_status(run, capsys, options, expected_status, message):
    status = run_evaluate_command(run, options)

    assert status == expected_status
    assert message in "".join(capsys.readouterr())
    assert json.loads(Path("out/result.json").read_text())["robust_accuracy"] == 1


def test_require_robust_rejects_percentage(run, capsys):
    status = run_evaluate_command(run, "--require-robust 60")

    assert status == 2
    assert "Did you mean 0.6?" in "".join(capsys.readouterr())
