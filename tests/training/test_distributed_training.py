import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TORCHRUN
from safetensors.torch import load_file
from training_helpers import assert_identical, read_record

SCRIPT = """
import os, askvit, torch
from helpers import Linear, make_cnn
from safetensors.torch import save_file

def train_linear(out):
    model = Linear(4, dtype=torch.float64)
    model.unused = torch.nn.Parameter(torch.zeros(1))
    askvit.train(model, model.data, out=out, epochs=2, batch_size=15, accumulate=2, patch_crop=True)
    return model.state_dict()

def train_cnn_from_different_weights(out):
    model, data = make_cnn(count=60)
    torch.nn.init.normal_(model[0].weight, generator=torch.Generator().manual_seed(os.getpid()))
    askvit.train(model, data, out=out, epochs=2, objective="trades", attack_steps=2, ema=0.2)
    return model.state_dict()

if __name__ == "__main__":
    state = train_linear("ddp") | train_cnn_from_different_weights("ddp-cnn")
    save_file(state, f"rank{os.environ['RANK']}.safetensors")
"""


def read_metrics(directory):
    names = ("loss", "clean_accuracy", "robust_accuracy")
    return [metrics[name] for metrics in read_record(directory)["history"] for name in names]


def test_two_processes_match_each_other_and_single_process():
    Path("script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    expected_state = runpy.run_path("script.py")["train_linear"]("single")

    process = subprocess.run([*TORCHRUN, "script.py"], env=environment, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert_identical(load_file("rank0.safetensors"), load_file("rank1.safetensors"))
    torch.testing.assert_close(load_file("rank0.safetensors")["weight"], expected_state["weight"])
    assert read_metrics("ddp") == pytest.approx(read_metrics("single"), rel=1e-9)
