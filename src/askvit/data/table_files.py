"""Parses delimited text, spreadsheets, JSON and parquet files into columns of text."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from askvit.data.columns import find_label_columns, normalize_column_name
from askvit.data.inventory import IMAGE_SUFFIXES, has_image_suffix
from askvit.data.json_records import extract_records
from askvit.errors import InputError, get_first_line

type Row = tuple[int, list[str]]  # the line number and the cells
type ImagePredicate = Callable[[str], bool]

# In order of preference among tables that say the same.
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *SPREADSHEET_SUFFIXES, ".jsonl", ".ndjson", ".json", ".parquet")
FILE_COLUMNS = (
    "filename", "filepath", "file", "path", "imagepath", "imagefile", "imagename", "image", "img", "imageid", "id",
)  # fmt: skip
MAX_BYTES = 2**30
MAX_TITLE_ROWS = 50
LIST_SEPARATOR = "\x1f"  # joins the items of a cell that holds a list
_NAME_WITH_SPACES = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.IGNORECASE)


class UnreadableTableError(InputError):
    """A file cannot be parsed, so it is unknown whether it holds labels."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]  # without a header, they are named "1", "2" and so on
    line_numbers: list[int]
    has_header: bool
    irregular_row: Row | None = None  # the first row with more cells than there are columns
    sheet: str | None = None


def read_tables(path: Path, is_image: ImagePredicate) -> list[Table]:
    """Return the table in the file at `path`, or one for each sheet. `is_image` locates the first row of data.

    Text and sheets that have neither a known header nor the name of an image near their top give no table.

    Raises:
        UnreadableTableError: If the file is corrupt or too large.
        InputError: If text that refers to images is not UTF-8.
    """
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 30} GiB")
        if suffix in TEXT_SUFFIXES:
            return _read_text(path, is_image)
        if suffix in SPREADSHEET_SUFFIXES:
            return _read_workbook(path, is_image)
        return _read_records(path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, CalamineError, pa.ArrowException) as error:
        raise UnreadableTableError(f"Cannot read the table {path}: {get_first_line(error)}.") from error


