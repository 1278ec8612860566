import pytest
import torch
from helpers import Linear

import askvit
from askvit import InputError
from askvit.threat_models.lp import L2, Linf, LpThreatModel, broadcast_per_sample, compute_norm, normalize_per_sample
from askvit.threat_models.registry import THREAT_MODELS, make_threat_model, make_threat_models


class L4(LpThreatModel):
    norm = "l4"
    order = 4
    dual_order = 4 / 3
    default_eps = 0.1
    description = "the whole change to an image may have that L4 norm"

    def get_ascent_direction(self, gradient):
        return normalize_per_sample(gradient.sign() * gradient.abs() ** (1 / 3), self.order)

    def project(self, x, clean):
        scale = (self.eps / self.compute_distance(x, clean).clamp_min(1e-12)).clamp_max(1)
        return (clean + broadcast_per_sample(scale) * (x - clean)).clamp(0, 1)


@pytest.fixture
def l4_case(monkeypatch):
    """A binary linear model, an eps, and the exact robust set under the registered L4 threat model."""
    monkeypatch.setitem(THREAT_MODELS, "l4", L4)
    model = Linear(count=40)
    images = 0.25 + model.images / 2  # no perturbation within eps is clipped
    logits = model(images).detach()
    normal = (model.weight[0] - model.weight[1]).detach()
    distances = (logits[:, 0] - logits[:, 1]).abs() / normal.norm(4 / 3)
    central_distances = distances.sort().values[15:25]
    index = central_distances.diff().argmax()
    eps = float(central_distances[index : index + 2].mean())
    return model, (images, logits.argmax(1)), eps, distances > eps


@pytest.mark.parametrize("attack", ["pgd", "verdict"])
def test_new_threat_model_gives_exact_robust_set(attack, l4_case):
    model, data, eps, expected_robust = l4_case

    result = askvit.evaluate(model, data, eps=eps, norm="l4", attacks=attack)

    assert torch.equal(result.robust, expected_robust)
    assert result.reliable == (attack == "verdict")


def test_new_threat_model_works_with_square(l4_case):
    model, data, eps, _ = l4_case

    (attack_result,) = askvit.evaluate(model, data, eps=eps, norm="l4", attacks="square:queries=200").attacks

    assert attack_result.broken.sum() >= 5
    assert not attack_result.is_rejected.any()


def test_new_threat_model_inherits_feasible_sampling():
    perturbation = L4(0.1).sample_perturbation(torch.zeros(20, 3, 4, 4), torch.Generator().manual_seed(0))

    assert 0.05 < compute_norm(perturbation, 4).max() <= 0.1


@pytest.mark.parametrize(("eps", "norm", "expected"), [("8/255", None, Linf(8 / 255)), ("8", "L2", L2(8))])
def test_eps_is_parsed_in_pixel_units(eps, norm, expected):
    assert make_threat_model(eps, norm) == expected


@pytest.mark.parametrize("eps", ["-1", "nan", "inf", "1/0", "eight", "0,03", "true"])
def test_invalid_eps_is_rejected(eps):
    with pytest.raises(InputError, match="eps must be"):
        make_threat_model(eps)


@pytest.mark.parametrize(
    ("eps", "message"),
    [
        ("8", "Did you mean 8/255"),
        ("1/255,8", "Did you mean 8/255"),
        ("0,5", "one number or two"),
        ([], "at least one"),
    ],
)
def test_ambiguous_or_empty_eps_is_rejected(eps, message):
    with pytest.raises(InputError, match=message):
        make_threat_models(eps)
