import pytest
import torch
from attack_cases import run_attack
from helpers import Linear, Wrapped

from askvit.attacks.black_box.rays import Blocks


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 5, 12), (2, 1, 1)])
def test_the_finest_blocks_are_the_single_values(shape):
    blocks = Blocks.create(torch.zeros(1, *shape))
    value_count = torch.Size(shape).numel()

    masks = blocks.get_masks(torch.arange(len(blocks))[-value_count:]).flatten(1).float()

    assert torch.equal(masks @ masks.T, torch.eye(value_count))


def test_blocks_are_rectangles():
    blocks = Blocks.create(torch.zeros(1, 1, 6, 10))

    masks = blocks.get_masks(torch.arange(len(blocks)))[:, 0]

    assert torch.equal(masks, masks.any(2, keepdim=True) & masks.any(1, keepdim=True))


def test_rays_finds_the_exact_robust_set_of_a_linear_model():
    model = Linear(3, shape=(1, 3, 4), count=40)
    eps = model.get_median_eps("linf")

    output = run_attack(model, model.data, "rays:queries=500", eps)

    assert torch.equal(output.broken, model.compute_distances("linf") <= eps)


def test_rays_queries_all_images_in_each_batch():
    model = Linear(count=6)
    batch_sizes = []
    recording_model = Wrapped(model, lambda images: batch_sizes.append(len(images)) or images)

    output = run_attack(recording_model, model.data, "rays:queries=50", 1e-6)

    assert output.queries.tolist() == [50] * 6
    assert batch_sizes[-51:] == [6] * 51  # the last batch verifies
