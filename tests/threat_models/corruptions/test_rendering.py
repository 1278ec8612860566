import colorsys
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from askvit.threat_models.corruptions import blur, digital, filters, rendering, textures
from askvit.threat_models.corruptions.catalog import CORRUPTIONS
from askvit.threat_models.corruptions.context import RenderContext
from askvit.threat_models.corruptions.rendering import corrupt_images

LEVEL = 1 / 255
RANDOM_NAMES = [name for name in CORRUPTIONS if "noise" in name]
RANDOM_NAMES += ["glass_blur", "motion_blur", "snow", "frost", "fog", "elastic_transform"]


def make_images(count=2, shape=(3, 32, 32)):
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(0)) / 255


def make_constant_images(level, count=1, shape=(3, 32, 32)):
    return torch.full((count, *shape), level / 255)


def corrupt(images, name, severity):
    return corrupt_images(images, name, severity, range(len(images)))


def make_context(count):
    return RenderContext(range(count), 1, torch.device("cpu"))


def assert_within_one_level(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected).float(), atol=1.01 * LEVEL, rtol=0)


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 8, 8), (3, 9, 21), (4, 40, 33), (3, 90, 101)])
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_output_is_an_8_bit_image_of_the_input_shape(name, shape):
    images = make_images(1, shape)

    corrupted = corrupt(images, name, 5)

    torch.testing.assert_close(corrupted, (corrupted.view_as(images) * 255).round().clamp(0, 255) / 255)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_image_does_not_depend_on_its_batch(name):
    images = make_images(3)

    alone = corrupt_images(images[2:], name, 3, [2])

    assert_within_one_level(alone, corrupt(images, name, 3)[2:])


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_only_random_corruptions_depend_on_the_seed(name):
    first, second = corrupt(make_images(1).repeat(2, 1, 1, 1), name, 3)

    assert ((first - second).abs().max() > 2 * LEVEL) == (name in RANDOM_NAMES)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_input_is_not_modified(name):
    images = make_images()

    corrupt(images, name, 2)

    assert torch.equal(images, make_images())


def test_chunks_do_not_change_the_draws(monkeypatch):
    expected = corrupt(make_images(3), "gaussian_noise", 1)
    monkeypatch.setattr(rendering, "CPU_CHUNK_VALUES", 1)

    assert torch.equal(corrupt(make_images(3), "gaussian_noise", 1), expected)


@pytest.mark.parametrize(
    "name", [*(name for name in CORRUPTIONS if "blur" in name), "contrast", "elastic_transform", "pixelate"]
)
def test_constant_image_is_preserved(name):
    images = make_constant_images(173)

    assert torch.equal(corrupt(images, name, 5), images)


@pytest.mark.parametrize(
    ("size", "reference_size", "length_scale"),
    [((8, 8), 32, 1), ((32, 500), 32, 1), ((84, 84), 32, 84 / 32), ((85, 99), 224, 85 / 224), ((448, 448), 224, 2)],
)
def test_short_side_selects_and_scales_the_constants(size, reference_size, length_scale):
    assert (rendering.get_reference_size(*size), rendering.get_length_scale(*size)) == (reference_size, length_scale)


@pytest.mark.parametrize(("size", "expected_std"), [(32, 0.04), (224, 0.08)])
def test_gaussian_noise_has_the_published_std(size, expected_std):
    corrupted = corrupt(make_constant_images(128, shape=(3, size, 224)), "gaussian_noise", 1)

    assert float(corrupted.std()) == pytest.approx(expected_std, rel=0.02)


def test_shot_noise_has_the_poisson_variance():
    corrupted = corrupt(make_constant_images(102, count=16), "shot_noise", 5)

    assert float(corrupted.var()) == pytest.approx(0.4 / 50, rel=0.03)


@pytest.mark.parametrize("value", [0, 1])
def test_impulse_noise_sets_half_its_fraction_to_each_extreme(value):
    corrupted = corrupt(make_constant_images(128, count=16), "impulse_noise", 5)

    assert float((corrupted == value).float().mean()) == pytest.approx(0.035, rel=0.1)


def test_defocus_blur_of_radius_one_and_a_half_is_a_box_filter():
    images = make_images()

    expected = ndimage.uniform_filter(images.numpy(), (1, 1, 3, 3), mode="mirror")

    assert_within_one_level(corrupt(images, "defocus_blur", 5), expected)


def test_gaussian_blur_matches_scipy():
    images = make_images(1, (1, 9, 14))

    expected = ndimage.gaussian_filter(images.numpy(), (0, 0, 1.1, 1.1), mode="nearest")

    torch.testing.assert_close(filters.apply_gaussian_blur(images, 1.1), torch.from_numpy(expected))


