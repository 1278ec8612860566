import pytest
import torch
from helpers import Linear
from torch.nn import functional as F
from training_helpers import CPU, make_batch, make_trainer, read_record

import askvit
from askvit import InputError
from askvit.classifiers.module import ModuleClassifier
from askvit.options import Recipe, TrainOptions
from askvit.threat_models.corruptions.rendering import corrupt_images
from askvit.threat_models.lp import L2, Linf
from askvit.threat_models.registry import make_threat_model
from askvit.training.methods.base import make_method
from askvit.training.threats import make_training_threats, scale_threats

CONTRAST = make_threat_model(threat="corruptions:only=contrast+brightness")


def test_eps_belongs_to_only_norm_among_threats():
    threats = make_training_threats([CONTRAST, "l2"], TrainOptions(eps=0.3), is_adversarial=True)

    assert threats == (CONTRAST, L2(0.3))


def test_eps_for_two_norms_is_rejected():
    with pytest.raises(InputError, match="could belong to any of 2 threat models"):
        make_training_threats(["linf", "l2"], TrainOptions(eps=0.3), is_adversarial=True)


def test_warmup_scales_only_norms():
    assert scale_threats([Linf(0.1), CONTRAST], 0.5) == [Linf(0.05), CONTRAST]


def test_worst_sample_has_the_highest_loss_of_all_corruptions():
    model = Linear(4)
    candidates = [corrupt_images(model.images, name, 5, [0] * len(model.images)) for name in CONTRAST.names]
    expected = torch.maximum(*(F.cross_entropy(model(images), model.labels, reduction="none") for images in candidates))

    examples = make_method(Recipe(attack_steps=9)).perturb_batch(
        ModuleClassifier(model, CPU), make_batch(*model.data), CONTRAST
    )

    torch.testing.assert_close(F.cross_entropy(model(examples), model.labels, reduction="none"), expected)


def test_threats_divide_each_batch():
    model = Linear(4, count=6)
    inputs = []
    model.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    recipe = Recipe(objective="pgd", attack_steps=2, shift=False)

    make_trainer(model, recipe).train_step(make_batch(*model.data), [Linf(0.01), Linf(0.05)], recipe, lr=0)

    assert Linf(1).compute_distance(inputs[-1], model.images).tolist() == pytest.approx([0.01, 0.05] * 3, abs=1e-6)


def test_run_records_all_threats_and_evaluates_first():
    model = Linear(3, count=30)

    askvit.train(model, model.data, out="a", epochs=1, threat="corruptions:only=contrast,brightness,l2:eps=0.1")

    assert read_record("a")["threats"] == [CONTRAST.to_dict(), L2(0.1).to_dict()]
    assert askvit.evaluate(Linear(3), model.data, weights="a").threat == CONTRAST


@pytest.mark.parametrize("threat", ["l1", "l0", "spatial", "patch", lambda images: images * torch.rand(())])
def test_threat_lowers_validation_accuracy(threat):
    model = Linear(3, count=100)

    askvit.train(model, model.data, out="a", epochs=0.1, lr=1e-9, threat=threat)

    metrics = read_record("a")["history"][0]
    assert metrics["robust_accuracy"] < metrics["clean_accuracy"]


def test_resuming_with_changed_threat_function_is_rejected():
    def train_linear(factor, **options):
        askvit.train(
            Linear(), Linear(count=30).data, out="a", epochs=2, threat=lambda images: images * factor, **options
        )

    def interrupt_run(status, fraction):
        if status.startswith("Epoch"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_linear(0.5, progress=interrupt_run)

    with pytest.raises(InputError, match="unfinished run with other threat"):
        train_linear(0.6)
