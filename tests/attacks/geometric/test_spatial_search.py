import pytest
import torch
from helpers import Linear
from torch.nn import functional

import askvit
from askvit.attacks.geometric.spatial_search import make_grid
from askvit.threat_models.spatial import Spatial


def make_smooth_linear():
    """A linear model of the center of blurred images, so that a small shift changes only some predictions."""
    model = Linear(shape=(1, 12, 16), count=30)
    model.weight.data *= functional.pad(torch.ones(6, 10), (3, 3, 3, 3)).flatten()
    model.bias.data = -model.weight.data.sum(1) / 2
    images = functional.interpolate(model.images[:, :, :2, :2], (12, 16), mode="bilinear")
    return model, (images, model(images).argmax(1))


def compute_robust_set_by_slicing(model, images, labels, shift):
    height, width = images.shape[2:]
    padded = functional.pad(images, (shift,) * 4)
    offsets = range(2 * shift + 1)
    predictions = [model(padded[:, :, y : y + height, x : x + width]).argmax(1) for y in offsets for x in offsets]
    return (torch.stack(predictions) == labels).all(0)


def test_grid_contains_the_conventional_775_points():
    shifts = torch.linspace(-3, 3, 5)
    expected_points = torch.cartesian_prod(torch.linspace(-30, 30, 31), shifts, shifts)

    distances = (expected_points[:, None] - make_grid(Spatial())).abs().amax(2).amin(1)

    assert distances.max() < 1e-5


def test_grid_has_no_duplicates_without_shifts():
    assert len(make_grid(Spatial(shift=0))) == 31


@pytest.mark.parametrize("returns_labels", [False, True])
def test_verdict_without_rotation_equals_slicing(returns_labels):
    """A linear model's margin is bilinear between integer shifts, so its worst case is at one of them."""
    model, data = make_smooth_linear()
    expected_robust = compute_robust_set_by_slicing(model, *data, shift=3)
    classifier = (lambda images: model(images).argmax(1)) if returns_labels else model

    result = askvit.evaluate(classifier, data, threat="spatial:degrees=0:shift=3")

    assert 0 < expected_robust.sum() < len(expected_robust)
    assert torch.equal(result.robust, expected_robust)


def test_curve_scales_the_limits():
    model, data = make_smooth_linear()

    result = askvit.evaluate(model, data, threat="spatial:degrees=0:shift=2", eps=[0.5, 1])

    expected_curve = [float(compute_robust_set_by_slicing(model, *data, shift).float().mean()) for shift in (1, 2)]
    assert list(result.curve.values()) == pytest.approx(expected_curve)


def test_verdict_finds_an_error_between_grid_points():
    images = torch.rand(1, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    adversarial_image = Spatial().render_images(torch.tensor([[11.0, 0, 0]]), images)
    max_distance = (Spatial().render_images(torch.tensor([[10.5, 0, 0]]), images) - adversarial_image).norm()

    def compute_scores(batch):
        distances = (batch - adversarial_image).flatten(1).norm(dim=1)
        return torch.stack([distances, max_distance.expand_as(distances)], 1)

    result = askvit.evaluate(compute_scores, (images, torch.tensor([0])), threat="spatial:shift=0")

    assert result.attacks[0].broken_by["search between grid points"] == 1


def test_verdict_is_reliable_without_gradients():
    model, data = make_smooth_linear()

    result = askvit.evaluate(lambda images: model(images).detach().numpy(), data, threat="spatial:degrees=4:shift=0")

    assert result.reliable
