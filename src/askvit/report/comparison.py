"""`askvit.compare`: tables of several results, with paired tests on their shared images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from askvit import __version__
from askvit.errors import InputError, format_option
from askvit.report.comparison_rows import ComparisonEntry, describe_protocol, group_rows
from askvit.report.page import render_page
from askvit.report.paired_table import make_paired_table
from askvit.report.paper_table import make_paper_table
from askvit.report.records import AUDIT_FILE, Record, get_result_paths
from askvit.report.tables import Table
from askvit.storage.serialization import RESULT_FILE, StrPath, make_directory, open_record, write_atomically


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(Table):
    """The table of paired tests, with one row for each result."""

    paper: Table
    """The table with one row for each model, and one column for each attack and threat model."""
    threat_model_count: int
    """The number of threat models in the results. Clean images count as one."""

    def html(self) -> str:
        """Return a self-contained page with both tables."""
        return render_page("comparison.html.jinja", comparison=self, askvit_version=__version__)

    def write(self, out: StrPath, name: str = "comparison") -> None:
        """Write `name` and `name`-paper as .md, .csv and .tex, and `name`.html, to the directory `out`."""
        super().write(out, name)
        self.paper.write(out, f"{name}-paper")
        write_atomically(make_directory(out) / f"{name}.html", self.html().encode(errors="replace"))


def compare(*directories: StrPath, labels: Sequence[str] | None = None) -> Comparison:
    """Tabulate finished evaluations and audits, and test each against the first with McNemar's exact test.

    Args:
        *directories: The `out` directories of `evaluate` or `audit`, or their JSON files. The first is the baseline.
        labels: A row label for each directory. Directories with the same label share a row of the paper table. By
            default the models' names, and the results of one model on the same data share a row.

    Returns:
        A table with one row for each result, and the methods `markdown`, `csv`, `latex`, `html` and `write`. Its
        `paper` is the table with one row for each model, and one column for each attack and threat model.

    Raises:
        InputError: If no directory is given, a result is missing or corrupt, the number of `labels` differs from that
            of `directories`, or a model has no threat model in common with the first.
    """
    if not directories:
        raise InputError("compare needs at least one result directory.")
    if labels is not None and (isinstance(labels, str) or len(labels) != len(directories)):
        raise InputError(
            f"{format_option('labels')} must list one label for each of the {len(directories)} directories, "
            f"got {labels!r}."
        )
    entries = []
    for index, directory in enumerate(directories):
        label = None if labels is None else str(labels[index])
        for result in _read_results(Path(directory).expanduser()):
            entries.append(ComparisonEntry(str(directory), index, result, label))

    rows = group_rows(entries)
    baseline_row = rows[0]
    for row in rows[1:]:
        if row.protocols.isdisjoint(baseline_row.protocols):
            baseline = baseline_row.entries[0]
            entry = row.entries[0]
            raise InputError(
                f"{baseline.directory} measures {describe_protocol(baseline.result)}, but {entry.directory} measures "
                f"{describe_protocol(entry.result)}. Results for different threat models cannot be compared: evaluate "
                "both under the same one."
            )
    table = make_paired_table(entries)
    threat_model_count = len({entry.protocol for entry in entries})
    return Comparison(**vars(table), paper=make_paper_table(rows), threat_model_count=threat_model_count)


def _read_results(path: Path) -> list[Record]:
    """Return the result at `path`, or the finished results of the audit there."""
    is_file_name = path.name in (RESULT_FILE, AUDIT_FILE)
    directory = path.parent if is_file_name else path
    if path.name != AUDIT_FILE and (directory / RESULT_FILE).is_file():
        return [_read_result(directory / RESULT_FILE)]
    if path.name != RESULT_FILE and (directory / AUDIT_FILE).is_file():
        with open_record(directory / AUDIT_FILE) as audit:
            result_paths = get_result_paths(audit, directory)
        if result_paths:
            return [_read_result(result_path) for result_path in result_paths.values()]
    raise InputError(
        f"{path} contains no {RESULT_FILE}. Pass the {format_option('out')} of a finished evaluation or audit."
    )


def _read_result(path: Path) -> Record:
    with open_record(path) as result:
        # Read every field here, where `open_record` reports a missing one as corruption.
        entry = ComparisonEntry("", 0, result, None)
        entries = [entry, replace(entry, directory_index=1)]
        make_paired_table(entries)
        make_paper_table(group_rows(entries))
        return result
