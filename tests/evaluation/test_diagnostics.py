import pytest
import timm
import torch
from helpers import Linear, Wrapped

import askvit


def round_pixels(images):
    return (images * 255).round() / 255


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ({"before": lambda images: images + 0.01 * torch.randn_like(images)}, "different outputs"),
        ({"before": round_pixels}, "rounding (round) in Wrapped"),
        ({"after": lambda logits: logits.roll(1, 1)}, "chance"),
    ],
    ids=["stochastic", "discrete", "permuted"],
)
def test_warning_names_its_cause(transforms, expected):
    model = Linear(4, count=40)

    result = askvit.evaluate(Wrapped(model, **transforms), model.data, eps=0.02, attacks="fgsm")

    assert expected in " ".join(result.warnings)


def test_bare_timm_model_gives_warning():
    model = timm.create_model("test_resnet", num_classes=2)

    result = askvit.evaluate(model, (torch.rand(2, 3, 32, 32), [0, 1]), eps=0)

    assert "requires normalized input" in result.warnings[-1]


def test_autoattack_is_not_reliable_on_masked_gradients():
    model = Linear(count=6)

    result = askvit.evaluate(Wrapped(model, round_pixels), model.data, eps=0.3, attacks="autoattack")

    assert result.robust_accuracy == 0
    assert "Square" in result.warnings[1]
    assert not result.reliable
