"""`askvit audit`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import askvit
from askvit.cli import terminal
from askvit.cli.evaluate import FAILED_GATE_EXIT_CODE
from askvit.cli.parameters import FLATTEN, to_keywords
from askvit.options import AttackOptions
from askvit.report.findings import get_threat_title, get_trust_label
from askvit.report.gates import describe_gate
from askvit.report.overview import Overview
from askvit.report.records import get_accuracy, get_accuracy_interval
from askvit.report.summary import format_interval
from askvit.storage.serialization import REPORT_FILE, make_output_path


def run_audit(
    model: str,
    /,
    *,
    data: str | None = None,
    out: Path | None = None,
    minutes: float = 10,
    require_clean: float | None = None,
    require_robust: str | None = None,
    require_class_robust: str | None = None,
    options: Annotated[AttackOptions | None, FLATTEN] = None,
) -> None:
    """Test every threat model within a time limit, and write one report to sign.

    The threat models are linf, l2, l1, l0, patch, spatial and corruptions, at budgets that suit the image size.
    --threat takes a list instead, such as linf:eps=4/255,spatial or all,mine.py:function. --eps replaces the budget of
    --norm, which is linf by default. The same command with the same --out resumes.

    Args:
        model: A run directory, a registered name, timm:NAME, hf:ORG/NAME or file.py:function.
        data: Images in any supported layout, or a data set's name. By default the run's data.
        out: The directory for audit.json, report.html and each evaluation. By default a new one under runs/.
        minutes: The time limit. It decides how many images each threat model gets, and never weakens an attack.
        require_clean: Exit with status 1 unless the lower bound of the clean accuracy's 95% confidence interval is at
            least this fraction, such as 0.9.
        require_robust: The same for every threat model, such as 0.3; or by name, such as linf=0.4,patch=0.2; or both.
            A threat model that is not tested or not reliable fails.
        require_class_robust: The same for every class.
    """
    start_time = time.monotonic()  # the time limit includes importing torch
    from askvit.report.audit import read_audit_overview

    output_directory = (out or make_output_path("audit")).expanduser()
    with terminal.show_progress() as progress:
        audit = askvit.audit(
            model,
            data,
            out=output_directory,
            minutes=minutes,
            require_clean=require_clean,
            require_robust=require_robust,
            require_class_robust=require_class_robust,
            start_time=start_time,
            progress=progress,
            **to_keywords(options),
        )
    _print_overview(read_audit_overview(output_directory))
    terminal.print_lines(f"Report: {output_directory / REPORT_FILE}")
    if not audit.passed:
        sys.exit(FAILED_GATE_EXIT_CODE)


def _print_overview(overview: Overview) -> None:
    rows = [
        [
            result["threat"]["text"] if result["attacks"] else "Clean",
            f"{result['images']:,}",
            f"{get_accuracy(result):.1%}",
            format_interval(get_accuracy_interval(result)),
            get_trust_label(result),
        ]
        for result in overview.results
    ]
    terminal.print_table(("Threat model", "Images", "Accuracy", "95% interval", "Measurement"), rows)
    for doubt, titles in overview.doubts.items():
        terminal.print_lines(f"Warning for {'; '.join(titles)}: {doubt}")
    for missing_result in overview.missing_results:
        terminal.print_lines(f"Not tested: {get_threat_title(missing_result.threat)}. {missing_result.reason}")
    terminal.print_lines(*overview.weaknesses)
    terminal.print_lines(*(f"{gate['name']}: {describe_gate(gate)}" for gate in overview.gates), overview.decision)
    terminal.print_lines(*(f"Next: {step.command}" for step in overview.next_steps))
