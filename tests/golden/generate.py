"""Writes golden files into the working directory: python generate.py, with the release under test installed.

`format_1/` was written by askvit 0.4.2 and is never regenerated. A new format version gets a directory of its own.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import torch

import askvit

MLP = "networks.py:build_mlp"
TRAIN_OPTIONS = {"eps": 0.05, "epochs": 4, "optimiser": "adamw", "lr": 0.02, "precision": "fp32"}
EVALUATE_OPTIONS = {"weights": "mlp_run", "eps": 0.05, "attacks": "bim", "precision": "fp32"}
STUDY_NAME = "ask-vit-7"
STUDY_OPTIONS = {"scale": "smoke", "rows": ["ViT-B-16"], "out": "study"}


def interrupt_after(fraction, stage=None):
    """Return a progress callback that raises KeyboardInterrupt once `fraction` of `stage` is complete."""

    def report_progress(description, done):
        is_stage = description == stage if stage else description != "Reading images"
        if is_stage and done > fraction:
            raise KeyboardInterrupt

    return report_progress


def write_golden_files():
    torch.set_num_threads(1)
    shutil.copy(Path(__file__).with_name("networks.py"), "networks.py")
    switches = {"widths": 16, "depths": 1, "heads": 2}
    askvit.train("ask_vit_nano", "digits", out="registered_run", switches=switches, **TRAIN_OPTIONS)
    askvit.train(MLP, "digits", out="mlp_run", **TRAIN_OPTIONS)
    with suppress(KeyboardInterrupt):
        askvit.train(MLP, "digits", out="unfinished_run", progress=interrupt_after(0.6), **TRAIN_OPTIONS)

    askvit.evaluate(MLP, out="verdict_result", weights="mlp_run", precision="fp32")
    askvit.evaluate(MLP, out="bim_result", **EVALUATE_OPTIONS)
    with suppress(KeyboardInterrupt):
        progress = interrupt_after(0.5, "Evaluating")
        askvit.evaluate(MLP, split="train", out="unfinished_evaluation", progress=progress, **EVALUATE_OPTIONS)
    askvit.attack(MLP, first=8, out="example_set", **EVALUATE_OPTIONS)
    askvit.study(STUDY_NAME, **STUDY_OPTIONS)
    shutil.make_archive("study", "xztar", base_dir="study")
    shutil.rmtree("study")

    probe_images = torch.linspace(0, 1, 128).view(2, 1, 8, 8)
    completed_evaluation = askvit.evaluate(MLP, split="train", **EVALUATE_OPTIONS)
    expected = {
        "registered_logits": askvit.load("registered_run")(probe_images).tolist(),
        "mlp_logits": askvit.load(MLP, weights="mlp_run")(probe_images).tolist(),
        "completed_evaluation_robust": "".join(str(int(flag)) for flag in completed_evaluation.robust),
        "example_set_accuracy": askvit.evaluate(MLP, "example_set", weights="mlp_run").transfer_accuracy,
        "comparison_csv": askvit.compare("verdict_result", "bim_result").csv(),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    Path("networks.py").unlink()


if __name__ == "__main__":
    write_golden_files()
