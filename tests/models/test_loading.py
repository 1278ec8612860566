import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, Linear, write_classes
from torch import nn
from torchvision.transforms import Normalize

import askvit
from askvit import InputError
from askvit.cli import main


class MakesDirectoryOnLoad:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_create_model_normalizes_input_of_timm_network():
    model = askvit.create_model("deit_tiny_patch16_224", depth=1, img_size=32).eval()
    images = torch.rand(1, 3, 32, 32)
    mean, std = (torch.tensor(model.network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    assert torch.equal(model(images), model.network((images - mean) / std))


@pytest.mark.parametrize(
    "payload", [MakesDirectoryOnLoad(), np.array([MakesDirectoryOnLoad()], dtype=object)], ids=["object", "array"]
)
@pytest.mark.parametrize("has_weights", [False, True])
def test_load_rejects_pickled_code_without_running_it(payload, has_weights):
    state = askvit.create_model("ask_vit_nano", **TINY_SWITCHES).state_dict() if has_weights else {}
    torch.save(state | {"weight": payload}, "weights.pt")

    with pytest.raises(InputError, match="will not run"):
        askvit.load("ask_vit_nano", weights="weights.pt", **TINY_SWITCHES)

    assert not Path("executed").exists()


def test_load_names_missing_weights():
    state = askvit.create_model("ask_vit_nano", **TINY_SWITCHES).state_dict()
    del state["norm.bias"]
    torch.save(state, "partial.pth")

    with pytest.raises(InputError, match=r"missing: norm\.bias"):
        askvit.load("ask_vit_nano", weights="partial.pth", **TINY_SWITCHES)


@pytest.mark.parametrize(
    ("mean", "classes", "expected_accuracy"), [("0,0,0", "red,green,blue", 1), ("0,0,1", "names.txt", 2 / 3)]
)
def test_cli_applies_weights_normalization_and_classes_to_plugin(mean, classes, expected_accuracy):
    Path("own.py").write_text("from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(192, 3))")
    channel_sum_weight = torch.eye(3).repeat_interleave(64, 1)
    torch.save({"1.weight": channel_sum_weight, "1.bias": torch.zeros(3)}, "weights.pt")
    Path("names.txt").write_text("\ufeffred\r\ngreen\r\n\r\nblue\r\n", encoding="utf-8")
    write_classes(Path("data"), CLASS_COLORS)
    model_arguments = ["own.py:net", "--weights", "weights.pt", "--mean", mean, "--std", "1,1,1", "--classes", classes]

    main(["evaluate", *model_arguments, "--data", "data", "--eps", "0", "--out", "result"])

    result = json.loads(Path("result/result.json").read_text())
    assert result["clean_accuracy"] == expected_accuracy
    assert "std (1.0, 1.0, 1.0)" in " ".join(result["notes"])


@pytest.mark.parametrize(
    "source",
    ["ask_vit_nano", "test_resnet", nn.Sequential(Normalize([0.5], [0.2]), nn.Flatten())],
    ids=["askvit", "timm", "module"],
)
def test_load_rejects_second_normalization(source):
    with pytest.raises(InputError, match="has its preprocessing already"):
        askvit.load(source, mean=0.5, std=0.5)


def test_load_rejects_second_normalization_of_run(run):
    with pytest.raises(InputError, match="has its preprocessing already"):
        askvit.load(run, mean=0.5, std=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "124,116,104", "std": "58,57,57"}, r"pixels in \[0, 1\]"),
        ({"mean": [0.5]}, "^mean and std"),
        ({"classes": "a,b"}, "3 outputs, but 2 class names"),
        ({"classes": "a,b,a"}, "only once"),
        ({"classes": "3"}, "names with commas"),
    ],
)
def test_evaluate_rejects_invalid_override(options, message):
    model = Linear(3)

    with pytest.raises(InputError, match=message):
        askvit.evaluate(model, model.data, **options)