def format_cell(value: Any) -> str:
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(format_cell, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def _read_records(path: Path) -> list[Table]:
    if path.suffix.lower() == ".parquet":
        document = pq.read_table(path).to_pylist()
    elif path.suffix.lower() == ".json":
        document = json.loads(path.read_bytes())
    else:
        document = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    records = extract_records(document)
    names = dict.fromkeys(name for record in records for name in record)
    if not records or len(names) > 10_000:
        return []
    columns = {name: [format_cell(record.get(name)) for record in records] for name in names}
    return [Table(path, columns, list(range(1, len(records) + 1)), has_header=True)]


def _read_workbook(path: Path, is_image: ImagePredicate) -> list[Table]:
    tables = []
    with CalamineWorkbook.from_path(path) as workbook:
        for sheet in workbook.sheet_names:
            values = workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python(skip_empty_area=False)
            rows = list(_clean_rows((number, map(format_cell, row)) for number, row in enumerate(values, 1)))
            if start := _locate_start(rows[:MAX_TITLE_ROWS], is_image):
                tables.append(_build_table(path, rows, start, sheet))
    return tables


def _read_text(path: Path, is_image: ImagePredicate) -> list[Table]:
    parsers: list[Callable[[Iterable[str]], Iterator[Row]]]
    parsers = [partial(_parse_delimited, delimiter=delimiter) for delimiter in ",;\t|"]
    parsers += [_parse_whitespace, _parse_name_with_spaces]
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        head = file.readlines(2**18)
    if any("\0" in line for line in head):
        raise UnreadableTableError(f"{path} is not text in UTF-8. Save it again as that.")
    starts = []
    for parser in parsers:
        try:
            start = _locate_start(list(islice(parser(head), MAX_TITLE_ROWS)), is_image)
        except csv.Error:  # this delimiter gives an oversized field, so it is not the file's
            continue
        if start:
            starts.append((start, parser))
    if not starts:
        return []
    start, parser = max(starts, key=lambda candidate: candidate[0].score)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [_build_table(path, parser(file), start)]
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not a table in UTF-8: {error}. Save it again as that.") from error


def _parse_delimited(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return _clean_rows((reader.line_num, row) for row in reader)


def _parse_whitespace(lines: Iterable[str]) -> Iterator[Row]:
    return _clean_rows((number, line.split()) for number, line in enumerate(lines, 1) if not line.startswith("#"))


def _parse_name_with_spaces(lines: Iterable[str]) -> Iterator[Row]:
    """Parse lines such as "my photo.jpg golden retriever" into two cells."""
    for number, line in enumerate(lines, 1):
        if match := _NAME_WITH_SPACES.match(line):
            yield number, [match[1].strip(), match[2].strip()]
        elif line.strip() and not line.startswith("#"):
            yield number, line.split()


def _clean_rows(rows: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Row]:
    """Yield the non-empty `rows`, with their cells stripped."""
    for number, row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield number, cells


@dataclass(frozen=True)
class _Start:
    """Where a table starts, under one way of splitting its lines."""

    line_number: int  # of the header, or of the first row if there is none
    cells: list[str]
    has_header: bool
    score: tuple[int, ...]  # higher for a more plausible way of splitting


def _locate_start(rows: list[Row], is_image: ImagePredicate) -> _Start | None:
    """Return the header among the leading `rows`, or else the first row that names an image."""
    image_flags = [any(map(is_image, cells)) for _, cells in rows]
    suffix_flags = [any(map(has_image_suffix, cells)) for _, cells in rows]
    widths = {_count_cells(cells) for (_, cells), flag in zip(rows, image_flags, strict=True) if flag}
    score: tuple[int, ...] = (sum(image_flags), min(widths, default=0) > 1, len(widths) == 1)

    data_flags = suffix_flags if any(suffix_flags) else image_flags
    for (number, cells), has_suffix in zip(rows, suffix_flags, strict=True):
        if has_suffix:
            break
        if _names_file_column(cells) and find_label_columns(cells):
            return _Start(number, cells, True, (*score[:2], True, *score[2:]))
    if not any(data_flags):
        return None

    score = (*score[:2], False, *score[2:])
    data_index = data_flags.index(True)
    data_number, data_cells = rows[data_index]
    if not any(suffix_flags) and _names_file_column(data_cells):  # a class called 0 matches the image 0.png
        return _Start(data_number, data_cells, True, score)
    if data_index:
        number, cells = rows[data_index - 1]
        is_comment = cells[0].startswith("#") and len(cells) != len(data_cells)
        if _count_cells(cells) >= _count_cells(data_cells) and not is_comment:
            # A row whose values recur below it is data, whose image is missing.
            later_rows = [other for _, other in rows[data_index:] if other != cells]
            recurs = any(a == b != "" for other in later_rows for a, b in zip(cells, other, strict=False))
            return _Start(number, cells, any(suffix_flags) or _names_file_column(cells) or not recurs, score)
    return _Start(data_number, data_cells, False, score)


def _names_file_column(cells: list[str]) -> bool:
    return any(normalize_column_name(cell) in FILE_COLUMNS for cell in cells)


def _count_cells(cells: list[str]) -> int:
    """Return the number of `cells` without the trailing empty ones."""
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _build_table(path: Path, rows: Iterable[Row], start: _Start, sheet: str | None = None) -> Table:
    width = _count_cells(start.cells)
    names: list[str] = []
    for number, cell in enumerate(start.cells[:width], 1):
        name = cell if start.has_header and cell else str(number)
        while name in names:
            name += " "  # keeps a repeated name's column, under the same normalized name
        names.append(name)

    columns: list[list[str]] = [[] for _ in names]
    line_numbers = []
    irregular_row = None
    for number, cells in rows:
        if number < start.line_number or (start.has_header and cells == start.cells):
            continue
        if len(cells) != width:
            if any(cells[width:]):
                irregular_row = irregular_row or (number, cells)
            cells = (cells + [""] * width)[:width]
        line_numbers.append(number)
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)
    return Table(path, dict(zip(names, columns, strict=True)), line_numbers, start.has_header, irregular_row, sheet)
