"""The comparison table with one row for each model, and one column for each attack and threat model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from askvit.report.comparison_rows import ComparisonEntry, ComparisonRow
from askvit.report.pairing import Outcomes, count_pairs, get_attack_outcomes, get_clean_outcomes, get_robust_outcomes
from askvit.report.records import CLEAN, Record, get_accuracy
from askvit.report.statistics import SIGNIFICANCE_LEVEL
from askvit.report.tables import NOT_RUN, SIGNIFICANCE_MARK, WARNING_MARK, Table

WORST_CASE = "worst case"
MEAN = "mean"  # of the corruptions and severities
SETTING_COLUMNS = ("Data", "Images")
MAX_TITLE_WIDTH = 12


@dataclass(frozen=True)
class Cell:
    threat_title: str
    attack_title: str
    accuracy: float
    outcomes: Outcomes | None  # None if the accuracy is not a fraction of the images, and has no paired test
    result: Record


type Cells = dict[tuple[Hashable, str], Cell]  # by protocol and attack


def make_paper_table(rows: Sequence[ComparisonRow]) -> Table:
    cells_by_row = [_make_cells(row) for row in rows]
    columns = _get_columns(cells_by_row)
    attack_titles = {cell.attack_title for cell in columns.values()} - {"", MEAN}
    shared_attack = attack_titles.pop() if len(attack_titles) == 1 else None
    header = ["Model", *SETTING_COLUMNS]
    for cell in columns.values():
        has_attack_title = cell.attack_title not in ("", shared_attack)
        header.append(f"{cell.threat_title}: {cell.attack_title}" if has_attack_title else cell.threat_title)

    names = [row.entries[0].name for row in rows]
    baseline_cells = cells_by_row[0]
    table_rows = []
    for row, name, cells in zip(rows, names, cells_by_row, strict=True):
        main_result = _get_main_result(row)
        label = f"{name} ({row.entries[0].directory})" if names.count(name) > 1 else name
        texts = [_format_cell(cells.get(key), baseline_cells.get(key), main_result["images"]) for key in columns]
        table_rows.append([label, main_result["data"], str(main_result["images"]), *texts])
    note = _make_note(table_rows, shared_attack)
    return Table(header, table_rows, note, SETTING_COLUMNS, has_suffixes=False, max_title_width=MAX_TITLE_WIDTH)


def _get_columns(cells_by_row: list[Cells]) -> Cells:
    """Return one cell of each column, with the columns of a threat model adjacent and its worst case last."""
    columns: Cells = {}
    for cells in cells_by_row:
        columns |= cells
    protocols = list(dict.fromkeys(protocol for protocol, _ in columns))
    keys = sorted(columns, key=lambda key: (protocols.index(key[0]), key[1] == WORST_CASE))
    return {key: columns[key] for key in keys}


def _get_main_result(row: ComparisonRow) -> Record:
    """Return the result with the most clean images. A published set of corrupted images has none."""
    results = [entry.result for entry in row.entries]
    return max(results, key=lambda result: (result["clean_accuracy"] is not None, result["images"]))


def _make_cells(row: ComparisonRow) -> Cells:
    cells: Cells = {}
    result = _get_main_result(row)
    if result["clean_accuracy"] is not None:
        cells[CLEAN, ""] = Cell("Clean", "", result["clean_accuracy"], get_clean_outcomes(result), result)
    protocols = [entry.protocol for entry in row.entries]
    for entry in row.entries:
        # Other attacks of the row, in another result, may be on other images. It then has no worst case.
        has_all_attacks = protocols.count(entry.protocol) == 1
        cells |= {(entry.protocol, cell.attack_title): cell for cell in _make_attack_cells(entry, has_all_attacks)}
    return cells


def _make_attack_cells(entry: ComparisonEntry, has_all_attacks: bool) -> list[Cell]:
    result = entry.result
    threat_title = result["threat"]["text"]
    if result["transfer_from"]:
        threat_title += f" from {result['transfer_from']}"
    if result["target"] is not None:
        threat_title += f" aimed at '{result['target']}'"

    if result.get("corruptions"):
        threat_title += f", {result['corruptions']['source']}"
        return [Cell(threat_title, MEAN, get_accuracy(result), None, result)]
    attack_names = [attack["attack"] for attack in result["attacks"]]
    outcomes_by_title = {name: get_attack_outcomes(result, index) for index, name in enumerate(attack_names)}
    if len(attack_names) > 1 and has_all_attacks:
        outcomes_by_title[WORST_CASE] = get_robust_outcomes(result)
    return [
        Cell(threat_title, title, fmean(outcomes.is_correct), outcomes, result)
        for title, outcomes in outcomes_by_title.items()
    ]


def _format_cell(cell: Cell | None, baseline: Cell | None, row_image_count: int) -> str:
    if cell is None:
        return NOT_RUN
    text = f"{100 * cell.accuracy:.1f}"
    if baseline and baseline is not cell and baseline.outcomes and cell.outcomes:
        counts = count_pairs(baseline.outcomes, cell.outcomes)
        if counts and counts.p_value < SIGNIFICANCE_LEVEL:
            text += SIGNIFICANCE_MARK
    if cell.result["images"] != row_image_count:
        text += f" (n={cell.result['images']})"
    if cell.result["warnings"] and (cell.attack_title or not cell.result["attacks"]):
        text += f" {WARNING_MARK}"
    return text


def _make_note(table_rows: list[list[str]], shared_attack: str | None) -> str:
    accuracy_text = " ".join(text for row in table_rows for text in row[1 + len(SETTING_COLUMNS) :])
    sentences = ["Accuracy in percent."]
    if shared_attack:
        sentences.append(f"The attack is {shared_attack}.")
    if len(table_rows) > 1:
        sentences.append(
            f"{SIGNIFICANCE_MARK} differs from the first row on their shared images, by McNemar's exact test at "
            f"{SIGNIFICANCE_LEVEL}, uncorrected for multiple comparisons."
        )
    if "(n=" in accuracy_text:
        sentences.append("n is the number of images, where it differs from Images.")
    if WARNING_MARK in accuracy_text:
        sentences.append(f"{WARNING_MARK} The result has a warning, and is not reliable. Its report gives the cause.")
    return " ".join(sentences)
