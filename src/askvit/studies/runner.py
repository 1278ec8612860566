"""`askvit.study`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from askvit.options import StudyOptions
from askvit.report.study import write_study_report
from askvit.report.tables import Table
from askvit.storage.locking import lock_directory
from askvit.storage.serialization import ProgressCallback, StrPath, ignore_progress, write_record
from askvit.studies.datasets import require_shared_classes, validate_directory
from askvit.studies.figures import write_study_figure
from askvit.studies.plan import Plan
from askvit.studies.request import DataLocations, Names, collect_jobs, make_plans
from askvit.studies.schedule import run_jobs
from askvit.studies.summary import summarize_study


@dataclass(frozen=True)
class Finding:
    """The outcome of one study on one dataset.

    Attributes:
        page: The HTML report. Files with the same stem hold the table (.md, .tex, .csv) and its values (.json).
        table: The study's table.
    """

    page: Path
    table: Table


def study(
    names: Names,
    data: DataLocations = None,
    *,
    out: StrPath = "runs/studies",
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> list[Finding]:
    """Run the experiments behind tables of the papers, and write their tables and figures.

    Jobs that are already done under `out` are reused, so studies share runs and the same call resumes.

    Args:
        names: Study names, such as "ask-vit-3", "mixers" or "all", in a sequence or separated by commas.
        data: One or more dataset names or paths, to use instead of the scale's dataset.
        out: The output directory for runs, results and tables.
        progress: Called with a description and the completed fraction.
        **options: The fields of `askvit.options.StudyOptions`, such as `scale`.

    Returns:
        One `Finding` for each study and dataset.

    Raises:
        InputError: If a name or an option is invalid, or `out` is in use or has runs on different images under
            the same dataset name.
    """
    settings = StudyOptions(**options)
    plans = make_plans(names, data, out=out, **options)
    with lock_directory(plans[0].output_directory):
        _validate_datasets(plans, progress)
        run_jobs(collect_jobs(plans), settings.workers, settings.device, progress)
        findings = []
        for index, plan in enumerate(plans):
            progress("Writing tables and figures", index / len(plans))
            findings.append(_write_finding(plan, settings.device))
    return findings


def _validate_datasets(plans: list[Plan], progress: ProgressCallback) -> None:
    plans_by_directory = {plan.directory: plan for plan in plans}
    for directory, plan in plans_by_directory.items():
        progress(f"Reading {plan.dataset.label}", 0)
        for path in plan.natural_shift_paths.values():
            require_shared_classes(plan.dataset, path)
        validate_directory(directory, plan.dataset)


def _write_finding(plan: Plan, device: str | None) -> Finding:
    record = summarize_study(plan)
    record["figures"] = [write_study_figure(plan, figure, device) for figure in plan.study.figures]
    record_path = plan.directory / f"{plan.study.name}.json"
    write_record(record_path, record)
    table = write_study_report(record_path)
    return Finding(record_path.with_suffix(".html"), table)
