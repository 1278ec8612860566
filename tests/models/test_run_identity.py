"""A run knows the function that it trained and its training images, by any route to its weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import TINY_SWITCHES
from safetensors.torch import load_file, save_file
from torch import nn

import askvit
from askvit import InputError
from askvit.models import runs
from askvit.models.identity import make_probe_images

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"
DATA = (torch.rand(60, 3, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 3)
PREPROCESSING = {"mean": 0.4, "std": 0.2, "classes": "a,b,c"}


def make_network(activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), activation(), nn.Flatten(), nn.Linear(32, 3))


def train_network(network, out, **options):
    return askvit.train(network, DATA, out=out, epochs=2, eps=0, batch_size=16, **options)


def interrupt_after_first_epoch(description, done):
    if description.startswith("Epoch") and done < 1:
        raise KeyboardInterrupt


def train_unfinished_run(network, out):
    with pytest.raises(KeyboardInterrupt):
        train_network(network, out, progress=interrupt_after_first_epoch)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("identity")
    train_network(make_network(), out, **PREPROCESSING)
    return out


def get_weights_path(run_directory, route):
    if route == "symlink":
        Path("link.pt").symlink_to(run_directory / runs.BEST_WEIGHTS_FILE)
        return Path("link.pt")
    if route == "copy":
        return Path(shutil.copy(run_directory / runs.BEST_WEIGHTS_FILE, "copy.safetensors"))
    return run_directory / route


ROUTES = pytest.mark.parametrize("route", ["", runs.BEST_WEIGHTS_FILE, runs.LAST_WEIGHTS_FILE, "symlink", "copy"])


def test_probe_images_keep_their_values():
    assert (make_probe_images((3, 8, 8)) * 255).round().sum() == 93667


@ROUTES
def test_every_route_gives_metadata_of_run(run_directory, route):
    expected = runs.read_model_metadata(run_directory)

    metadata = askvit.load(make_network(), weights=get_weights_path(run_directory, route)).metadata

    assert metadata.class_names == ("a", "b", "c")
    assert metadata.normalization == {"mean": [0.4], "std": [0.2]}
    assert metadata.preprocessing == expected.preprocessing
    torch.testing.assert_close(metadata.training_image_hashes.to_tensors(), expected.training_image_hashes.to_tensors())
    assert metadata.warnings == ()


@ROUTES
def test_every_route_excludes_training_images(run_directory, route):
    result = askvit.evaluate(make_network(), DATA, weights=get_weights_path(run_directory, route), eps=0)

    assert result.image_count == 12


@ROUTES
def test_every_route_refuses_changed_code(run_directory, route):
    with pytest.raises(InputError, match=r"is not the one that .* trained"):
        askvit.load(make_network(nn.Hardtanh), weights=get_weights_path(run_directory, route))


@pytest.mark.parametrize("route", [runs.LAST_WEIGHTS_FILE, "symlink"])
def test_weights_file_of_earlier_release_finds_its_run(route):
    run_directory = GOLDEN_DIRECTORY / "format_1/registered_run"
    expected = runs.read_model_metadata(run_directory)

    metadata = askvit.load(expected.architecture["name"], weights=get_weights_path(run_directory, route)).metadata

    assert metadata.preprocessing == expected.preprocessing
    assert metadata.training_image_hashes.digests == expected.training_image_hashes.digests


def test_copy_keeps_switches_and_input_size(run):
    model = askvit.load("ask_vit_nano", weights=get_weights_path(run, "copy"))

    assert model.metadata.preprocessing.shape == (3, 8, 8)


def test_copy_in_another_run_directory_keeps_own_metadata(run, run_directory):
    shutil.copytree(run, "other")
    shutil.copy(run_directory / runs.LAST_WEIGHTS_FILE, "other")

    assert askvit.load(make_network(), weights=Path("other", runs.LAST_WEIGHTS_FILE)).metadata.class_names == (
        "a",
        "b",
        "c",
    )


def test_weights_file_holds_no_data_path(run, color_directory):
    assert str(color_directory).encode() not in (run / runs.BEST_WEIGHTS_FILE).read_bytes()


def test_stored_preprocessing_may_be_repeated(run_directory):
    expected = askvit.load(make_network(), weights=run_directory)(DATA[0])

    actual = askvit.load(make_network(), weights=run_directory / runs.BEST_WEIGHTS_FILE, **PREPROCESSING)(DATA[0])

    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "conversion",
    [
        {"dtype": torch.float64},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
        {"memory_format": torch.channels_last},
    ],
    ids=str,
)
def test_other_precision_or_memory_format_is_accepted(run_directory, conversion):
    assert askvit.load(make_network().to(**conversion), weights=run_directory).metadata.is_trained


def test_callers_autocast_is_ignored(run_directory):
    with torch.autocast("cpu", torch.bfloat16):
        assert askvit.load(make_network(), weights=run_directory).metadata.is_trained


def test_model_that_is_random_in_eval_mode_stores_no_logits():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    train_network(make_network(Noise), "run")

    assert runs.read_probe_logits(Path("run", runs.BEST_WEIGHTS_FILE)) is None


def test_differently_rebuilt_network_is_refused(run):
    shutil.copytree(run, "edited")
    record = json.loads(Path("edited/run.json").read_text())
    record["model"]["architecture"]["options"]["heads"] = [TINY_SWITCHES["heads"] // 2]
    Path("edited/run.json").write_text(json.dumps(record))

    with pytest.raises(InputError, match="logits on probe images"):
        askvit.load("edited")


def test_resuming_with_changed_code_is_refused_and_keeps_checkpoint():
    train_unfinished_run(make_network(), "run")
    expected_bytes = Path("run/checkpoint.askvit").read_bytes()

    with pytest.raises(InputError, match="is not the one that run trained"):
        train_network(make_network(nn.Hardtanh), "run")

    assert Path("run/checkpoint.askvit").read_bytes() == expected_bytes


@ROUTES
def test_unfinished_run_gives_warning(route):
    train_unfinished_run(make_network(), "run")

    result = askvit.evaluate(make_network(), DATA, weights=get_weights_path(Path("run").resolve(), route), eps=0)

    assert runs.UNFINISHED_WARNING in result.warnings


def test_module_interrupted_in_place_has_warning_until_run_finishes():
    network = make_network()
    train_unfinished_run(network, "run")
    assert askvit.load(network).metadata.warnings == (runs.UNFINISHED_WARNING,)

    train_network(network, "run")

    assert askvit.load(network).metadata.warnings == ()


def test_fine_tuned_run_does_not_inherit_unfinished_warning():
    train_unfinished_run(make_network(), "run")

    model = train_network(make_network(), "tuned", weights="run")

    assert model.metadata.warnings == ()
    assert runs.read_model_metadata(Path("tuned")).warnings == ()


def test_fine_tuned_run_records_checkpoint_entry_but_does_not_inherit_note():
    torch.save({"net": make_network().state_dict()}, "checkpoint.pt")

    model = train_network(make_network(), "tuned", weights="checkpoint.pt")

    assert model.metadata.notes == ()
    assert "entry net" in json.loads(Path("tuned/run.json").read_text())["source_notes"][0]


def test_copy_without_index_gives_warning_that_fine_tuning_inherits(monkeypatch):
    monkeypatch.setattr(runs, "MAX_EMBEDDED_INDEX_BYTES", 0)
    train_network(make_network(), "run")
    copy_path = get_weights_path(Path("run"), "copy")

    train_network(make_network(), "tuned", weights=str(copy_path))

    assert askvit.load(make_network(), weights="run/last.safetensors").metadata.warnings == ()
    assert askvit.load(make_network(), weights=copy_path).metadata.warnings == (runs.INCOMPLETE_INDEX_WARNING,)
    assert runs.read_model_metadata(Path("tuned")).warnings == (runs.INCOMPLETE_INDEX_WARNING,)


def test_bare_state_dict_of_run_loads_into_changed_code(run_directory):
    save_file(load_file(run_directory / runs.BEST_WEIGHTS_FILE), "bare.safetensors")

    assert askvit.load(make_network(nn.Hardtanh), weights="bare.safetensors").metadata.class_names is None
