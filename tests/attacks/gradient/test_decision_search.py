"""Each part of these models reads a channel of its own, so the exact robust set follows from the parts' distances."""

import json
from pathlib import Path

import pytest
import torch
from helpers import Linear
from torch import nn
from torch.nn import functional as F

import askvit
from askvit.attacks.gradient import decision_search
from askvit.attacks.suites import escalation

EPS = 0.04
IMAGE_COUNT = 24


@pytest.fixture(autouse=True)
def shorten_searches(monkeypatch):
    """Linear parts need no long rounds, and the escalation must not do the decision search's work."""
    monkeypatch.setattr(decision_search, "ROUNDS", decision_search.ROUNDS[:2])
    monkeypatch.setattr(escalation, "ROUNDS", ())


class ChannelModel(nn.Module):
    """Three binary linear classifiers, one on each channel, with images on which all predict class 0."""

    def __init__(self, combine):
        super().__init__()
        self.combine = combine
        self.parts = nn.ModuleList(Linear(shape=(1, 6, 6), seed=seed) for seed in range(3))
        self.images = torch.cat([part.images[part.labels == 0][:IMAGE_COUNT] for part in self.parts], dim=1)
        distances = [part.compute_distances("linf")[part.labels == 0][:IMAGE_COUNT] for part in self.parts]
        self.can_flip = torch.stack(distances) <= EPS

    def forward(self, images):
        return self.combine(*(part(images[:, index]) for index, part in enumerate(self.parts)))

    def evaluate(self, **options):
        return askvit.evaluate(self, (self.images, [0] * IMAGE_COUNT), eps=EPS, **options)


def route_by_argmax(router, first, second):
    return torch.where(router.argmax(1, keepdim=True) == 0, first + torch.tensor([100, 0]), second)


def route_by_comparison(router, first, second):
    return torch.where(router[:, :1] > router[:, 1:], first + torch.tensor([100, 0]), second)


def route_in_loop(router, first, second):
    rows = zip(router, first + torch.tensor([100, 0]), second, strict=True)
    return torch.stack([choices[int(scores.argmax())] for scores, *choices in rows])


def vote_by_one_hot(*members):
    return sum(F.one_hot(logits.argmax(1), 2) for logits in members).float()


def vote_by_mode(*members):
    return F.one_hot(torch.stack(members).argmax(2).mode(0).values, 2).float()


@pytest.mark.parametrize("route", [route_by_argmax, route_by_comparison, route_in_loop])
def test_router_and_expert_are_attacked_together(route):
    model = ChannelModel(route)
    expected_robust = ~(model.can_flip[0] & model.can_flip[2])

    result = model.evaluate()

    assert not expected_robust.all()
    assert torch.equal(result.robust, expected_robust)


@pytest.mark.parametrize("vote", [vote_by_one_hot, vote_by_mode])
def test_majority_of_voters_is_flipped(vote):
    model = ChannelModel(vote)
    expected_robust = model.can_flip.sum(0) < 2

    result = model.evaluate()

    assert not expected_robust.all()
    assert torch.equal(result.robust, expected_robust)


@pytest.mark.parametrize("attacks", ["verdict", "fgsm"])
def test_router_is_named_and_fails_gate(attacks):
    result = ChannelModel(route_by_argmax).evaluate(attacks=attacks, out="out")

    assert "argmax in ChannelModel" in result.warnings[0]
    assert not result.meets(0.01)
    assert json.loads(Path("out/result.json").read_text())["discrete_steps"][0]["operation"] == "argmax"
