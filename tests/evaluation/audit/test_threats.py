import pytest
import torch
from torch import nn

from askvit.evaluation.audit.threats import choose_threats
from askvit.evaluation.context import open_evaluation_context
from askvit.models import Model, ModelMetadata
from askvit.options import AttackOptions
from askvit.storage.serialization import ignore_progress
from askvit.threat_models.patch import Patch

BUILT_IN_NAMES = ["linf", "l2", "l1", "l0", "patch", "spatial", "corruptions"]


def darken(images):
    return images / 2


def classify_brightness(images):
    return (images.mean((1, 2, 3)) > 0.5).long()


def choose_by_name(image_size=32, trained_threat=None, **options):
    model = Model(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), ModelMetadata("m", threat=trained_threat))
    data = (torch.full((1, 3, image_size, image_size), 0.5), [0])
    with open_evaluation_context(model, data, AttackOptions(**options), ignore_progress) as context:
        return {threat.name: threat for threat in choose_threats(context)}


@pytest.mark.parametrize(
    ("image_size", "expected"), [(32, [8 / 255, 0.5, 12, 20, 4, 1, 5]), (224, [4 / 255, 3, 255, 200, 28, 1, 5])]
)
def test_budgets_suit_image_size(image_size, expected):
    threats = choose_by_name(image_size)

    assert [threats[name].threat.eps for name in BUILT_IN_NAMES] == expected


def test_budget_of_training_is_kept():
    assert choose_by_name(trained_threat=Patch(7.0))["patch"].threat.eps == 7


def test_eps_replaces_budget_of_its_norm_with_curve():
    threats = choose_by_name(norm="l2", eps="1,2")

    assert [threat.eps for threat in threats["l2"].threat_models] == [1, 2]


@pytest.mark.parametrize(
    ("threat", "expected"),
    [
        ("all", BUILT_IN_NAMES),
        (["all", darken], [*BUILT_IN_NAMES, "transform"]),
        (f"{__file__}:darken,spatial", ["transform", "spatial"]),
        ("corruptions:severity=2, all", BUILT_IN_NAMES),
        ("linf,linf:eps=0.1", ["linf", "linf-2"]),
    ],
    ids=["all", "function", "file", "override", "repeated"],
)
def test_threat_option_lists_threat_models(threat, expected):
    assert list(choose_by_name(threat=threat)) == ["clean", *expected]


def test_threat_model_that_image_size_rules_out_is_unsupported():
    threats = choose_by_name(image_size=2)

    assert [name for name, threat in threats.items() if threat.unsupported_reason] == ["corruptions"]


def test_threat_models_without_label_only_attack_are_unsupported_for_labels():
    data = (torch.linspace(0, 1, 2).view(2, 1, 1, 1).expand(2, 3, 8, 8), [0, 1])

    with open_evaluation_context(classify_brightness, data, AttackOptions(), ignore_progress) as context:
        threats = choose_threats(context)

    assert [threat.name for threat in threats if threat.unsupported_reason] == ["l1", "l0", "patch"]
