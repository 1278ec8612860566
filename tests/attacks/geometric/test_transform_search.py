import json

import numpy as np
import pytest
import torch
from helpers import Linear

import askvit
from askvit import InputError

MODEL = Linear(classes=3, count=30)


def flip(images):
    return images.flip(3)


def darken(images, eps=0.25):
    return images * (1 - eps)


def is_correct(images):
    return MODEL(images).argmax(1) == MODEL.labels


def test_deterministic_function_gives_its_accuracy():
    result = askvit.evaluate(MODEL, MODEL.data, threat=flip)

    assert torch.equal(result.robust, is_correct(flip(MODEL.images)))
    assert result.reliable


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), lambda: np.random.default_rng().random()])
def test_random_function_gives_its_worst_case(draw):
    result = askvit.evaluate(MODEL, MODEL.data, threat=lambda images: flip(images) if draw() < 0.3 else images)

    assert torch.equal(result.robust, is_correct(flip(MODEL.images)))


def test_strength_gives_a_curve():
    result = askvit.evaluate(MODEL, MODEL.data, threat=darken, eps=[0.25, 0.5])

    expected_curve = {eps: float(is_correct(darken(MODEL.images, eps)).float().mean()) for eps in (0.25, 0.5)}
    assert result.curve == pytest.approx(expected_curve)


def test_record_names_the_function(tmp_path):
    askvit.evaluate(MODEL, MODEL.data, threat=darken, out=tmp_path)

    record = json.loads((tmp_path / "result.json").read_text())
    assert record["threat"]["text"] == "Transform darken at strength 0.25"


def test_resuming_refuses_a_changed_function_of_the_same_name(tmp_path):
    askvit.evaluate(MODEL, MODEL.data, threat=lambda images: images * 0.9, out=tmp_path)

    with pytest.raises(InputError, match="other threat"):
        askvit.evaluate(MODEL, MODEL.data, threat=lambda images: images * 0.91, out=tmp_path)
