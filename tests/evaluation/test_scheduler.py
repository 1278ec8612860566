"""Shards: their order, resuming, sharing among processes, and running out of memory."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TORCHRUN, Linear, Wrapped

import askvit
from askvit import InputError
from askvit.evaluation import context

MODEL = Linear(3, count=36)
OPTIONS = {"eps": "0.005,0.01", "attacks": "pgd:steps=2"}
LOGGING_MODEL_SOURCE = """
import os, torch
class Network(torch.nn.Module):
    def forward(self, images):
        if len(images) > 4 and not images[:, :, 2:].any():  # a shard of clean images
            with open(f"shards{os.getpid()}", "a") as log:
                print(os.environ.get("RANK"), len(images), file=log)
        return images[:, :, :2, :2].mean((2, 3)) * torch.tensor([0.7, 1, 1])
"""


def read_outcome(directory):
    record = json.loads(Path(directory, "result.json").read_text())
    return record["per_image"], record["pictures"], record["attacks"][0]["evidence"]


def interrupt_evaluation(model, description, min_fraction, **options):
    def raise_interrupt(current_description, fraction):
        if current_description == description and fraction > min_fraction:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        askvit.evaluate(model, MODEL.data, out="out", progress=raise_interrupt, **options)


def count_forward_images(**options):
    batch_sizes = []

    def record_batch_size(images):
        batch_sizes.append(len(images))
        return images

    askvit.evaluate(Wrapped(MODEL, record_batch_size), MODEL.data, **options)
    return sum(batch_sizes)


def make_oom_model(model, max_batch_size, error, failed_batch_sizes):
    def check_batch_size(images):
        if len(images) > max_batch_size:
            failed_batch_sizes.append(len(images))
            raise error
        return images

    return Wrapped(model, check_batch_size)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(context, "get_shard_size", lambda shape, device: 16)


@pytest.fixture
def unfinished_evaluation(small_shards, scratch_directory):
    """The directory "out" of an evaluation of `MODEL` that has finished two of its three shards."""
    interrupt_evaluation(MODEL, "Evaluating", 0.6, **OPTIONS)


@pytest.mark.usefixtures("small_shards")
def test_shards_are_merged_in_input_order():
    eps = MODEL.get_median_eps("linf")

    result = askvit.evaluate(MODEL, MODEL.data, eps=eps)

    assert torch.equal(result.robust, MODEL.compute_distances("linf") > eps)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("shard_size", "batch_size"), [(8, 3), (16, 64), (64, 7)])
def test_robust_images_depend_on_neither_shard_size_nor_batch_size(norm, shard_size, batch_size, monkeypatch):
    model = Linear(30, count=40, dtype=torch.float64)
    eps = model.get_median_eps(norm)
    monkeypatch.setattr(context, "get_shard_size", lambda shape, device: shard_size)

    result = askvit.evaluate(model, model.data, norm=norm, eps=eps, batch_size=batch_size)

    assert torch.equal(result.robust, model.compute_distances(norm) > eps)


def test_gpu_gets_larger_shards_of_large_images():
    sizes = [context.get_shard_size((3, 224, 224), torch.device(name)) for name in ("cpu", "cuda")]

    assert sizes == [55, 445]


def test_image_broken_at_smaller_eps_is_not_attacked_again():
    model = Linear(count=20)
    eps = model.get_median_eps("linf")
    robust_count = int((model.compute_distances("linf") > eps).sum())

    result = askvit.evaluate(model, model.data, eps=[eps, 2 * eps], attacks="fgsm")

    assert result.attacks[0].pass_counter.backward == 20 + robust_count


@pytest.mark.usefixtures("unfinished_evaluation")
def test_resumed_evaluation_skips_finished_shards():
    assert count_forward_images(out="out", **OPTIONS) < count_forward_images(out="expected", **OPTIONS) * 0.6


@pytest.mark.usefixtures("unfinished_evaluation")
def test_resumed_evaluation_gives_same_result():
    askvit.evaluate(MODEL, MODEL.data, out="expected", **OPTIONS)

    askvit.evaluate(MODEL, MODEL.data, out="out", **OPTIONS)

    assert read_outcome("out") == read_outcome("expected")
    assert {path.name for path in Path("out").iterdir()} == {"result.json", "report.html", "pictures.safetensors"}


@pytest.mark.usefixtures("unfinished_evaluation")
def test_evaluation_resumed_with_other_shard_size_scores_every_image(monkeypatch):
    monkeypatch.setattr(context, "get_shard_size", lambda shape, device: 20)
    askvit.evaluate(MODEL, MODEL.data, out="expected", **OPTIONS)

    askvit.evaluate(MODEL, MODEL.data, out="out", **OPTIONS)

    assert read_outcome("out") == read_outcome("expected")


@pytest.mark.usefixtures("small_shards")
def test_evaluation_resumed_in_gradient_check_gives_same_result():
    interrupt_evaluation(MODEL, "Checking the gradients", 0.4, eps=0.005)
    assert Path("out/progress.askvit/checking-0-0-0.pt").exists()
    askvit.evaluate(MODEL, MODEL.data, eps=0.005, out="expected")

    askvit.evaluate(MODEL, MODEL.data, eps=0.005, out="out")

    assert read_outcome("out") == read_outcome("expected")


@pytest.mark.usefixtures("unfinished_evaluation")
@pytest.mark.parametrize(
    ("model", "data", "options", "expected"),
    [
        (MODEL, MODEL.data, {"eps": 0.02}, "other threat"),
        (Linear(3, seed=1), MODEL.data, {}, "other weights"),
        (MODEL, Linear(3, count=36, seed=1).data, {}, "other data"),
    ],
    ids=["threat", "weights", "data"],
)
def test_unfinished_evaluation_refuses_other_setup(model, data, options, expected):
    with pytest.raises(InputError, match=f"unfinished evaluation with {expected}"):
        askvit.evaluate(model, data, out="out", **OPTIONS | options)


@pytest.mark.usefixtures("unfinished_evaluation")
def test_unfinished_evaluation_refuses_changed_code():
    shifted_model = Wrapped(MODEL, after=lambda logits: logits + torch.tensor([1, 0, 0]))

    with pytest.raises(InputError, match="same weights but other outputs"):
        askvit.evaluate(shifted_model, MODEL.data, out="out", **OPTIONS)


@pytest.mark.usefixtures("unfinished_evaluation")
def test_corrupt_shard_is_evaluated_again(caplog):
    askvit.evaluate(MODEL, MODEL.data, out="expected", **OPTIONS)
    Path("out/progress.askvit/evaluating-0.pt").write_bytes(b"truncated")

    askvit.evaluate(MODEL, MODEL.data, out="out", **OPTIONS)

    assert read_outcome("out") == read_outcome("expected")
    assert "evaluating-0.pt is corrupt" in caplog.text


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("can't allocate memory"), MemoryError()]
)
def test_out_of_memory_error_reduces_batch_size(error):
    model = Linear(3, count=30, dtype=torch.float64)
    eps = model.get_median_eps("linf")
    failed_batch_sizes = []

    result = askvit.evaluate(make_oom_model(model, 8, error, failed_batch_sizes), model.data, eps=eps)

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)
    assert 1 <= len(failed_batch_sizes) <= 5


def test_out_of_memory_error_on_one_image_is_input_error():
    with pytest.raises(InputError, match="out of memory on one image"):
        askvit.evaluate(make_oom_model(MODEL, 0, MemoryError(), []), MODEL.data)


def test_two_processes_score_each_shard_once_with_result_of_one():
    Path("model.py").write_text(LOGGING_MODEL_SOURCE)
    images = np.zeros((1041, 4, 4, 3), np.uint8)
    images[:, :2, :2] = np.random.default_rng(0).integers(0, 255, (1041, 2, 2, 3))
    labels = (images[:, :2, :2].mean((1, 2)) * [0.7, 1, 1]).argmax(1)
    np.savez("data.npz", images=images, labels=labels)
    flags = ["--data", "data.npz", "--eps", "0.05", "--attacks", "pgd:steps=2", "--batch-size", "512", "--out", "two"]

    process = subprocess.run(
        [*TORCHRUN, "-m", "askvit", "evaluate", "model.py:Network", *flags], capture_output=True, text=True
    )

    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Robust accuracy is") == 1
    ranks_and_sizes = sorted(line for path in Path().glob("shards*") for line in path.read_text().splitlines())
    assert ranks_and_sizes == ["0 17", "0 512", "1 512"]
    expected = askvit.evaluate("model.py:Network", "data.npz", eps=0.05, attacks="pgd:steps=2", out="one")
    assert 0.2 < expected.robust_accuracy < 0.9
    assert read_outcome("two") == read_outcome("one")
