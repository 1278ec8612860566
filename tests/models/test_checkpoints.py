"""Checkpoints load as people save them, or are refused with the cause. No code in them runs."""

import logging
import os
import subprocess
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import askvit
from askvit import InputError
from askvit.models.architectures.network import Normalize

IMAGES = torch.rand(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))
SAVE_FORMATS = pytest.mark.parametrize("use_zip", [True, False], ids=["zip", "before 1.6"])


class AttributeDict(dict):
    pass


class Payload:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def make_network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 5)).eval()


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


EXPECTED_STATE = make_network(0).state_dict()
OTHER_STATE = make_network(1).state_dict()


def load_state(content, use_zip=True, **options):
    torch.save(content, "checkpoint.pt", _use_new_zipfile_serialization=use_zip)
    return askvit.load(make_network(2), weights="checkpoint.pt", **options).network.state_dict()


CHECKPOINTS = {
    "plain": EXPECTED_STATE,
    "parameters": make_network(0).state_dict(keep_vars=True),
    "any key": {"net": add_prefix("module.", EXPECTED_STATE), "acc": 91.5},
    "nested twice": {"run": {"weights": EXPECTED_STATE}, "optimizer": {"state": {0: {"exp_avg": torch.ones(4)}}}},
    "tuple": (EXPECTED_STATE, 7),
    "compiled": add_prefix("_orig_mod.module.", EXPECTED_STATE),
    "compiled layer": {key.replace("0.", "0._orig_mod."): value for key, value in EXPECTED_STATE.items()},
    "prefix without dot": add_prefix("student_", EXPECTED_STATE),
    "flat metadata": {**EXPECTED_STATE, "epoch": 3, "step": torch.tensor(9)},
    "numpy": {"model": EXPECTED_STATE, "best": np.float64(0.9), "epoch": np.int64(3), "history": np.ones((2, 2))},
    "arguments": {"model": EXPECTED_STATE, "args": Namespace(out=Path("a")), "log": defaultdict(list, loss=[1.0])},
    "lightning": {
        "state_dict": add_prefix("model.", EXPECTED_STATE) | {"criterion.weight": torch.ones(5)},
        "hyper_parameters": AttributeDict(lr=0.1),
    },
    "model_ema": {"model": OTHER_STATE, "model_ema": EXPECTED_STATE},
    "state_dict_ema": {"state_dict_ema": add_prefix("module.", EXPECTED_STATE), "state_dict": OTHER_STATE},
    "no ema": {"model": EXPECTED_STATE, "model_ema": None},
    "ema prefix": add_prefix("net.", OTHER_STATE) | add_prefix("net_ema.module.", EXPECTED_STATE),
    "ema_pytorch": {"ema": add_prefix("online_model.", OTHER_STATE) | add_prefix("ema_model.", EXPECTED_STATE)},
    "averaged model": add_prefix("module.", EXPECTED_STATE) | {"n_averaged": torch.tensor(5)},
    "equal entries": {"model": EXPECTED_STATE, "best_model": EXPECTED_STATE},
    "beside another network": {"model": nn.Linear(2, 2).state_dict(), "classifier": EXPECTED_STATE},
}


@SAVE_FORMATS
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_loads_expected_state(name, use_zip):
    torch.testing.assert_close(load_state(CHECKPOINTS[name], use_zip), EXPECTED_STATE, atol=0, rtol=0)


def test_legacy_checkpoint_keeps_strides_and_offsets_of_shared_storage():
    storage = torch.arange(100.0)
    state = EXPECTED_STATE | {"3.weight": storage[10:90].view(16, 5).T, "3.bias": storage[95:]}

    torch.testing.assert_close(load_state(state, use_zip=False), state, atol=0, rtol=0)


def test_safetensors_file_is_recognized_by_content():
    save_file(EXPECTED_STATE, "blob")

    torch.testing.assert_close(askvit.load(make_network(2), weights="blob").network.state_dict(), EXPECTED_STATE)


@pytest.mark.parametrize(
    "wrap_network",
    [nn.DataParallel, nn.Sequential, lambda network: nn.Sequential(make_normalization(), network)],
    ids=["DataParallel", "Sequential", "normalization"],
)
def test_prefix_on_model_side_is_added(wrap_network):
    network = make_network(2)
    torch.save(add_prefix("backbone.", EXPECTED_STATE), "checkpoint.pt")

    askvit.load(wrap_network(network), weights="checkpoint.pt")

    torch.testing.assert_close(network.cpu().state_dict(), EXPECTED_STATE)


