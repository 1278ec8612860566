import logging

import numpy as np
import pytest
import timm
import torch
from helpers import Linear, Wrapped
from torch import nn
from torch.nn import functional as F

import askvit
from askvit.adaptive.tracing import find_discrete_steps

MODEL = Linear(4, count=4)


def keep_top_k_by_scatter(images):
    values, indices = images.flatten(1).topk(30)
    return torch.zeros_like(images.flatten(1)).scatter(1, indices, values)


def keep_top_k_by_threshold(images):
    features = images.flatten(1)
    return features * (features >= features.topk(30).values[:, -1:])


def exit_early(logits):
    return torch.stack([row if row.softmax(0).max() > 0.9 else row.flip(0) for row in logits])


def exit_early_on_item(logits):
    return torch.stack([row if row.softmax(0).max().item() > 0.9 else row.flip(0) for row in logits])


def vote_in_python(logits):
    return torch.eye(4)[logits.argmax(1).tolist()] + 0 * logits


def assign_to_view(images):
    output = torch.zeros(images.shape)
    output[:, :].copy_(images)
    return output.round()


def validate_range(images):
    assert not images.isnan().any()
    if images.min() < 0 or images.max().item() > 1:
        raise ValueError("The pixels must be in [0, 1].")
    return images


def log_prediction(logits):
    logging.getLogger("model").debug("%s %s", logits.argmax(1).tolist(), logits.detach().numpy())
    return logits


def join_two_branches(images):
    centered = images - 0.5
    return (centered > 0) * (centered + 1) + (centered <= 0) * centered.exp()


def find_steps(**transforms):
    return find_discrete_steps(Wrapped(MODEL, **transforms), MODEL.images)


@pytest.mark.parametrize(
    ("transforms", "expected_operation"),
    [
        ({"before": lambda x: (x * 255).round() / 255}, "round"),
        ({"before": lambda x: (x * 8).floor_() / 8}, "floor"),
        ({"before": lambda x: (x * 8) // 1}, "floordiv"),
        ({"before": lambda x: (x * 255).to(torch.uint8) / 255}, "to"),
        ({"before": lambda x: (x > 0.5).float()}, "gt"),
        ({"before": lambda x: (x - 0.5).sign()}, "sign"),
        ({"before": nn.Threshold(0.5, 0)}, "threshold"),
        ({"before": lambda x: torch.bucketize(x, torch.linspace(0, 1, 9)) / 8}, "bucketize"),
        ({"before": lambda x: x + x.detach()}, "detach"),
        ({"before": lambda x: x + x.data}, "data"),
        ({"before": lambda x: x + torch.no_grad()(torch.square)(x)}, "no_grad"),
        ({"before": lambda x: x + torch.from_numpy(np.sqrt(x.detach().numpy()))}, "numpy"),
        ({"before": keep_top_k_by_scatter}, "topk"),
        ({"before": keep_top_k_by_threshold}, "ge"),
        ({"before": assign_to_view}, "round"),
        ({"after": lambda z: z + F.one_hot(z.argmax(1), 4)}, "argmax"),
        ({"after": lambda z: z + F.one_hot(z.max(1).indices, 4)}, "max"),
        ({"after": lambda z: torch.where(z[:, :1] > 0, z, -z)}, "gt"),
        ({"after": exit_early}, "gt"),
        ({"after": exit_early_on_item}, "item"),
        ({"after": vote_in_python}, "argmax"),
    ],
)
def test_discrete_step_is_found(transforms, expected_operation):
    hidden_steps = [step for step in find_steps(**transforms) if not step.is_bypassed]

    assert expected_operation in [step.key.operation for step in hidden_steps]


@pytest.mark.parametrize(
    "transforms",
    [
        {"before": lambda x: torch.where(x > 0.5, x - 0.5, 0.1 * (x - 0.5))},
        {"before": lambda x: (x - 0.5) * (x > 0.5)},
        {"before": lambda x: (x - 0.5).sign() * F.relu((x - 0.5).abs() - 0.1)},
        {"before": join_two_branches},
        {"before": validate_range},
        {"before": lambda x: x - x.max(1, keepdim=True)[0]},
        {"before": lambda x: x.sort(1).values},
        {"before": lambda x: x * (torch.arange(6).type_as(x) > 2)},
        {"before": lambda x: x * (MODEL.weight[0, :6].round() > 0)},
        {"after": lambda z: (z - z.amax(1, keepdim=True).detach()).softmax(1)},
        {"after": log_prediction},
    ],
)
def test_continuous_model_raises_no_alarm(transforms):
    assert find_steps(**transforms) == []


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext", "test_nfnet", "test_byobnet"])
def test_timm_network_raises_no_alarm(name):
    network = timm.create_model(name).eval()

    assert find_discrete_steps(network, torch.rand(2, 3, 160, 160), image_count=2) == []


def test_step_is_named_with_its_module():
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Hardshrink(0.5)), MODEL)

    (step,) = find_discrete_steps(model, MODEL.images)

    assert str(step) == "comparison (hardshrink) in 1.0 (Hardshrink)"


def test_step_inside_exported_program_is_found():
    program = torch.export.export(Wrapped(MODEL, torch.round), (MODEL.images,))

    steps = find_discrete_steps(program.module(), MODEL.images, image_count=4)

    assert [step.key.operation for step in steps] == ["round"]


@pytest.mark.parametrize(
    "quantize", [lambda x: x + ((x * 255).round() / 255 - x).detach(), askvit.BPDA(lambda x: (x * 255).round() / 255)]
)
def test_own_straight_through_gradient_is_recognized(quantize):
    assert [step.is_bypassed for step in find_steps(before=quantize)] == [True]
