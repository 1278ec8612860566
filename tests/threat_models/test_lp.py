import pytest
import torch

from askvit.threat_models.lp import L2, Linf, compute_norm

parametrize_threat = pytest.mark.parametrize("threat", [Linf(8 / 255), Linf(0.031), L2(0.5), L2(3)], ids=str)


def sample_images_and_noise(seed=0):
    """Return images of which some pixels are 0 or 1, and Gaussian noise of the same shape."""
    generator = torch.Generator().manual_seed(seed)
    clean = (torch.rand(80, 3, 7, 5, generator=generator) * 1.4 - 0.2).clamp(0, 1)
    return clean, torch.randn(clean.shape, generator=generator)


@parametrize_threat
def test_projection_is_feasible_and_near_boundary(threat):
    clean, noise = sample_images_and_noise()

    projected = threat.project(clean + noise, clean)

    distances = threat.compute_distance(projected, clean)
    assert threat.is_feasible(distances).all()
    assert distances.min() > 0.97 * threat.eps
    assert torch.equal(projected, projected.clamp(0, 1))


@parametrize_threat
def test_projection_is_idempotent(threat):
    clean, noise = sample_images_and_noise()
    projected = threat.project(clean + noise, clean)

    torch.testing.assert_close(threat.project(projected, clean), projected, atol=1e-5, rtol=0)


@parametrize_threat
def test_sampled_perturbation_is_feasible(threat):
    clean, _ = sample_images_and_noise()

    perturbation = threat.sample_perturbation(clean, torch.Generator().manual_seed(0))

    assert threat.is_feasible(compute_norm(perturbation, threat.order)).all()


@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
@parametrize_threat
def test_ascent_direction_attains_dual_norm_at_any_scale(threat, scale):
    _, gradient = sample_images_and_noise()

    inner_products = (threat.get_ascent_direction(gradient * scale) * gradient).sum((1, 2, 3))

    torch.testing.assert_close(inner_products, compute_norm(gradient, threat.dual_order))


@parametrize_threat
def test_ascent_direction_of_zero_gradient_is_zero(threat):
    assert not threat.get_ascent_direction(torch.zeros(2, 3, 7, 5)).any()


@parametrize_threat
def test_quantized_perturbation_is_feasible(threat):
    clean, noise = sample_images_and_noise()
    levels = (threat.project(clean + noise, clean) - clean) * 255

    quantized = threat.quantize_perturbation(levels)

    assert torch.equal(quantized, quantized.round())
    assert (quantized - levels).abs().max() < 1
    assert threat.is_feasible(compute_norm(quantized / 255, threat.order)).all()


@pytest.mark.parametrize(
    ("threat", "expected"),
    [(Linf(8 / 255), "Linf 8/255"), (Linf(0.031), "Linf 0.031 (7.905/255)"), (L2(0.5), "L2 0.5")],
)
def test_str_names_norm_and_eps(threat, expected):
    assert str(threat) == expected
