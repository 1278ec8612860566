"""`askvit compare`."""

import csv
import sys
from pathlib import Path
from typing import Literal

import askvit
from askvit.cli import terminal


def run_compare(
    *directories: Path,
    labels: str | None = None,
    table: Literal["paired", "paper"] | None = None,
    format: Literal["markdown", "csv", "latex", "html"] = "markdown",
    out: Path | None = None,
) -> None:
    """Tabulate results, with a paired test of each against the first on their shared images.

    Args:
        directories: The --out directories of `askvit evaluate` or `askvit audit`.
        labels: A row label for each directory, as one line of CSV: plain,hardened. By default the models' names.
        table: The table to print: paired has a row for each result, and paper has a row for each model and a column
            for each attack and threat model. By default paired for one threat model, and paper for several.
        format: The format of the printed table. The HTML page has both tables.
        out: A directory to write both tables to, in every format.
    """
    label_list = None if labels is None else next(csv.reader([labels], skipinitialspace=True))
    comparison = askvit.compare(*directories, labels=label_list)
    if out:
        comparison.write(out)
    is_paper_table = table == "paper" or (table is None and comparison.threat_model_count > 1)
    printed_table = comparison.paper if is_paper_table and format != "html" else comparison
    text = getattr(printed_table, format)()
    sys.stdout.write(terminal.escape_controls(text))
