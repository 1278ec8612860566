import pytest
import torch
from helpers import Linear, make_cnn
from training_helpers import CPU, make_batch, read_record, train_cnn

import askvit
from askvit.classifiers.module import ModuleClassifier
from askvit.options import Recipe
from askvit.threat_models.lp import L2
from askvit.training.methods.base import make_method
from askvit.training.methods.gaussian import count_correct_under_noise


def perturb_images(model, objective, eps):
    method = make_method(Recipe(objective=objective, sigma=0.5, attack_steps=2))
    return method.perturb_batch(ModuleClassifier(model, CPU), make_batch(*model.data), L2(eps))


def test_gaussian_noise_is_not_clipped():
    model = Linear()

    noise = perturb_images(model, "gaussian", 0) - model.images

    assert float(noise.std()) == pytest.approx(0.5, abs=0.01)


def test_smooth_adv_adds_worst_case_perturbation_to_same_noise():
    model = Linear()
    model.data = (model.images / 2 + 0.25, model.labels)
    direction = (model.weight[1 - model.labels] - model.weight[model.labels]).detach()

    perturbation = perturb_images(model, "smooth-adv", 0.3) - perturb_images(model, "gaussian", 0)

    torch.testing.assert_close(perturbation.flatten(1), 0.3 * direction / direction.norm(dim=1, keepdim=True))


def test_validation_accuracy_is_that_of_closed_form():
    model = Linear(count=2000)
    images = model.images / 2 + 0.25
    logits = model(images).detach()
    distances = (logits[:, 0] - logits[:, 1]).abs() / (model.weight[0] - model.weight[1]).detach().norm()
    expected_accuracies = [float(torch.special.ndtr((distances - eps) / 0.2).mean()) for eps in (0, 0.1, 0.1)]
    torch.manual_seed(0)

    counts = count_correct_under_noise(ModuleClassifier(model, CPU), L2(0.1), 0.2, images, model.labels)

    assert (counts / 2000).tolist() == pytest.approx(expected_accuracies, abs=0.03)


def test_weights_file_records_sigma(tmp_path):
    train_cnn(tmp_path, objective="gaussian", sigma=0.5, epochs=1)
    weights_path = (tmp_path / "best.safetensors").rename(tmp_path.with_suffix(".safetensors"))

    assert askvit.load(make_cnn()[0], weights=weights_path).metadata.sigma == 0.5


def test_smooth_adv_defaults_to_l2(tmp_path):
    train_cnn(tmp_path, objective="smooth-adv", epochs=1)

    assert read_record(tmp_path)["model"]["threat"] == {"norm": "l2", "eps": 0.5}


def test_training_without_noise_removes_sigma(tmp_path):
    model, data = make_cnn()
    askvit.train(model, data, out=tmp_path / "noise", objective="gaussian", epochs=1)

    assert askvit.train(model, data, out=tmp_path / "plain", objective="plain", epochs=1).metadata.sigma is None


def test_smooth_adv_rejects_linf(tmp_path):
    with pytest.raises(askvit.InputError, match="norm='l2'"):
        train_cnn(tmp_path, objective="smooth-adv", norm="linf")
