import pytest
import torch
from torch import nn

from askvit.attacks.verification import verify_candidates
from askvit.classifiers.module import ModuleClassifier
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import Linf


class Brightness(nn.Module):
    def forward(self, images):
        return images.mean((1, 2, 3)) - 0.5


class TiedVote(nn.Module):
    def forward(self, images):
        is_bright = (images.mean((1, 2, 3)) > 0.5).float()
        return torch.stack([1 - is_bright, 1 + is_bright], dim=1)


class BrightnessShift(ThreatModel):
    """Its parameters are one offset for each image."""

    def sample_parameters(self, clean, generator):
        return torch.empty(len(clean)).uniform_(-self.eps, self.eps, generator=generator)

    def render_images(self, parameters, clean):
        return clean + parameters.view(-1, 1, 1, 1)

    def compute_distance(self, parameters, clean):
        return parameters.abs()


def is_broken(module, pixel_value):
    classifier = ModuleClassifier(module, torch.device("cpu"))
    clean = torch.full((1, 1, 2, 2), 0.52)
    candidate = torch.full_like(clean, pixel_value)
    return bool(verify_candidates(classifier, Linf(0.1), candidate, clean, torch.tensor([1])).is_adversarial)


@pytest.mark.parametrize("margin", [0, 2e-7])
def test_tie_within_rounding_is_no_success(margin):
    assert not is_broken(Brightness(), 0.5 - margin)


def test_small_margin_above_rounding_is_success():
    assert is_broken(Brightness(), 0.5 - 1e-5)


def test_tied_vote_that_argmax_loses_is_success():
    assert is_broken(TiedVote(), 0.45)


def test_parameters_are_verified_through_threat_model():
    classifier = ModuleClassifier(Brightness(), torch.device("cpu"))
    clean = torch.full((3, 1, 2, 2), 0.52)
    offsets = torch.tensor([-0.01, -0.05, -0.2])

    result = verify_candidates(classifier, BrightnessShift(0.1), offsets, clean, torch.tensor([1, 1, 1]))

    assert result.is_adversarial.tolist() == [False, True, False]
