from dataclasses import replace

import pytest
import torch
from helpers import Linear
from sparse_cases import compute_worst_margins

from askvit import InputError
from askvit.threat_models.registry import make_threat_model
from askvit.threat_models.sparse import L0, L1

parametrize_threat = pytest.mark.parametrize("threat", [L1(0.3), L1(7.5), L0(1), L0(6)], ids=str)


def sample_images_and_noise(shape=(40, 3, 7, 5)):
    """Return 8-bit images of which some values are 0 or 1, and Gaussian noise of the same shape."""
    generator = torch.Generator().manual_seed(0)
    clean = torch.randint(-40, 296, shape, generator=generator).clamp(0, 255) / 255
    return clean, torch.randn(shape, generator=generator)


def is_feasible(threat, x, clean):
    return torch.equal(x, x.clamp(0, 1)) and bool(threat.is_feasible(threat.compute_distance(x, clean)).all())


def test_l1_projection_matches_known_answer():
    clean = torch.tensor([0.9, 0.5, 0.2]).view(1, 3, 1, 1)
    delta = torch.tensor([0.8, 0.6, -0.5]).view(1, 3, 1, 1)

    projected = L1(0.4).project(clean + delta, clean)

    torch.testing.assert_close((projected - clean).flatten(), torch.tensor([0.1, 0.2, -0.1]))


def test_l0_projection_ranks_pixels_by_their_clipped_change():
    clean = torch.tensor([0.95, 0.5]).view(1, 1, 1, 2)

    projected = L0(1).project(clean + torch.tensor([0.9, 0.4]), clean)

    torch.testing.assert_close(projected.flatten(), torch.tensor([0.95, 0.9]))


def test_l0_distance_counts_each_pixel_once():
    clean = torch.zeros(1, 3, 2, 2)
    perturbed = clean.clone()
    perturbed[0, :, 0, 0] = 1
    perturbed[0, 1, 1, 1] = 1e-6

    assert L0(1).compute_distance(perturbed, clean).tolist() == [2]


@parametrize_threat
def test_projection_spends_eps(threat):
    clean, noise = sample_images_and_noise()

    distances = threat.compute_distance(threat.project(clean + noise, clean), clean)

    torch.testing.assert_close(distances, torch.full_like(distances, threat.eps))


@parametrize_threat
def test_projection_is_idempotent(threat):
    clean, noise = sample_images_and_noise()
    projected = threat.project(clean + noise, clean)

    torch.testing.assert_close(threat.project(projected, clean), projected)


@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
@parametrize_threat
def test_linear_maximum_matches_closed_form_at_any_scale(threat, scale):
    model = Linear(count=40)
    weight = model.weight.detach()
    gradient = (weight[1 - model.labels] - weight[model.labels]).view(model.images.shape)

    logits = model(threat.maximize_linear(gradient * scale, model.images)).detach()

    margins = (logits[:, 0] - logits[:, 1]) * (1 - 2 * model.labels)
    expected_margins = compute_worst_margins(model, threat.norm, threat.eps).float()
    torch.testing.assert_close(margins, expected_margins, atol=1e-4, rtol=0)


@parametrize_threat
def test_step_of_zero_gradient_leaves_clean_images_unchanged(threat):
    clean, _ = sample_images_and_noise()

    assert torch.equal(threat.step(clean, torch.zeros_like(clean), threat.eps, clean), clean)


@pytest.mark.parametrize("relative_size", [0, 0.3, 2])
@parametrize_threat
def test_step_from_beyond_eps_is_feasible(threat, relative_size):
    clean, noise = sample_images_and_noise()
    start = replace(threat, eps=3 * threat.eps).project(clean + noise.flip(0), clean)

    assert is_feasible(threat, threat.step(start, noise, relative_size * threat.eps, clean), clean)


@parametrize_threat
def test_step_accepts_eps_as_tensor(threat):
    clean, noise = sample_images_and_noise()
    start = threat.project(clean + noise.flip(0), clean)
    eps = torch.tensor(float(threat.eps))

    stepped = replace(threat, eps=eps).step(start, noise, eps / 4, clean)

    torch.testing.assert_close(stepped, threat.step(start, noise, threat.eps / 4, clean))


def test_l0_step_replaces_at_most_size_pixels():
    clean = torch.full((1, 1, 1, 6), 0.5)
    start = torch.tensor([1, 1, 1, 0.5, 0.5, 0.5]).view_as(clean)

    stepped = L0(3).step(start, torch.arange(1.0, 7).view_as(clean), 1, clean)

    assert stepped.flatten().tolist() == [0.5, 1, 1, 0.5, 0.5, 1]


@pytest.mark.parametrize("eps", [0.1, 12, 255])
def test_l1_stays_feasible_when_all_values_of_a_large_image_are_tied(eps):
    clean = torch.full((1, 3, 224, 224), 0.6)

    assert is_feasible(L1(eps), L1(eps).step(clean, torch.ones_like(clean), eps, clean), clean)


@parametrize_threat
def test_sampled_perturbation_is_feasible(threat):
    clean, _ = sample_images_and_noise()

    perturbation = threat.sample_perturbation(clean, torch.Generator().manual_seed(0))

    assert is_feasible(threat, (clean + perturbation).clamp(0, 1), clean)


@parametrize_threat
def test_quantized_perturbation_is_feasible(threat):
    clean, noise = sample_images_and_noise()

    levels = threat.quantize_perturbation((threat.project(clean + noise, clean) - clean) * 255)

    assert is_feasible(threat, ((clean * 255).round() + levels) / 255, clean)


def test_l1_quantization_rounds_up_largest_remainders_within_eps():
    levels = torch.tensor([1.7, -2.8, 0.5]).view(1, 3, 1, 1)

    assert L1(5.01 / 255).quantize_perturbation(levels).flatten().tolist() == [2, -3, 0]


@pytest.mark.parametrize(
    ("norm", "shape", "expected"),
    [
        ("l1", (3, 32, 32), L1(12)),
        ("l1", (3, 224, 224), L1(255)),
        ("l1", (1, 4, 4), L1(1)),
        ("l0", (3, 32, 32), L0(20)),
        ("l0", (1, 32, 32), L0(20)),
        ("l0", (3, 224, 224), L0(200)),
    ],
)
def test_default_eps_depends_on_image_size(norm, shape, expected):
    assert make_threat_model(norm=norm, shape=shape) == expected


def test_fractional_l0_eps_is_rejected():
    with pytest.raises(InputError, match="L0 counts pixels"):
        make_threat_model("8/255", "l0", shape=(3, 32, 32))


@pytest.mark.parametrize(("threat", "expected"), [(L1(12), "L1 12"), (L0(1), "L0 1 pixel"), (L0(20), "L0 20 pixels")])
def test_str_names_norm_and_eps(threat, expected):
    assert str(threat) == expected
