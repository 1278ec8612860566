import numpy as np
import pytest
import torch
from helpers import Linear, Wrapped
from PIL import Image

import askvit
from askvit import InputError
from askvit.adaptive.surrogate import SurrogateModel
from askvit.adaptive.tracing import find_discrete_steps

EPS = 8 / 255


def round_in_pillow(images):
    arrays = [image.mul(255).round().byte().permute(1, 2, 0).numpy() for image in images]
    decoded = [torch.from_numpy(np.array(Image.fromarray(array))).permute(2, 0, 1) for array in arrays]
    return torch.stack(decoded) / 255


def zero_by_mask_assignment(images):
    images = images.clone()
    images[images < 0.5] = 0
    return images


def keep_top_k(images):
    values, indices = images.flatten(1).topk(50)
    return torch.zeros_like(images.flatten(1)).scatter_(1, indices, values).view_as(images)


# Each leaves an 8-bit image as it is.
QUANTIZERS = {
    "round": lambda x: (x * 255).round() / 255,
    "cast": lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255,
    "no_grad": torch.no_grad()(lambda x: (x * 255).round() / 255),
    "numpy": lambda x: torch.from_numpy(np.round(x.detach().numpy() * 255)) / 255,
    "pillow": round_in_pillow,
}
THRESHOLDS = {
    "product": lambda x: x * (x > 0.5),
    "where": lambda x: torch.where(x > 0.5, x, 0),
    "masked_fill": lambda x: x.masked_fill(~(x > 0.5), 0),
    "assignment": zero_by_mask_assignment,
    "scatter": keep_top_k,
}


def make_8_bit_model():
    model = Linear(3, count=30)
    model.images = (model.images * 255).round() / 255
    model.labels = model(model.images).argmax(1)
    return model


def make_surrogate(transform, images):
    model = Wrapped(torch.nn.Flatten(), transform)
    return SurrogateModel(model, find_discrete_steps(model, images))


@pytest.mark.parametrize("transform", [*QUANTIZERS.values(), *THRESHOLDS.values()], ids=[*QUANTIZERS, *THRESHOLDS])
def test_surrogate_computes_exact_values(transform):
    images = torch.rand(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))

    output = make_surrogate(transform, images)(images.clone().requires_grad_().clone())

    assert torch.equal(output, transform(images).flatten(1))


@pytest.mark.parametrize("name", THRESHOLDS)
def test_surrogate_gradient_reaches_pixels_just_below_threshold(name):
    images = torch.rand(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    is_just_below = (THRESHOLDS[name](images) == 0) & (images > 0.45)
    surrogate = make_surrogate(THRESHOLDS[name], images)

    (gradient,) = torch.autograd.grad(surrogate(images.requires_grad_().clone()).sum(), images)

    assert gradient[is_just_below].median() > 0.5


@pytest.mark.parametrize("name", QUANTIZERS)
def test_verdict_through_quantizer_finds_exact_robust_set(name):
    model = make_8_bit_model()

    result = askvit.evaluate(Wrapped(model, QUANTIZERS[name]), (model.images, model.labels), eps=EPS)

    assert torch.equal(result.robust, model.compute_distances("linf") > EPS)
    assert result.attacks[0].broken_by["adaptive search"] > 10
    assert not result.reliable


def test_bpda_makes_numpy_preprocessing_reliable():
    model = make_8_bit_model()
    defended = torch.nn.Sequential(askvit.BPDA(lambda x: np.round(x.numpy() * 255) / 255), model)

    result = askvit.evaluate(defended, (model.images, model.labels), eps=EPS)

    assert torch.equal(result.robust, model.compute_distances("linf") > EPS)
    assert result.reliable


def test_bpda_differentiates_its_surrogate():
    inputs = torch.tensor([0.2, 0.7], requires_grad=True)

    outputs = askvit.BPDA(torch.round, surrogate=torch.square)(inputs)

    assert outputs.tolist() == [0, 1]
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), inputs)[0], 2 * inputs)


def test_bpda_refuses_function_that_changes_shape():
    with pytest.raises(InputError, match="same output shape"):
        askvit.BPDA(torch.flatten)(torch.ones(2, 2))
