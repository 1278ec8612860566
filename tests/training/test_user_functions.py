import logging
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Linear
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2
from training_helpers import CPU, assert_identical, read_outcome, read_record

import askvit
from askvit import InputError
from askvit.classifiers.module import ModuleClassifier
from askvit.cli import main
from askvit.options import Recipe
from askvit.training import recipes
from askvit.training.methods.base import make_method
from askvit.training.user_functions import UserFunctions, UserLoss, UserTransform

FUNCTIONS_SOURCE = """
def compute_loss(logits, labels): return 7 + 0 * logits.sum(1)
def invert_images(images): return 1 - images
"""


def train_linear(out, **options):
    model = Linear(3, count=40)
    return askvit.train(model, model.data, out=out, epochs=2, **options)


def interrupt_second_epoch(status, fraction):
    if status.startswith("Epoch") and fraction > 0.6:
        raise KeyboardInterrupt


def add_noise(images, scale=0.1):
    return images + scale * random.random() * np.random.rand() * torch.randn_like(images)


def compute_focal_loss(logits, labels, gamma=2):
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    return (1 - (-cross_entropy).exp()) ** gamma * cross_entropy


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss, nn.CrossEntropyLoss(reduction="none")])
def test_mean_and_per_image_losses_equal_built_in_loss(loss):
    model = Linear(3, count=10)
    arguments = (ModuleClassifier(model, CPU), model.images, 1 - model.images, model.labels)

    actual = make_method(Recipe(), UserLoss.load(loss)).compute_loss(*arguments)

    torch.testing.assert_close(actual, make_method(Recipe()).compute_loss(*arguments))


def test_loss_receives_clean_logits():
    model = Linear(3, count=10)
    loss = UserLoss.load(lambda logits, labels, clean_logits: (logits - 2 * clean_logits).sum(1))

    actual = make_method(Recipe(), loss).compute_loss(
        ModuleClassifier(model, CPU), model.images, 1 - model.images, model.labels
    )

    torch.testing.assert_close(actual, (model(1 - model.images) - 2 * model(model.images)).sum())


@pytest.mark.parametrize(
    "options",
    [
        {"loss": lambda logits, labels, clean_logits: F.cross_entropy(logits + clean_logits, labels)},
        {"objective": "trades"},
        {"objective": "nuat"},
    ],
)
def test_clean_forward_pass_halves_a_memory_limited_batch(options, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "MAX_MICROBATCH_ACTIVATIONS", 4500)

    def get_batch_size(out, **options):
        model = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
        askvit.train(model, Linear(3, count=600).data, out=out, epochs=0.1, **options)
        return read_record(out)["config"]["batch_size"]

    single_pass_batch_size = get_batch_size(tmp_path / "single", loss=F.cross_entropy)

    assert get_batch_size(tmp_path / "double", **options) == single_pass_batch_size // 2


def test_torchvision_transform_is_sampled_for_each_image():
    torch.manual_seed(0)
    images = torch.rand(1, 1, 2, 2).expand(20, -1, -1, -1)

    transformed = UserTransform.load(v2.RandomHorizontalFlip()).transform_images(images)

    assert len(transformed.unique(dim=0)) == 2


def test_transform_decides_what_is_learned():
    model = Linear(3, count=40)
    initial_weight = model.weight.clone()

    askvit.train(model, model.data, out="a", epochs=1, eps=0, weight_decay=0, transform=torch.zeros_like)

    assert_identical(model.weight, initial_weight)  # its gradient is proportional to the pixels


def test_command_line_imports_functions(color_directory):
    Path("own.py").write_text(
        FUNCTIONS_SOURCE + "from torch.nn import *\nbuild = lambda: Sequential(Flatten(), Linear(192, 3))"
    )
    options = ["--loss", "own.py:compute_loss", "--transform", "own.py:invert_images", "--epochs", "0.1"]

    main(["train", "--model", "own.py:build", "--data", str(color_directory), "--out", "a", *options])

    assert read_record("a")["history"][0]["loss"] == pytest.approx(7)
    assert read_record("a")["config"]["transform"] == "own.py:invert_images"


@pytest.mark.parametrize(
    "options",
    [
        {"loss": compute_focal_loss, "transform": add_noise},
        {"balance": True, "cutmix": 0.5, "label_smoothing": 0.1, "awp": 0.01},
    ],
)
def test_resumed_run_equals_uninterrupted_run(options):
    train_linear("expected", **options)
    with pytest.raises(KeyboardInterrupt):
        train_linear("a", progress=interrupt_second_epoch, **options)

    train_linear("a", **options)

    assert read_outcome("a") == read_outcome("expected")


@pytest.mark.parametrize(
    ("option_name", "original", "changed"),
    [
        ("loss", partial(compute_focal_loss, gamma=2), partial(compute_focal_loss, gamma=2.1)),
        ("transform", partial(add_noise, scale=0.1), partial(add_noise, scale=0.11)),
    ],
)
def test_resuming_with_changed_function_is_rejected(option_name, original, changed):
    with pytest.raises(KeyboardInterrupt):
        train_linear("a", progress=interrupt_second_epoch, **{option_name: original})

    with pytest.raises(InputError, match=f"{option_name} is not the function that a started with"):
        train_linear("a", **{option_name: changed})


def test_function_with_own_generator_is_reported(caplog):
    rng = np.random.default_rng(0)
    functions = UserFunctions(transform=UserTransform.load(lambda images: images * rng.random()))

    with caplog.at_level(logging.WARNING, "askvit"):
        fingerprints = functions.compute_fingerprints(ModuleClassifier(Linear(), CPU), torch.ones(2, 1, 2, 2), False)

    assert fingerprints == {}
    assert "cannot repeat it exactly" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "focal"}, "must be a function or file.py:function"),
        ({"loss": lambda logits, labels: logits}, "one loss for each image, got torch.float32 of shape"),
        ({"loss": lambda logits, labels: logits.detach().sum()}, "without a gradient"),
        ({"loss": lambda logits: logits}, "fails with TypeError"),
        ({"transform": lambda images: images[:, :1]}, "must return a float tensor of shape"),
        ({"transform": v2.Normalize([0.5] * 3, [0.25] * 3)}, "remove any normalization"),
    ],
)
def test_invalid_function_is_rejected_before_training(options, message):
    with pytest.raises(InputError, match=message):
        train_linear("a", **options)

    assert not Path("a").exists()
