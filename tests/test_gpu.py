"""Known answers on a GPU. A module that is passed in Python stays on its device, so other tests run on the CPU."""

import copy

import pytest
import torch
from attack_cases import SPEC_NORM_PAIRS
from helpers import Linear, make_cnn
from torch.utils.data import DataLoader, TensorDataset

import askvit
from askvit.classifiers.wrapping import wrap_classifier
from askvit.runtime.device import resolve_device

DEVICE = resolve_device()
pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


@pytest.mark.parametrize(("spec", "norm"), SPEC_NORM_PAIRS)
def test_attack_breaks_some_images_and_none_beyond_eps(spec, norm):
    model = Linear(4, count=40, shape=(3, 8, 8))
    eps = model.get_median_eps(norm)
    distances = model.compute_distances(norm)

    result = askvit.evaluate(model.to(DEVICE), model.data, eps=eps, norm=norm, attacks=spec, prior=model)

    assert result.robust[distances > eps].all()
    assert not result.robust.all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_verdict_finds_exact_robust_set(norm):
    model = Linear(4, count=40, shape=(3, 8, 8))
    eps = model.get_median_eps(norm)
    expected_robust = model.compute_distances(norm) > eps

    result = askvit.evaluate(model.to(DEVICE), model.data, eps=eps, norm=norm)

    assert torch.equal(result.robust, expected_robust)


@pytest.mark.parametrize("container", ["tensors", "dataset", "loader"])
def test_data_on_gpu_gives_exact_robust_set(container):
    model = Linear(4, count=20)
    eps = model.get_median_eps("linf")
    expected_robust = model.compute_distances("linf") > eps
    dataset = TensorDataset(*(tensor.to(DEVICE) for tensor in model.data))
    data = {"tensors": dataset.tensors, "dataset": dataset, "loader": DataLoader(dataset, 8)}[container]

    result = askvit.evaluate(model.to(DEVICE), data, eps=eps, attacks="apgd-t")

    assert torch.equal(result.robust, expected_robust)


def test_reference_model_ignores_tf32_setting(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    model, (images, _) = make_cnn((3, 32, 32), count=256)
    expected_logits = copy.deepcopy(model).double()(images.double())

    with wrap_classifier(model.to(DEVICE), images) as classifier:
        logits = classifier.compute_logits(classifier.to_device(images)).cpu()

    assert (logits - expected_logits).norm() < 5e-5 * expected_logits.norm()