@pytest.mark.parametrize("max_offset", [1, 3])
def test_pixel_copies_match_the_sequential_loop(max_offset):
    height, width = 17, 13
    offsets = make_context(1).sample_integers(2, height - 2 * max_offset, width - 2 * max_offset, high=2 * max_offset)
    offsets -= max_offset
    expected = np.arange(height * width).reshape(height, width)
    for row in range(height - max_offset, max_offset, -1):
        for column in range(width - max_offset, max_offset, -1):
            row_offset, column_offset = offsets[0, :, row - max_offset - 1, column - max_offset - 1].tolist()
            expected[row, column] = expected[row + row_offset, column + column_offset]

    assert blur.resolve_pixel_copies(offsets, max_offset)[0].tolist() == expected.ravel().tolist()


def test_horizontal_motion_blur_spreads_a_point_into_a_one_sided_gaussian():
    images = torch.zeros(1, 1, 5, 9)
    images[0, 0, 2, 6] = 1
    weights = torch.exp(-(torch.arange(5.0) ** 2) / 8)
    expected = torch.zeros_like(images)
    expected[0, 0, 2, 2:7] = (weights / weights.sum()).flip(0)

    torch.testing.assert_close(filters.blur_along_angles(images, torch.zeros(1), radius=2, sigma=2), expected)


def test_zoom_matches_scipy():
    images = make_images(1, (1, 20, 30))

    expected = ndimage.zoom(images[0, 0, 2:18, 3:27].numpy(), 1.25, order=1)

    torch.testing.assert_close(filters.zoom_center(images, 1.25)[0, 0], torch.from_numpy(expected))


def test_snow_without_flakes_whitens_black_to_its_closed_form():
    corrupted = corrupt(make_constant_images(0), "snow", 2)

    assert float(corrupted.min()) == pytest.approx((1 - 0.9) * 0.5, abs=LEVEL)


def test_frost_adds_the_mean_color_of_the_photographs():
    corrupted = corrupt(make_constant_images(0, count=200, shape=(3, 8, 8)), "frost", 5)

    expected = 0.45 * torch.tensor(textures.FROST_COLORS).mean(0)

    torch.testing.assert_close(corrupted.mean((0, 2, 3)), expected, atol=0.02, rtol=0)


def test_fog_spans_its_closed_form_range():
    corrupted = corrupt(make_constant_images(204), "fog", 4)

    assert_within_one_level(torch.stack(corrupted.aminmax()), [0.8 * 0.8 / 1.8, 0.8])


@pytest.mark.parametrize("color", [(0, 0, 0), (0.2, 0.4, 0.6), (0.8, 0.2, 0), (1, 1, 1)])
def test_brightness_adds_to_the_hsv_value(color):
    hue, saturation, value = colorsys.rgb_to_hsv(*color)
    images = torch.tensor(color).float().view(1, 3, 1, 1).repeat(1, 1, 4, 4)

    corrupted = corrupt(images, "brightness", 5)

    assert_within_one_level(corrupted[0, :, 0, 0], colorsys.hsv_to_rgb(hue, saturation, min(value + 0.3, 1)))


def test_contrast_scales_about_the_channel_means():
    images = make_images()
    means = images.mean((2, 3), keepdim=True)

    assert_within_one_level(corrupt(images, "contrast", 2), (images + means) / 2)


def test_elastic_transform_matches_scipy_on_the_same_draws():
    image = make_images(1, (1, 12, 17))
    context = make_context(1)
    center = np.array([8, 5.5])
    anchors = center + 4 * np.array([[1, 1], [1, -1], [-1, -1]])
    moved_anchors = anchors + context.sample_uniform(3, 2, low=-1.2, high=1.2)[0].numpy()
    noise = context.sample_uniform(2, 12, 17, low=-6, high=6)[0].numpy()
    rows, columns = np.indices((12, 17))
    inverse_map = np.linalg.solve(np.column_stack([moved_anchors, np.ones(3)]), anchors)
    x, y = np.tensordot(inverse_map.T, [columns, rows, np.ones_like(rows)], 1)
    warped = ndimage.map_coordinates(image[0, 0].numpy(), [y, x], order=1, mode="mirror")
    x_shifts, y_shifts = ndimage.gaussian_filter(noise, (0, 2.4, 2.4), truncate=3)
    expected = ndimage.map_coordinates(warped, [rows + y_shifts, columns + x_shifts], order=1, mode="reflect")

    transformed = digital.apply_elastic_transform(image, make_context(1), amplitude=0.5, sigma=0.2, max_shift=0.1)

    assert_within_one_level(transformed[0, 0], expected)


def test_autocast_does_not_change_the_images():
    expected = corrupt(make_images(), "elastic_transform", 3)

    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(corrupt(make_images(), "elastic_transform", 3), expected)


def test_pixelate_by_one_half_averages_blocks_of_four():
    images = make_images(1, (3, 86, 90))

    block_means = torch.nn.functional.avg_pool2d(images, 2)

    assert_within_one_level(corrupt(images, "pixelate", 2), block_means.repeat_interleave(2, 2).repeat_interleave(2, 3))


def test_jpeg_compression_matches_a_saved_file():
    images = make_images(1)
    file = BytesIO()
    Image.fromarray((images[0] * 255).round().byte().permute(1, 2, 0).numpy()).save(file, "JPEG", quality=40)

    expected = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255

    assert torch.equal(corrupt(images, "jpeg_compression", 5)[0], expected)
