"""Suggests the commands to run after an evaluation or an audit."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from askvit.options import DATA_OPTIONS
from askvit.report.findings import describe_threat, find_weakest_result
from askvit.report.records import Record, get_accuracy

EVALUATION_ONLY_OPTIONS = ("split", "restrict_classes")


@dataclass(frozen=True)
class NextStep:
    purpose: str
    command: str


def get_threat_spec(threat: Record) -> str:
    """Return the value of `--threat` for a stored threat model. Results of askvit 0.4.2 have only a norm and eps."""
    return threat.get("spec") or f"{threat['norm']}:eps={threat['eps']:.9g}"


def format_evaluation_command(command: str, record: Record, **options: Any) -> str:
    """Return `askvit evaluate` or `askvit audit` for the model and the data of `record`, with further `options`."""
    inputs = _get_inputs(record)
    options = {"data": inputs["data"] or "DATA"} | inputs["options"] | options
    return _format_command([command, inputs["model"] or "MODEL"], options)


def suggest_training(results: Sequence[Record], gates: Sequence[Record]) -> list[NextStep]:
    """Suggest training for the weakest threat model that failed a requirement, or else for the weakest of all."""
    failed_threats = [gate["threat"] for gate in gates if not gate["passed"]]
    candidates = [result for result in results if result["threat"] in failed_threats] or results
    candidates = [result for result in candidates if get_accuracy(result) < result["clean_accuracy"]]
    if not candidates:
        return []
    weakest = find_weakest_result(candidates)
    inputs = _get_inputs(weakest)
    excluded_names: tuple[str, ...] = EVALUATION_ONLY_OPTIONS
    data = inputs["training_data"] or inputs["data"]
    if data != inputs["data"]:
        excluded_names += DATA_OPTIONS
    purpose = f"Train the model against {describe_threat(weakest['threat'])}."
    model = inputs["model"]
    if not inputs.get("trainable", True):
        model = None
        excluded_names += tuple(name for name in inputs["options"] if name not in DATA_OPTIONS)
        purpose += " MODEL is the PyTorch model behind this file or function."
    options = {"model": model or "MODEL", "data": data or "DATA"}
    options |= {name: value for name, value in inputs["options"].items() if name not in excluded_names}
    if not inputs["training_data"]:
        purpose += " If this data holds only test images, replace it with your training images."
    return [NextStep(purpose, _format_command(["train"], options | {"threat": get_threat_spec(weakest["threat"])}))]


def suggest_after_evaluation(result: Record, gates: Sequence[Record]) -> list[NextStep]:
    audit_step = NextStep("Test every threat model.", format_evaluation_command("audit", result))
    if not result["attacks"]:
        return [audit_step]
    steps = []
    if not result["reliable"] and not any(attack["attack"] == "verdict" for attack in result["attacks"]):
        command = format_evaluation_command("evaluate", result, threat=get_threat_spec(result["threat"]))
        steps.append(NextStep("Measure again with the full attack suite.", command))
    return [*steps, *suggest_training([result], gates), audit_step]


def _get_inputs(record: Record) -> Record:
    """Results of askvit 0.4.2 do not record how the model was loaded."""
    return record.get("inputs") or {"model": None, "data": record["data_path"], "training_data": None, "options": {}}


def _format_command(arguments: list[str], options: dict[str, Any]) -> str:
    words = ["askvit", *arguments]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif str(value).startswith("-"):
            words.append(f"--{flag}={value}")
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)
