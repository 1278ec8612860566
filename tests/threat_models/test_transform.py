import random
from functools import partial

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from askvit import InputError
from askvit.threat_models.registry import make_threat_model, read_threat_model

SHAPE = (3, 6, 8)
CLEAN = torch.rand(4, *SHAPE, generator=torch.Generator().manual_seed(0))
SEEDS = torch.arange(4)
RANDOM_FUNCTIONS = [
    lambda images: images * torch.rand_like(images),
    lambda images: images * np.random.rand(),
    lambda images: images * random.random(),
    v2.ColorJitter(0.5, 0.5),
]


def make_transform(function, eps=None):
    return make_threat_model(eps, threat=function, shape=SHAPE)


def scale(images, factor):
    return images * factor


@pytest.mark.parametrize("function", RANDOM_FUNCTIONS)
def test_seed_reproduces_a_draw_in_another_batch(function):
    threat = make_transform(function)

    assert torch.equal(threat.render_images(SEEDS[2:], CLEAN[2:]), threat.render_images(SEEDS, CLEAN)[2:])


@pytest.mark.parametrize("function", RANDOM_FUNCTIONS)
def test_each_image_has_a_draw_of_its_own(function):
    images = make_transform(function).render_images(SEEDS, CLEAN[:1].expand_as(CLEAN))

    assert len(images.unique(dim=0)) == len(CLEAN)


def test_global_generators_are_restored():
    def draw_after(action):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        action()
        return random.random(), np.random.rand(), float(torch.rand(()))

    assert draw_after(make_transform(RANDOM_FUNCTIONS[0]).to_dict) == draw_after(lambda: None)


@pytest.mark.parametrize(
    ("function", "expected_count"),
    [(torch.sqrt, 1), (v2.RandomHorizontalFlip(1), 1), (v2.RandomHorizontalFlip(0.01), 100)],
)
def test_only_a_random_function_is_drawn_repeatedly(function, expected_count):
    assert make_transform(function).draw_count == expected_count


def test_in_place_function_leaves_clean_images_unchanged():
    clean = CLEAN.clone()

    make_transform(lambda images: images.zero_()).render_images(SEEDS, clean)

    assert torch.equal(clean, CLEAN)


def test_flipped_array_is_accepted():
    threat = make_transform(lambda images: images.numpy()[..., ::-1])

    assert torch.equal(threat.render_images(SEEDS, CLEAN), CLEAN.flip(3))


def test_uint8_output_has_a_full_scale_of_255():
    threat = make_transform(v2.ToDtype(torch.uint8, scale=True))

    torch.testing.assert_close(threat.render_images(SEEDS, CLEAN), CLEAN, atol=1 / 255, rtol=0)


@pytest.mark.parametrize(
    ("function", "eps", "expected_factor"),
    [
        (scale, 0.5, 0.5),
        (lambda images, factor=0.25: images * factor, None, 0.25),
        (partial(scale, factor=0.75), None, 0.75),
        (lambda images, inplace=False: images * (not inplace), None, 1),
        (lambda images, count: images / len(range(count)), 2, 0.5),
    ],
)
def test_second_parameter_takes_the_strength(function, eps, expected_factor):
    assert torch.equal(make_transform(function, eps).render_images(SEEDS, CLEAN), CLEAN * expected_factor)


@pytest.mark.parametrize(("function", "eps", "message"), [(scale, None, "no default"), (torch.sqrt, 2, "no strength")])
def test_eps_must_match_the_signature(function, eps, message):
    with pytest.raises(InputError, match=message):
        make_transform(function, eps)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (v2.CenterCrop(4), r"shape of its input, \(1, 3, 6, 8\), got \(1, 3, 4, 4\)"),
        (lambda images: None, "tensor or an array, got NoneType"),
        (lambda images: images * 255, "pixels in 0..1"),
        (lambda images: images * torch.nan, "pixels in 0..1"),
        (lambda images: images.size[0], "fails with TypeError"),
    ],
)
def test_faulty_function_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        make_transform(function).render_images(SEEDS, CLEAN)


def test_record_round_trips():
    record = make_transform(scale, 0.5).to_dict()

    assert read_threat_model(record).to_dict() == record


def test_threat_model_from_a_record_asks_for_the_function():
    stored_threat = read_threat_model(make_transform(scale, 0.5).to_dict())

    with pytest.raises(InputError, match=r"FILE\.py:scale:eps=0\.5"):
        make_threat_model(default=stored_threat, shape=SHAPE)


def test_spec_of_a_file_round_trips(tmp_path):
    (tmp_path / "mine.py").write_text("import torch\ndef fade(x, eps): return x * (1 - eps * torch.rand(()))\n")
    threat = make_transform(f"{tmp_path}/mine.py:fade:draws=7", eps=0.5)

    assert make_transform(threat.to_spec()).to_dict() == threat.to_dict() | {"eps": 0.5, "draws": 7}


def test_digest_differs_after_a_change_of_probability():
    digests = {make_transform(v2.RandomHorizontalFlip(p)).to_dict()["digest"] for p in (0.5, 0.5, 0.7)}

    assert len(digests) == 2


def test_digest_of_a_function_with_its_own_generator_is_stable():
    def fade(images):
        return images * np.random.default_rng().random()

    assert make_transform(fade).to_dict() == make_transform(fade).to_dict()
