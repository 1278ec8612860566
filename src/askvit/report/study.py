"""Renders a study's record as HTML, Markdown, LaTeX and CSV."""

from base64 import b64encode
from pathlib import Path
from statistics import fmean, stdev

from askvit.report.page import write_page
from askvit.report.records import Record
from askvit.report.statistics import SIGNIFICANCE_LEVEL, compute_welch_p_value
from askvit.report.tables import NOT_RUN, SIGNIFICANCE_MARK, WARNING_MARK, Table
from askvit.storage.serialization import open_record

type SeedValues = list[float | None]  # one for each seed; None if no adversarial example was found
NONE_FOUND = "none found"


def write_study_report(path: Path) -> Table:
    """Write the report files beside the record at `path`, with the same stem."""
    with open_record(path) as study:
        notes = _make_notes(study)
        table = _make_table(study, " ".join(notes))
        figures = []
        for figure in study["figures"]:
            png = path.with_name(figure["file"]).read_bytes()
            figures.append(figure | {"png": b64encode(png).decode()})
    table.write(path.parent, path.stem)
    write_page(path.with_suffix(".html"), "study.html.jinja", study=study, table=table, notes=notes, figures=figures)
    return table


def _make_table(study: Record, note: str) -> Table:
    values_by_label = {row["label"]: row["values"] for row in study["rows"]}
    rows = []
    for row in study["rows"]:
        baseline_values = values_by_label[row["against"]] if row["against"] else {}
        rows.append(_format_row(row, baseline_values, study["columns"]))
    widest_row = max(reversed(rows), key=len)
    header = list(widest_row)
    return Table(header, [[row.get(title, NONE_FOUND) for title in header] for row in rows], note)


def _format_row(row: Record, baseline_values: dict[str, SeedValues], columns: list[Record]) -> dict[str, str]:
    """Return the cells of `row` by column title."""

    def format_metric(name: str, scale: float = 100, digits: int = 1) -> str:
        return _format_cell(row["values"].get(name), baseline_values.get(name), scale, digits)

    def add_paper_cell(name: str, title: str) -> None:
        if name in row["printed"]:
            cells[f"{title}, paper"] = f"{row['printed'][name]:.1f}"

    cells = {"Model": row["label"], "Parameters": f"{row['parameters']:,}", "Clean": format_metric("clean")}
    add_paper_cell("clean", "Clean")
    cells["Verdict"] = format_metric("verdict")
    if row["warnings"]:
        cells["Verdict"] += f" {WARNING_MARK}"
    for column in columns:
        name = column["name"]
        title = column["title"]
        if column["attack"]:
            for protocol in ("transfer", "direct"):
                cells[f"{title}, {protocol}"] = format_metric(f"{name} {protocol}")
        else:
            cells[title] = format_metric(name)
        if f"{name} distance" in row["values"]:
            cells[f"{title}, median L2"] = format_metric(f"{name} distance", scale=1, digits=3)
        add_paper_cell(name, title)
    return cells


def _format_cell(values: SeedValues | None, baseline_values: SeedValues | None, scale: float, digits: int) -> str:
    """Return the mean and standard deviation of `values`, marked if they differ significantly from the baseline."""
    if not values:
        return NOT_RUN
    if None in values:
        return NONE_FOUND
    sample = _scale_values(values, scale)
    text = f"{fmean(sample):.{digits}f}"
    if len(sample) > 1:
        text += f" \N{PLUS-MINUS SIGN} {stdev(sample):.{digits}f}"
    if compute_welch_p_value(sample, _scale_values(baseline_values or [], scale)) < SIGNIFICANCE_LEVEL:
        text += SIGNIFICANCE_MARK
    return text


def _scale_values(values: SeedValues, scale: float) -> list[float]:
    return [scale * value for value in values if value is not None]


def _make_notes(study: Record) -> list[str]:
    rows = study["rows"]
    attack_columns = [column for column in study["columns"] if column["attack"]]
    aggregation = "from one seed"
    if study["seeds"] > 1:
        aggregation = f"the mean and standard deviation of {study['seeds']} seeds"
    notes = [
        f"Accuracy in percent on {study['data']} at the {study['scale']} scale, {aggregation}.",
        f"Clean and Verdict: {rows[0]['images']:,} test images, {study['threat']}.",
    ]
    for column in attack_columns:
        notes.append(f"{column['title']}: {column['attack']}, {column['images']:,} images, {column['threat']}.")
    notes.append(
        f"Transfer scores one set of examples, generated on a {study['source']} without adversarial training. "
        "Direct attacks each model."
    )
    if any(column["images"] < rows[0]["images"] for column in attack_columns):
        notes.append("A column on fewer images is a different sample, so it can exceed Clean.")
    if len({row["side"] for row in rows}) > 1:
        notes.append("The models differ in image size: examples are resized for them, and an L2 epsilon grows with it.")
    if study["scale"] != "paper":
        notes.append("Each network is a scaled-down version of the one that it is named after.")
    if any(row["printed"] for row in rows):
        notes.append(
            "The paper's values are for reference: they come from its own networks, data and unstated threat model."
        )
    if study["seeds"] > 1 and any(row["against"] for row in rows):
        notes.append(
            f"{SIGNIFICANCE_MARK} differs from the row's baseline by Welch's t-test at {SIGNIFICANCE_LEVEL}, "
            "uncorrected for multiple comparisons."
        )
    if any(row["warnings"] for row in rows):
        notes.append(
            f"{WARNING_MARK} The verdict is not reliable for at least one seed. The HTML page gives the cause."
        )
    return notes
