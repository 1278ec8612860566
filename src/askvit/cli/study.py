"""`askvit study`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, RepeatedFlag, to_keywords
from askvit.options import StudyOptions


def run_study(
    *names: str,
    data: RepeatedFlag = None,
    out: Path = Path("runs/studies"),
    dry_run: Annotated[bool, Parameter(negative=())] = False,
    options: Annotated[StudyOptions | None, FLATTEN] = None,
) -> None:
    """Run the experiment behind a table of the papers, and draw its figures.

    Studies reuse the runs that they have in common, and the same command resumes.

    Args:
        names: Such as ask-vit-3, resnet-se-vit-5, mixers or all. Without a name, the studies are listed.
        data: Replaces the scale's data set, in any supported layout. May be repeated, for one table on each.
        out: The directory for the runs, results and tables.
        dry_run: Only print the plan, with a measured estimate of its run time.
    """
    from askvit.studies import STUDIES
    from askvit.studies.estimate import estimate_studies

    if not names:
        terminal.print_table(("Study", "Content"), ((name, study.title) for name, study in STUDIES.items()))
    elif dry_run:
        estimate = estimate_studies(names, data, out=out, **to_keywords(options))
        terminal.print_table(estimate.header, estimate.rows)
        terminal.print_lines(estimate.note)
    else:
        with terminal.show_progress() as progress:
            findings = askvit.study(names, data, out=out, progress=progress, **to_keywords(options))
        for finding in findings:
            terminal.print_lines(finding.table.markdown(), f"Report: {finding.page}")
