"""`askvit.audit`."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from askvit.data.dataset import ImageSet
from askvit.data.examples import is_example_set
from askvit.errors import InputError, format_option, require_fraction, require_positive
from askvit.evaluation.audit import sampling
from askvit.evaluation.audit.checkpoint import AuditCheckpoint, open_checkpoint, read_stored_limit
from askvit.evaluation.audit.requirements import RequirementSpec, assign_requirements, parse_min_accuracies
from askvit.evaluation.audit.scheduler import AuditScheduler
from askvit.evaluation.audit.threats import AuditedThreat, choose_threats
from askvit.evaluation.context import open_evaluation_context
from askvit.evaluation.inputs import format_flag_value, serialize_options
from askvit.models.loading import ModelSource
from askvit.options import AttackOptions
from askvit.report.audit import describe_missing_result, write_audit_report
from askvit.report.gates import Requirement, check_requirement
from askvit.report.records import AUDIT_FILE, CLEAN, Record, get_accuracy, get_accuracy_interval, get_result_paths
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.storage.locking import lock_directory
from askvit.storage.serialization import ProgressCallback, ignore_progress, open_record

READING_FRACTION = 0.15  # of the time that remains when the model is loaded
# The end of the time is kept for the batch that is running, and for the report.
FINAL_FRACTION = 0.1
MAX_FINAL_SECONDS = 15


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` returns. The keys are "clean" and the names of the threat models, such as "linf" and "patch"."""

    results: dict[str, dict[str, Any]]
    """The content of each finished evaluation's result.json, with its `per_image` lists."""
    not_tested: dict[str, str]
    """The reason for each threat model that has no result."""
    gates: list[dict[str, Any]]
    """For each requirement: its `name`, `min_accuracy` and `text`, and whether it `passed`."""

    @property
    def accuracies(self) -> dict[str, float]:
        """The clean accuracy and each robust accuracy. For corruptions it is the mean accuracy."""
        return {name: get_accuracy(result) for name, result in self.results.items()}

    @property
    def passed(self) -> bool:
        """Whether no requirement failed."""
        return all(gate["passed"] for gate in self.gates)

    def __repr__(self) -> str:
        return f"Audit(accuracies={self.accuracies}, not_tested={list(self.not_tested)}, passed={self.passed})"


def audit(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    minutes: float = 10,
    require_clean: float | None = None,
    require_robust: RequirementSpec | None = None,
    require_class_robust: RequirementSpec | None = None,
    start_time: float | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Audit:
    """Measure the accuracy of `model` under every threat model, each on as many images as fit into `minutes`.

    Args:
        model: Anything that `evaluate` takes.
        data: Anything that `evaluate` takes, except an example set.
        out: The directory for audit.json, report.html and each evaluation. An unfinished audit resumes from it.
        minutes: The time limit of this call. It decides the sample sizes, and never the strength of an attack.
        require_clean: The fraction that the 95% confidence interval of the clean accuracy must start at or above.
        require_robust: The same for every threat model, or a dict of such fractions by name. It also requires a
            reliable result.
        require_class_robust: The same for every class.
        start_time: The value of `time.monotonic()` from which `minutes` count. By default the time of this call.
        progress: Called with a description and the fraction of `minutes` that has passed.
        **options: The fields of `AttackOptions`. `threat` lists the threat models, where "all" stands for the built-in
            ones. `eps` replaces the budget of `norm`, which is "linf" by default.

    Returns:
        The results by name, the threat models that were not tested, and the outcome of each requirement.

    Raises:
        InputError: If the model, the data or an option is invalid, or if `out` is in use or holds another audit.
    """
    if start_time is None:
        start_time = time.monotonic()
    attack_options = AttackOptions(**options)
    _validate_arguments(data, minutes, attack_options)
    require_fraction("require_clean", require_clean or 0)
    min_accuracies = parse_min_accuracies("require_robust", require_robust)
    min_class_accuracies = parse_min_accuracies("require_class_robust", require_class_robust)
    seconds = 60 * minutes
    deadline = start_time + seconds - min(FINAL_FRACTION * seconds, MAX_FINAL_SECONDS)

    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()) if out is None else out).expanduser()

        def choose_limit(images: ImageSet, preprocessing: PreprocessConfig) -> int | None:
            if (directory / AUDIT_FILE).exists():
                return read_stored_limit(directory)
            return sampling.choose_limit(images, preprocessing, READING_FRACTION * (deadline - time.monotonic()))

        context_manager = open_evaluation_context(model, data, attack_options, progress, choose_limit=choose_limit)
        context = stack.enter_context(context_manager)
        threats = choose_threats(context)
        requirements = assign_requirements(threats, require_clean, min_accuracies, min_class_accuracies)
        stack.enter_context(lock_directory(directory))
        checkpoint = open_checkpoint(directory, context, threats)
        AuditScheduler(context, checkpoint, start_time, deadline, progress).run(threats)

        required_values = {
            "require_clean": require_clean,
            "require_robust": require_robust,
            "require_class_robust": require_class_robust,
        }
        arguments = _serialize_arguments(attack_options, threats, required_values)
        checkpoint.record.update(inputs=context.inputs, arguments=arguments, minutes=float(minutes))
        checkpoint.record["seconds"] += round(time.monotonic() - start_time, 1)
        outcome = _write_outcome(checkpoint, requirements)
        if out is not None:
            write_audit_report(directory)
        return outcome


def _validate_arguments(data: Any, minutes: float, options: AttackOptions) -> None:
    require_positive(minutes=minutes)
    if is_example_set(data):
        raise InputError(f"{data} holds finished examples, and an audit makes its own. Use `askvit evaluate`.")
    if options.target is not None:
        raise InputError(f"An audit counts every wrong class. Remove {format_option('target', options.target)}.")
    if options.norm and options.eps is None:
        raise InputError(
            f"In an audit, {format_option('norm', options.norm)} only names the norm of {format_option('eps')}. To "
            f"audit that norm alone, set {format_option('threat', options.norm)}."
        )


def _serialize_arguments(
    options: AttackOptions, threats: list[AuditedThreat], required_values: dict[str, Any]
) -> dict[str, str | bool]:
    """Return the flags, other than those in `inputs`, that a command needs to resume this audit."""
    arguments = serialize_options(options, ("threat", "eps", "norm", "limit", "first", "seed", "eot_samples"))
    if options.threat is not None and not isinstance(options.threat, str):
        arguments["threat"] = ",".join(threat.threat.to_spec() for threat in threats if threat.name != CLEAN)
    return arguments | {name: format_flag_value(value) for name, value in required_values.items() if value is not None}


def _write_outcome(checkpoint: AuditCheckpoint, requirements: list[Requirement]) -> Audit:
    """Add the accuracies and the gates to audit.json."""
    record = checkpoint.record
    results: dict[str, Record] = {}
    for name, path in get_result_paths(record, checkpoint.directory).items():
        with open_record(path) as result:
            results[name] = result

    entries = {entry["name"]: entry for entry in record["evaluations"]}
    for name, result in results.items():
        entries[name]["accuracy"] = get_accuracy(result)
        entries[name]["accuracy_interval"] = get_accuracy_interval(result)
        entries[name]["reliable"] = result["reliable"]
    not_tested = {name: describe_missing_result(entry) for name, entry in entries.items() if name not in results}
    gates = [
        check_requirement(requirement, entries[requirement.name]["threat"], results.get(requirement.name))
        for requirement in requirements
    ]
    outcome = Audit(results, not_tested, gates)
    record.update(gates=gates, passed=outcome.passed)
    checkpoint.write()
    return outcome
