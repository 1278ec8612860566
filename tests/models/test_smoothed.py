import pytest
import torch
from helpers import Linear, Wrapped
from torch import nn

import askvit

MODEL = Linear(count=6)
COLOR_MODEL = Wrapped(nn.Identity(), before=lambda images: images.mean((2, 3)))


def test_small_noise_keeps_predictions():
    assert torch.equal(askvit.load(MODEL, sigma=1e-4).predict(MODEL.images), MODEL.labels)


def test_classifier_abstains_on_decision_boundary():
    torch.manual_seed(0)

    assert askvit.load(MODEL, sigma=0.5).predict(torch.full((2, 3, 6, 6), 0.5)).tolist() == [-1, -1]


def test_call_returns_vote_fractions():
    vote_fractions = askvit.load(MODEL, sigma=1e-4)(MODEL.images)

    assert torch.equal(vote_fractions, nn.functional.one_hot(MODEL.labels).float())


def test_each_call_draws_fresh_noise():
    smoothed_model = askvit.load(MODEL, sigma=1)

    assert not torch.equal(smoothed_model(MODEL.images), smoothed_model(MODEL.images))


def test_smoothing_without_sigma_is_refused():
    with pytest.raises(askvit.InputError, match="sigma is required"):
        askvit.load(MODEL, smoothed=True)


@pytest.mark.parametrize(("sigma", "expected_name"), [(0.1, "0"), (1e4, "(abstained)")])
def test_predict_classifies_files_or_abstains(color_directory, sigma, expected_name):
    (prediction,) = askvit.predict(COLOR_MODEL, color_directory / "red/0.png", sigma=sigma)

    assert prediction.class_name == expected_name


def test_prediction_does_not_depend_on_other_files(color_directory):
    paths = [color_directory / "blue/0.png", color_directory / "red/0.png"]

    assert askvit.predict(COLOR_MODEL, paths, sigma=5)[1:] == askvit.predict(COLOR_MODEL, paths[1], sigma=5)
