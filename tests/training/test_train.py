from pathlib import Path

import pytest
import torch
from helpers import TINY_SWITCHES, make_cnn, write_classes
from safetensors.torch import load_file
from torch import nn
from training_helpers import assert_identical, read_record, train_cnn

import askvit
from askvit import InputError
from askvit.cli import main
from askvit.threat_models.lp import Linf

MODEL_SOURCE = """
from torch.nn import *
def make_mlp(): return Sequential(Flatten(), Linear(192, 8), ReLU(), Linear(8, 5))
def make_convolution(): return Sequential(Conv2d(3, 5, 8), Flatten())
"""


def make_linear_module():
    """Return a module for the color images with zero weights, since random ones can classify those images by chance."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    nn.init.zeros_(module[1].weight)
    return module


def test_run_directory_records_training(run):
    record = read_record(run)

    assert record["finished"]
    assert [round(metrics["epoch"]) for metrics in record["history"]] == [1, 2, 3, 4]
    assert record["images"] == {"training": 78, "validation": 18, "held_out": 24, "examples": 0}
    assert record["model"]["architecture"]["options"]["depths"] == [1]


def test_run_is_robust_under_its_stored_threat_model(run):
    result = askvit.evaluate(run, attacks="pgd")

    assert result.threat == Linf(4 / 255)
    assert result.robust_accuracy == 1


def test_finished_run_is_never_overwritten(run, color_directory):
    with pytest.raises(InputError, match="never overwritten"):
        askvit.train(data=color_directory, out=run)


def test_seed_alone_determines_weights(color_directory):
    rng_state = torch.get_rng_state()

    first, second = (
        askvit.train(data=color_directory, out=out, epochs=0.3, switches=TINY_SWITCHES).state_dict() for out in "ab"
    )

    assert_identical(first, second)
    assert_identical(torch.get_rng_state(), rng_state)
    assert_identical(askvit.load("a").state_dict(), first)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_step_uses_weights_of_previous_step(precision):
    """Without normalization layers, only the layers that autocast converts can learn."""
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    images = 0.1 * torch.rand(200, 1, 12, 12)
    images[labels == 1, :, :6] += 0.8
    module = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 144, 2))

    askvit.train(module, (images, labels), out="run", eps=0, epochs=2, lr=1e-3, precision=precision)

    assert read_record("run")["history"][-1]["loss"] < 0.1


def test_module_with_batch_norm_1d_trains_in_place_on_odd_image_count():
    module, data = make_cnn(count=17)

    model = askvit.train(module, data, out="a", epochs=1, batch_size=8)

    assert model.network is module
    assert module[0].weight.is_contiguous()
    assert askvit.evaluate(module, data, eps=0).image_count == 3  # the module carries its training image hashes


def test_run_of_module_loads_only_into_module():
    module, data = make_cnn(count=17)
    model = askvit.train(module, data, out="a", epochs=1, eps=0)

    assert_identical(askvit.load(make_cnn(seed=1)[0], weights="a")(data[0]), model(data[0]))
    assert load_file("a/last.safetensors").keys() == module.state_dict().keys()
    with pytest.raises(InputError, match="own module"):
        askvit.load("a")


def test_budget_in_minutes_finishes_run(color_directory):
    askvit.train(data=color_directory, out="a", minutes=0.002, switches=TINY_SWITCHES, precision="bf16")

    assert read_record("a")["finished"]
    assert read_record("a")["config"]["epochs"] is None


def test_trained_run_gets_new_head_and_keeps_its_hashes(run):
    write_classes(Path("data"), {"dark": (30, 30, 30), "light": (220, 220, 220)}, count=10)

    askvit.train(run, "data", out="a", epochs=1)

    model = askvit.load("a")
    assert model(torch.rand(1, 3, 8, 8)).shape == (1, 2)
    assert model.metadata.training_image_hashes.digests > askvit.load(run).metadata.training_image_hashes.digests


def test_examples_of_test_images_are_rejected(run, color_directory):
    askvit.attack(run, out="examples", attacks="fgsm")

    with pytest.raises(InputError, match="24 of the examples were made from test images"):
        askvit.train(data=color_directory, examples="examples", out="a", switches=TINY_SWITCHES)


def test_examples_are_mixed_in_without_those_of_validation_images(run, color_directory):
    askvit.attack(run, out="examples", attacks="fgsm", split="train")

    askvit.train(data=color_directory, examples="examples", out="a", epochs=0.2, switches=TINY_SWITCHES)

    assert read_record("a")["images"]["examples"] == 78


def test_module_for_other_classes_gets_new_head_and_hardening_lr(color_directory):
    Path("own.py").write_text(MODEL_SOURCE)
    images = torch.rand(2, 3, 8, 8)

    model = askvit.train("own.py:make_mlp", color_directory, out="a", epochs=1)

    loaded_model = askvit.load("own.py:make_mlp", weights="a")
    assert_identical(loaded_model(images), model(images))
    assert loaded_model.metadata.class_names == ("blue", "green", "red")
    assert read_record("a")["config"]["lr"] == 4e-3


def test_module_above_chance_accuracy_gets_lower_lr(color_directory):
    module = make_linear_module()
    askvit.train(module, color_directory, out="untrained", epochs=4, eps=0)

    askvit.train(
        nn.Sequential(*module), color_directory, out="trained", epochs=1, eps=0
    )  # the weights without the metadata

    assert read_record("untrained")["config"]["lr"] == 6e-3
    assert read_record("trained")["config"]["lr"] == 6e-4


def test_module_without_replaceable_head_is_rejected(color_directory):
    Path("own.py").write_text(MODEL_SOURCE)

    with pytest.raises(InputError, match="does not end in a Linear layer"):
        askvit.train("own.py:make_convolution", color_directory, out="a")


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("ask-vit", ("adamw", 5e-4, 32, 0.05, "mixed", True, 8 / 255)),
        ("resnet-se-vit", ("adamw", 0.02, 64, 0.05, "plain", False, 0)),
    ],
)
def test_paper_recipe_has_published_settings(recipe, expected, color_directory):
    askvit.train(make_linear_module(), color_directory, out="a", recipe=recipe, epochs=1)

    config = read_record("a")["config"]
    names = ("optimiser", "lr", "batch_size", "weight_decay", "objective", "patch_crop", "eps")
    assert tuple(config[name] for name in names) == expected


@pytest.fixture
def config_file(color_directory):
    """With a byte order mark and CRLF line endings."""
    lines = [
        f"Data = '{color_directory}'",
        "",
        'eps = "2/255"',
        "epochs = 0.1",
        "seed = 3",
        "weight-decay = 0",
        "flip = false",
    ]
    lines += ["[switches]", "widths = 32", "depths = [1]", "heads = 2"]
    Path("config.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return "config.toml"


def test_config_file_gives_same_run_in_python_and_on_command_line(config_file):
    askvit.train(config=config_file, out="a")
    main(["train", "--config", config_file, "--out", "b"])

    record = read_record("a")
    assert record["config"] == read_record("b")["config"]
    assert record["model"] == read_record("b")["model"]
    assert record["config"]["seed"] == 3
    assert record["model"]["architecture"]["options"]["depths"] == [1]


def test_flags_override_config_file(config_file):
    main(["train", "--config", config_file, "--out", "a", "--seed", "0", "--flip"])

    config = read_record("a")["config"]
    assert [config["eps"], config["seed"], config["flip"]] == [2 / 255, 0, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trades_beta": 1}, "trades_beta=1 needs objective='trades', got objective='n-fgsm'"),
        ({"objective": "trade"}, "Did you mean trades"),
        ({"ema": 0.999}, "not a decay"),
        ({"objective": "trades", "attack_steps": 1}, "2 or more"),
        ({"objective": "mixed", "attack": "pgd,fgsm"}, "exactly one attack"),
        ({"objective": "mixed", "attack": "verdict"}, "verdict"),
        ({"batch_size": 4, "accumulate": 3}, "batch_size=4 cannot be split into 3"),
    ],
)
def test_invalid_option_is_named_and_creates_no_directory(options, message):
    with pytest.raises(InputError, match=message):
        train_cnn(None, **options)

    assert not Path("runs").exists()


def test_training_report_draws_curves_and_escapes_name():
    train_cnn("<b>")

    page = Path("<b>/training.html").read_text()
    assert page.count("<polyline") == 4
    assert "<b>" not in page


def test_tensorboard_receives_losses():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_cnn("a", eps=0, tensorboard=True)

    events = EventAccumulator("a/tensorboard").Reload().Scalars("loss")
    expected_losses = [metrics["loss"] for metrics in read_record("a")["history"]]
    assert [event.value for event in events] == pytest.approx(expected_losses)
