"""Reports a run's validation metrics as text, HTML and TensorBoard scalars.

A `validation` is an entry of the history in run.json.
"""

from pathlib import Path
from typing import Any

from askvit.report.page import write_page
from askvit.storage.serialization import RUN_FILE, TRAINING_REPORT_FILE, open_record

CURVE_LABELS = {"clean_accuracy": "Clean", "one_step_accuracy": "Under one step", "robust_accuracy": "Under attack"}
LEGACY_ATTACK_NAME = "PGD-10"  # of the validations that askvit 0.4.2 stored


def describe_validation(validation: dict[str, Any], is_adversarial: bool) -> str:
    condition = "under noise" if validation.get("sigma") else "clean"
    kind = "class-balanced validation" if validation.get("balanced") else "validation"
    line = f"Epoch {validation['epoch']:.3g}: {kind} {validation['clean_accuracy']:.1%} {condition}"
    if is_adversarial:
        threat_entries = validation.get("threats", [validation])
        for entry in threat_entries:
            line += f", {entry['robust_accuracy']:.1%} under {entry.get('attack', LEGACY_ATTACK_NAME)}"
            if len(threat_entries) > 1:
                line += f" ({entry['threat']})"
    if validation.get("single_class"):
        line += ". The model predicts a single class"
    if validation.get("next_lr"):
        line += f". Rolling back, with a new eps warm-up and a peak learning rate of {validation['next_lr']:.3g}"
    if validation["collapsed"]:
        line += f". Collapse (catastrophic overfitting): {validation['one_step_accuracy']:.1%} under a one-step attack"
    if validation["next_attack_steps"]:
        line += f". Going back to the best weights, with {validation['next_attack_steps']} attack steps"
    return line


def write_training_report(run_directory: Path) -> None:
    with open_record(run_directory / RUN_FILE) as run:
        is_adversarial = bool(run["config"]["eps"])
        descriptions = [describe_validation(validation, is_adversarial) for validation in run["history"]]
    curve_labels = CURVE_LABELS if is_adversarial else {"clean_accuracy": "Clean"}
    if run["config"].get("sigma"):
        curve_labels = curve_labels | {"clean_accuracy": "Under noise"}
    write_page(
        run_directory / TRAINING_REPORT_FILE,
        "training.html.jinja",
        run=run,
        run_name=str(run_directory),
        descriptions=descriptions,
        curve_labels=curve_labels,
    )


def write_scalars(run_directory: Path, step: int, validation: dict[str, Any]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run_directory / "tensorboard")) as writer:
        for name in ("loss", *CURVE_LABELS):
            if validation[name] is not None:
                writer.add_scalar(name, validation[name], step)
