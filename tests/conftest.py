import os

import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, write_classes

import askvit

# The tests run side by side, so each takes one thread, and so do the commands that they start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import onnxruntime themselves


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def color_directory(tmp_path_factory):
    """120 images in three class directories, with no splits."""
    return write_classes(tmp_path_factory.mktemp("colors"), CLASS_COLORS, count=40)


@pytest.fixture(scope="session")
def run(tmp_path_factory, color_directory):
    """A run directory whose model classifies the colors."""
    out = tmp_path_factory.mktemp("run")
    askvit.train("ask_vit_nano", color_directory, out=out, eps="4/255", epochs=4, switches=TINY_SWITCHES)
    return out
