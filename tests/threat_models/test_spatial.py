import pytest
import torch
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import affine

from askvit import InputError
from askvit.threat_models.registry import make_threat_model, read_threat_model
from askvit.threat_models.spatial import Spatial


def make_image(height, width):
    return torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(0))


def render(image, *parameters):
    return Spatial().render_images(torch.tensor([parameters], dtype=torch.float32), image)


@pytest.mark.parametrize(("height", "width", "tolerance"), [(32, 32, 0), (9, 14, 2e-6)])
@pytest.mark.parametrize(("shift_x", "shift_y"), [(0, 0), (3, -1), (-2, 3)])
def test_integer_shift_equals_slicing(height, width, tolerance, shift_x, shift_y):
    image = make_image(height, width)
    padded_image = functional.pad(image, (3, 3, 3, 3))
    expected_image = padded_image[:, :, 3 - shift_y :, 3 - shift_x :][:, :, :height, :width]

    torch.testing.assert_close(render(image, 0, shift_x, shift_y), expected_image, atol=tolerance, rtol=0)


def test_rotation_by_90_degrees_equals_rot90():
    image = make_image(8, 8)

    torch.testing.assert_close(render(image, 90, 0, 0), image.rot90(1, (2, 3)))


def test_non_square_image_matches_torchvision():
    image = make_image(10, 17)
    expected_image = affine(image, -25, [1.5, -2], 1, [0, 0], InterpolationMode.BILINEAR, fill=None)

    torch.testing.assert_close(render(image, 25, 1.5, -2), expected_image)


@pytest.mark.parametrize(
    ("threat", "parameters", "expected_distance"),
    [
        (Spatial(), [-15.0, 1, 0], 0.5),
        (Spatial(), [15.0, 0, -6], 2),
        (Spatial(shift=0), [15.0, 0, 0], 0.5),
        (Spatial(shift=0), [0, 0.1, 0], torch.inf),
    ],
)
def test_distance_is_largest_fraction_of_a_limit(threat, parameters, expected_distance):
    assert threat.compute_distance(torch.tensor([parameters]), make_image(8, 8)) == expected_distance


def test_samples_span_the_limits():
    parameters = Spatial(0.5).sample_parameters(torch.empty(2000, 1, 1, 1), torch.Generator().manual_seed(0))

    expected_range = torch.tensor([[-15, -1.5, -1.5], [15, 1.5, 1.5]])
    torch.testing.assert_close(torch.stack(parameters.aminmax(dim=0)), expected_range, rtol=0.01, atol=0)


@pytest.mark.parametrize(("side", "expected_shift"), [(8, 1), (28, 3), (32, 3), (224, 24)])
def test_default_shift_follows_the_image(side, expected_shift):
    assert make_threat_model(threat="spatial", shape=(3, side, side)) == Spatial(1, 30, expected_shift)


def test_record_round_trips():
    assert read_threat_model(Spatial(0.5, 10, 2).to_dict()) == Spatial(0.5, 10, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("degrees=-5", "one non-negative number"),
        ("degrees=10,20", "one non-negative number"),
        ("degrees=0:shift=0", "allow no change"),
        ("eps=30", "at most 180 degrees"),
        ("shift=32", "below 32 pixels"),
    ],
)
def test_invalid_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make_threat_model(threat=f"spatial:{settings}", shape=(3, 32, 32))
