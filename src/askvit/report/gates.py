"""Checks results against required accuracies. A gate is the stored outcome of one requirement."""

from dataclasses import dataclass
from pathlib import Path

from askvit.errors import format_items
from askvit.report.records import (
    CLEAN,
    Record,
    compute_class_accuracies,
    get_accuracy,
    get_accuracy_interval,
    get_untested_class_names,
)
from askvit.storage.serialization import open_record, write_record

GATES_FILE = "gates.json"


@dataclass(frozen=True)
class Requirement:
    """The lower bound of a 95% confidence interval must reach `min_accuracy`, in a reliable result."""

    name: str  # `CLEAN`, or the name of a threat model
    min_accuracy: float
    is_per_class: bool = False
    is_mean: bool = False  # for corruptions: whether it applies to their mean, and not to the worst case

    def __str__(self) -> str:
        metric_name = CLEAN if self.name == CLEAN else "robust"
        if self.is_mean:
            metric_name = "mean"
        scope = " of every class" if self.is_per_class else ""
        return f"{self.min_accuracy:.1%} {metric_name} accuracy is required{scope}"


def check_requirement(requirement: Requirement, threat: Record, result: Record | None) -> Record:
    """Return the gate of `requirement`. It fails if `result` is None, since `threat` was then not tested."""
    if result is None:
        return _make_gate(requirement, threat, False, "it was not tested.")
    if result["warnings"]:
        return _make_gate(requirement, threat, False, "the result is not reliable: see the warnings.")
    if not result["reliable"] and requirement.name != CLEAN:
        finding = "the result is not reliable: that takes verdict or autoattack, at an eps above 0."
        return _make_gate(requirement, threat, False, finding)

    if not requirement.is_mean:
        result = result | {"corruptions": None}  # the accuracies are then those of the worst case
    accuracy = get_accuracy(result)
    lower_bound, _ = get_accuracy_interval(result)
    subject = ""
    if requirement.is_per_class:
        worst_class = min(compute_class_accuracies(result), key=lambda record: record.interval)
        accuracy = worst_class.accuracy
        lower_bound, _ = worst_class.interval
        subject = f"for '{worst_class.name}' "
    is_passed = lower_bound >= requirement.min_accuracy
    finding = f"{subject}the 95% confidence interval starts at {lower_bound:.2%}."
    if not is_passed and accuracy >= requirement.min_accuracy:
        finding += " More test images would narrow it."
    if requirement.is_per_class and (untested_names := get_untested_class_names(result)):
        finding += f" These classes have no images, and were not tested: {format_items(untested_names)}."
    return _make_gate(requirement, threat, is_passed, finding, accuracy)


def _make_gate(
    requirement: Requirement, threat: Record, is_passed: bool, finding: str, accuracy: float | None = None
) -> Record:
    return {
        "name": requirement.name,
        "threat": threat,
        "min_accuracy": requirement.min_accuracy,
        "per_class": requirement.is_per_class,
        "mean": requirement.is_mean,
        "passed": is_passed,
        "accuracy": accuracy,
        "finding": finding,
        "text": f"{requirement}, and {finding}",
    }


def describe_gate(gate: Record) -> str:
    return f"{'Passed' if gate['passed'] else 'Failed'}: {gate['text']}"


def write_gates(directory: Path, gates: list[Record]) -> None:
    write_record(directory / GATES_FILE, {"gates": gates})


def read_gates(directory: Path) -> list[Record]:
    """Return the gates that were last checked on the result in `directory`, if any."""
    if not (directory / GATES_FILE).exists():
        return []
    with open_record(directory / GATES_FILE) as record:
        return list(record["gates"])