def make_normalization():
    layer = Normalize([0.5], [0.2], 3)
    layer.register_buffer("mean", layer.mean, persistent=True)
    return layer


def test_weights_key_selects_entry_in_evaluation():
    torch.save(CHECKPOINTS["model_ema"], "checkpoint.pt")
    data = (IMAGES, make_network(1)(IMAGES).argmax(1))

    result = askvit.evaluate(make_network(2), data, weights="checkpoint.pt", weights_key="model", eps=0)

    assert result.clean_accuracy == 1


def test_selected_entry_is_logged_and_noted_in_result(caplog):
    torch.save(CHECKPOINTS["model_ema"], "checkpoint.pt")
    expected_note = (
        "The weights are the entry model_ema of checkpoint.pt. weights_key selects another that fits the model: model."
    )

    with caplog.at_level(logging.INFO, logger="askvit"):
        result = askvit.evaluate(make_network(2), (IMAGES, torch.arange(8) % 5), weights="checkpoint.pt", eps=0)

    assert expected_note in result.notes
    assert expected_note in caplog.messages


WITH_NORMALIZER = add_prefix("model.", EXPECTED_STATE) | {"normalizer.new_mean": torch.ones(3)}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"student": OTHER_STATE, "teacher": EXPECTED_STATE}, {}, "student, teacher. Select one with weights_key"),
        (CHECKPOINTS["model_ema"], {"weights_key": "net"}, "no entry 'net'.*model, model_ema"),
        (WITH_NORMALIZER, {}, "model lacks: normalizer.new_mean.*weights_key='model'"),
        ({"net": EXPECTED_STATE | {"3.bias": torch.ones(6)}}, {}, "entry net .* of another shape: 3.bias"),
        ({**EXPECTED_STATE, "temperature": torch.tensor(2.0)}, {}, "unexpected: temperature"),
        ({"epoch": 3}, {}, "holds no state dict"),
    ],
)
def test_ambiguous_or_partial_checkpoint_is_refused(content, options, message):
    with pytest.raises(InputError, match=message):
        load_state(content, **options)


def test_weights_key_ignores_tensors_outside_its_prefix():
    torch.testing.assert_close(load_state(WITH_NORMALIZER, weights_key="model"), EXPECTED_STATE)


def test_weights_key_without_weights_is_refused():
    with pytest.raises(InputError, match="weights is not given"):
        askvit.load(make_network(0), weights_key="model")


@SAVE_FORMATS
def test_pickled_module_is_refused(use_zip):
    with pytest.raises(InputError, match=r"will not run.*state_dict\(\)"):
        load_state(make_network(0), use_zip)


@SAVE_FORMATS
@pytest.mark.parametrize(
    "payload", [Payload(os.mkdir, "ran"), Payload(exec, "open('ran', 'w')"), Payload(subprocess.call, ["mkdir", "ran"])]
)
def test_checkpoint_made_to_run_code_is_refused(payload, use_zip):
    with pytest.raises(InputError, match="will not run"):
        load_state({"model": EXPECTED_STATE, "extra": payload}, use_zip)

    assert not Path("ran").exists()


@SAVE_FORMATS
def test_pickled_function_is_not_called(use_zip):
    load_state({"model": EXPECTED_STATE, "extra": Payload(np.save, "ran.npy", 1)}, use_zip)

    assert not Path("ran.npy").exists()


@SAVE_FORMATS
def test_truncated_checkpoint_is_refused(use_zip):
    torch.save(EXPECTED_STATE, "checkpoint.pt", _use_new_zipfile_serialization=use_zip)
    os.truncate("checkpoint.pt", Path("checkpoint.pt").stat().st_size - 10)

    with pytest.raises(InputError, match="truncated"):
        askvit.load(make_network(0), weights="checkpoint.pt")


def test_registered_name_takes_class_count_from_checkpoint():
    network = timm.create_model("test_resnet", num_classes=7)
    torch.save({"net": add_prefix("module.", network.state_dict())}, "checkpoint.pt")

    model = askvit.load("test_resnet", weights="checkpoint.pt")

    torch.testing.assert_close(model.network.state_dict(), network.state_dict())
