import json

import pytest
import torch

from askvit.errors import InputError
from askvit.threat_models.corruptions.rendering import corrupt_images
from askvit.threat_models.corruptions.threat_model import NAMES, Corruptions
from askvit.threat_models.registry import make_threat_model, read_threat_model

SHAPE = (3, 8, 8)


def sample_parameters(threat, image_count=300):
    return threat.sample_parameters(torch.zeros(image_count, *SHAPE), torch.Generator().manual_seed(0))


def test_default_has_15_corruptions_at_5_severities():
    assert len(set(make_threat_model(threat="corruptions", shape=SHAPE).get_conditions())) == 75


@pytest.mark.parametrize("names", ["fog+snow", "snow,fog", "Fog+snow+fog"])
def test_only_selects_corruptions_in_the_conventional_order(names):
    threat = make_threat_model(threat=f"corruptions:severity=1:only={names}")

    assert threat.get_conditions() == [("snow", 1), ("fog", 1)]


def test_exclude_removes_corruptions():
    assert make_threat_model(threat="corruptions:exclude=jpeg-compression").names == list(NAMES[:-1])


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        ("corruptions:only=fogg", SHAPE, "Did you mean fog"),
        ("corruptions:only=fog:exclude=fog", SHAPE, "leaves no corruption"),
        ("corruptions:severity=6", SHAPE, "integer up to 5, got 6"),
        ("corruptions:severity=2.5", SHAPE, "integer up to 5, got 2.5"),
        ("corruptions", (1, 1, 20), "at least 4 x 4 pixels, got 1 x 20"),
    ],
)
def test_invalid_setting_is_refused(spec, shape, message):
    with pytest.raises(InputError, match=message):
        make_threat_model(threat=spec, shape=shape)


def test_record_round_trips():
    threat = Corruptions(3, only="fog+snow")

    assert read_threat_model(json.loads(json.dumps(threat.to_dict()))) == threat


def test_spec_round_trips():
    threat = Corruptions(3, exclude="fog+snow")

    assert make_threat_model(threat=threat.to_spec()) == threat


def test_samples_cover_the_selected_corruptions():
    name_indices = sample_parameters(Corruptions(exclude="gaussian_noise"))[:, 0]

    assert name_indices.unique().tolist() == list(range(1, 15))


def test_samples_have_the_highest_severity():
    assert sample_parameters(Corruptions(3))[:, 1].unique().tolist() == [3]


def test_severity_zero_renders_the_clean_images():
    threat = Corruptions(0)
    clean = torch.rand(4, *SHAPE)

    assert torch.equal(threat.render_images(sample_parameters(threat, 4), clean), clean)


def test_mixed_batch_renders_each_image_with_its_own_parameters():
    clean = torch.rand(3, *SHAPE)
    parameters = torch.tensor([[0, 2, 7], [NAMES.index("contrast"), 5, 8], [0, 2, 9]])
    expected = [
        corrupt_images(image[None], NAMES[name_index], severity, [seed])
        for image, (name_index, severity, seed) in zip(clean, parameters.tolist(), strict=True)
    ]

    assert torch.equal(Corruptions().render_images(parameters, clean), torch.cat(expected))


def test_only_selected_corruptions_within_the_severity_are_feasible():
    threat = Corruptions(2, only="gaussian_noise")
    parameters = torch.tensor([[0, 2, 0], [0, 3, 0], [1, 1, 0]])

    distance = threat.compute_distance(parameters, torch.zeros(3, *SHAPE))

    assert threat.is_feasible(distance).tolist() == [True, False, False]
