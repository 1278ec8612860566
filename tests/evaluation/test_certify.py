from pathlib import Path

import pytest
import torch
from helpers import Linear, Wrapped

import askvit
from askvit import InputError
from askvit.runtime.distributed import DistributedContext

OPTIONS = {"sigma": 0.1, "eps": [0.05, 0.1], "samples": 1000}


def make_model(count=20):
    """Return a linear model of two classes, and each image's distance to its boundary, which smoothing keeps."""
    model = Linear(count=count)
    model.data = (model.images / 2 + 0.25, model.labels)
    logits = model(model.data[0]).detach()
    return model, (logits[:, 0] - logits[:, 1]).abs() / (model.weight[0] - model.weight[1]).detach().norm()


MODEL, TRUE_RADII = make_model()


def certify(model=MODEL, **options):
    return askvit.certify(model, MODEL.data, **OPTIONS | options)


@pytest.fixture(scope="module")
def result():
    return certify()


def test_false_certificates_are_no_more_frequent_than_alpha():
    model, true_radii = make_model(count=300)
    radii = torch.linspace(0, 0.3, 100).tolist()

    result = askvit.certify(model, model.data, sigma=0.1, eps=radii, alpha=0.1, samples=200, attack_steps=0)

    assert 0 < (result.radius > true_radii).double().mean() <= 0.1


def test_images_well_inside_true_radius_are_certified(result):
    assert result.certified[TRUE_RADII > 0.14].tolist() == [True] * int((TRUE_RADII > 0.14).sum())


def test_attack_breaks_exactly_the_images_that_are_not_robust(result):
    is_clear = (TRUE_RADII - 0.1).abs() > 0.025

    assert torch.equal(result.outcomes.is_robust[is_clear, -1], TRUE_RADII[is_clear] > 0.1)


def test_certified_accuracy_is_below_attacked_accuracy(result):
    assert 0 < result.certified_accuracy <= result.attacked_accuracy < result.smoothed_accuracy


def test_fixed_sample_mode_gives_closed_form_for_unanimous_votes():
    result = certify(sigma=1e-4, first=1, early_stop=False, attack_steps=0)

    assert float(result.radius) == pytest.approx(1e-4 * float(torch.special.ndtri(torch.tensor(0.001**0.001))))


def test_votes_do_not_depend_on_batch_size_or_other_images(result):
    assert torch.equal(certify(batch_size=7, first=5).outcomes.label_votes, result.outcomes.label_votes[:5])


def test_noise_is_neither_clipped_nor_rounded():
    inputs = []
    model = Wrapped(MODEL, before=lambda images: inputs.append(images) or images)

    certify(model, sigma=1, first=1, early_stop=False, attack_steps=0, precision="bf16")

    noisy_images = max(inputs, key=len)
    assert noisy_images.max() > 3
    assert not torch.equal(noisy_images, noisy_images.bfloat16().float())


def test_label_only_function_gets_same_certificates(result):
    assert torch.equal(certify(lambda images: MODEL(images).argmax(1), attack_steps=0).radius, result.radius)


def test_label_only_function_is_attacked():
    result = certify(lambda images: MODEL(images).argmax(1), eps=0.2, first=8)

    assert not result.outcomes.is_robust[TRUE_RADII[:8] < 0.12].any()


def test_stochastic_model_votes_with_independent_single_draws():
    """The output is inverted for a whole batch at once, in 30% of the calls."""
    model = Wrapped(MODEL, after=lambda logits: -logits if torch.rand(()) < 0.3 else logits)

    result = certify(model, sigma=1e-4, first=2, samples=128, early_stop=False, attack_steps=0)

    assert (result.outcomes.label_votes / 128).tolist() == pytest.approx([0.7, 0.7], abs=0.12)


def test_nan_logits_vote_for_no_class():
    model = Wrapped(MODEL, after=lambda logits: logits * torch.nan)

    assert certify(model, first=2).predicted.tolist() == [-1, -1]


def test_batch_dependent_model_is_refused():
    with pytest.raises(InputError, match="voids a certificate"):
        certify(Wrapped(MODEL, before=lambda images: images - images.mean(0) + 0.5))


def test_batch_dependent_label_only_function_is_refused():
    with pytest.raises(InputError, match="voids a certificate"):
        certify(lambda images: MODEL(images - 0.5 * (images.mean(0) - 0.5) * (len(images) > 1)).argmax(1))


def test_smoothed_model_is_certified_with_its_own_sigma(result):
    assert torch.equal(certify(askvit.load(MODEL, sigma=0.1), sigma=None, attack_steps=0).radius, result.radius)


def test_model_without_noise_training_gets_advice(result):
    assert "objective='gaussian' and sigma=0.1" in result.warnings[0]


def test_unattainable_radius_is_named():
    assert "cannot certify a radius above 0.243" in certify(eps=0.5, first=1).warnings[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": None}, "sigma is required.*objective='gaussian'"),
        ({"sigma": -1}, "sigma must be a number above 0"),
        ({"alpha": 1}, "must be below 1"),
        ({"samples": 0}, "samples must be a number above 0"),
        ({"norm": "linf"}, "norm='linf' does not apply"),
        ({"target": 1}, "target=1 does not apply"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        certify(**options)


def test_interrupted_certification_resumes(result):
    def interrupt_second_shard(description, fraction):
        if description == "Certifying" and fraction:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        certify(out="out", progress=interrupt_second_shard)
    first_shard_path = Path("out/progress.askvit/certifying-0.pt")
    state = torch.load(first_shard_path)
    state["piece"]["passes"]["forward"] += 1  # shows that the stored shard is used
    torch.save(state, first_shard_path)

    resumed_result = certify(out="out")

    assert torch.equal(resumed_result.radius, result.radius)
    assert resumed_result.passes.forward == result.passes.forward + 1


def test_finished_certification_is_read_back():
    expected_record = certify(out="out", first=2).to_dict()

    assert certify(out="out", first=2).to_dict() == expected_record


def test_directory_of_other_certification_is_refused():
    certify(out="out", first=1)

    with pytest.raises(InputError, match="other sigma"):
        certify(out="out", first=1, sigma=0.2)


def test_report_draws_certified_and_attacked_curves():
    certify(out="out", first=4)

    assert Path("out/certificate.html").read_text().count("<polyline") == 2


def test_two_processes_give_result_of_one(result, monkeypatch):
    gathered_values = []

    def gather_in_sequence(distributed_context, value):
        gathered_values.append(value)
        if distributed_context.rank == 1:
            raise KeyboardInterrupt
        return gathered_values

    monkeypatch.setattr(DistributedContext, "all_gather_object", gather_in_sequence)
    contexts = [DistributedContext(rank, world_size=2) for rank in range(2)]
    monkeypatch.setattr("askvit.evaluation.certify.init_distributed", contexts.pop)
    with pytest.raises(KeyboardInterrupt):
        certify(sharded=True)

    assert certify(sharded=True).to_dict() == result.to_dict()
