"""Interprets a table's columns: which names the image, which the label, and which the split."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from askvit.data import columns as column_selection
from askvit.data.columns import describe_columns, get_column_name, normalize_column_name, parse_booleans
from askvit.data.image_index import ImageFileIndex
from askvit.data.inventory import has_image_suffix
from askvit.data.labels import parse_labels
from askvit.data.reading import DataOptions
from askvit.data.split_names import infer_split, is_split_name, split_words
from askvit.data.table_files import FILE_COLUMNS, LIST_SEPARATOR, Table, read_tables
from askvit.errors import InputError, format_items, format_option

SAMPLE_SIZE = 200  # rows that decide whether a column names images
_METADATA_COLUMN = re.compile(
    r"(image|img|file|original)?(width|height|[wh]|size|bytes|channels|format|mode|md5|sha\d*|hash|url|link|date|time)"
    r"|(bbox|roi)?([xy](min|max|\d)?)|bbox|author|photographer|credit|licen[cs]e|source|caption|text|prompt|description"
    r"|comments?|notes?|annotator|annotationid|(created|updated)at|leadtime|timestamp|k?fold|index|unnamed\d+|id|weight"
)
_CLASS_LIST_WORDS = {"classes", "categories", "names", "map", "mapping", "synsets", "labelmap", "classnames"}


class LabelTable:
    """A table whose rows refer to images. Each property is computed, and raises its InputError, on first use."""

    def __init__(self, table: Table, index: ImageFileIndex, options: DataOptions) -> None:
        self.table = table
        self.path = table.path
        self.columns = table.columns
        self.index = index
        self.options = options
        self._directory = str(table.path.parent)

    @cached_property
    def named_split(self) -> str | None:
        """The split that the name of the sheet, the file or its directory refers to."""
        if self.table.sheet and is_split_name(self.table.sheet):
            return infer_split(self.table.sheet)
        if split := infer_split(self.path.stem):
            return split
        is_below_root = self.path.parent != self.index.root.path
        return infer_split(self.path.parent.name) if is_below_root and is_split_name(self.path.parent.name) else None

    @cached_property
    def file_columns(self) -> list[str]:
        """The columns that name images most convincingly. If there is none, the table is about something else."""
        if self.options.file_column:
            return [get_column_name(self.columns, self.options.file_column, "file_column", self.path)]
        scores = {name: score for name in self.columns if (score := self._score_file_column(name))}
        return [name for name, score in scores.items() if score == max(scores.values())]

    @cached_property
    def matches(self) -> list[list[str]]:
        """For each row, the images that it could refer to."""
        matches, *alternatives = (self._match_cells(self.columns[name]) for name in self.file_columns)
        if any(alternative != matches for alternative in alternatives):
            raise InputError(
                f"{self.path} has several columns that name different images: "
                f"{describe_columns(self.columns, self.file_columns)}. Select one with {format_option('file_column')}."
            )
        return matches

    @cached_property
    def images(self) -> list[str]:
        """The image of each row."""
        if row := self.table.irregular_row:
            raise InputError(f"Line {row[0]} of {self.path} has more cells than columns: {format_items(row[1])[:200]}.")
        matches = self.matches
        if self.row_splits and any(len(images) > 1 for images in matches):
            matches = [
                [image for image in images if self.index.get_split(image) == split] or images
                for images, split in zip(matches, self.row_splits, strict=True)
            ]
        if missing_rows := [row for row, images in enumerate(matches) if not images]:
            raise InputError(
                f"{len(missing_rows):,} of the images in {self.path} are not beside it: "
                f"{self._describe_rows(missing_rows)}. Add them or remove the rows. If another column than "
                f"{self.file_columns[0]!r} names the images, select it with {format_option('file_column')}."
            )
        if ambiguous_rows := [row for row, images in enumerate(matches) if len(images) > 1]:
            raise InputError(
                f"{len(ambiguous_rows):,} of the images in {self.path} could be one of several files, such as "
                f"{format_items(matches[ambiguous_rows[0]], 2)}. Add their directories: "
                f"{self._describe_rows(ambiguous_rows)}."
            )
        return [images[0] for images in matches]

    @cached_property
    def named_label_columns(self) -> list[str]:
        """The columns that the option `label_column` or their own names declare to be the label."""
        if self.options.label_column:
            return [get_column_name(self.columns, self.options.label_column, "label_column", self.path)]
        names = column_selection.find_label_columns([name for name in self.columns if name not in self.file_columns])
        if not names or not set(names) <= set(self.one_hot_columns):
            return names
        flags = [parse_booleans(self.columns[name]) or [] for name in self.one_hot_columns]
        if any(sum(row) != 1 for row in zip(*flags, strict=True)):
            return names
        if len(flags) > 2:
            return []
        raise InputError(
            f"The column {names[0]!r} of {self.path} could be the label, or one of the one-hot classes "
            f"{format_items(self.one_hot_columns)}. Select it with {format_option('label_column')}, or rename it if it "
            "is a class."
        )

    @cached_property
    def one_hot_columns(self) -> list[str]:
        """The boolean columns, if there are several and most rows have exactly one of them set."""
        flags = {
            name: values
            for name, cells in self.columns.items()
            if name not in self.file_columns and not re.match("is[ _]", name) and (values := parse_booleans(cells))
        }
        one_hot_count = sum(sum(row) == 1 for row in zip(*flags.values(), strict=True))
        is_one_hot = self.table.has_header and len(flags) > 1 and 2 * one_hot_count >= len(self.table.line_numbers)
        return list(flags) if is_one_hot else []

    @cached_property
    def label_candidates(self) -> list[str]:
        """The columns that could hold labels: by name, or else by their values. Empty for a list of files."""
        if self.named_label_columns or self.one_hot_columns:
            return self.named_label_columns or self.one_hot_columns
        excluded_names = {*self.file_columns, self._split_column and self._split_column[0]}
        names = [name for name in self.columns if name not in excluded_names and any(self.columns[name])]
        numeric_names = [name for name in names if all(map(_is_number, set(self.columns[name])))]
        if not self.table.has_header and len(numeric_names) == 4:  # a bounding box
            names = [name for name in names if name not in numeric_names]
        names = [name for name in names if not _METADATA_COLUMN.fullmatch(normalize_column_name(name))]
        row_count = len(self.table.line_numbers)
        repeating_names = [name for name in names if len(set(self.columns[name])) < row_count]
        return repeating_names or (names if row_count <= 10 else [])

    @cached_property
    def label_column(self) -> str | None:
        """The column that holds the labels, or None if they are one-hot."""
        if self.one_hot_columns and not self.named_label_columns:
            return None
        return column_selection.select_label_column(self.columns, self.label_candidates, self.path)

    @cached_property
    def labels(self) -> list[str | None]:
        """The label of each row, or None if it has none."""
        cells = self._decode_one_hot() if self.label_column is None else self.columns[self.label_column]
        for row, cell in enumerate(cells):
            if LIST_SEPARATOR in cell or cell.startswith('{"choices"'):
                raise InputError(
                    f"Line {self.table.line_numbers[row]} of {self.path} has several labels: "
                    f"{cell.replace(LIST_SEPARATOR, ', ')[:200]}. Each image needs exactly one. Correct the row, or "
                    f"select one column with {format_option('label_column')}."
                )
        return parse_labels(cells)

    @property
    def row_splits(self) -> list[str] | None:
        """The split of each row, if a column states it."""
        return self._split_column[1] if self._split_column else None

    def has_column(self, name: str | None) -> bool:
        """Return whether the table has the column that an option names. None, the default, is always satisfied."""
        return name is None or normalize_column_name(name) in map(normalize_column_name, self.columns)

    def describe(self, with_labels: bool) -> str:
        """Return the file's name with the columns that are used."""
        parts = [f"files in column {self.file_columns[0]!r}"]
        if with_labels:
            parts.append(f"labels in column {self.label_column!r}" if self.label_column else "one-hot labels")
        if self._split_column:
            parts.append(f"splits in column {self._split_column[0]!r}")
        name = self.path.relative_to(self.index.root.path) if self._is_in_root else self.path
        return f"{name} ({', '.join(parts)})"

    @property
    def _is_in_root(self) -> bool:
        return self.path.is_relative_to(self.index.root.path)

    @cached_property
    def _split_column(self) -> tuple[str, list[str]] | None:
        excluded_names = {*self.file_columns, *(self.named_label_columns or self.one_hot_columns)}
        columns = {name: cells for name, cells in self.columns.items() if name not in excluded_names}
        return column_selection.read_split_column(columns, self.options.split_column, self.path)

    def _match_cells(self, cells: Sequence[str]) -> list[list[str]]:
        # A table in a split's directory is about that directory, whatever the table's name.
        split = self.index.splits_by_directory.get(self._directory, self.named_split)
        return [self.index.find_images(cell, self._directory, split) for cell in cells]

    def _score_file_column(self, name: str) -> tuple[float, ...] | None:
        """Return how convincingly the column `name` names images, or None if it does not."""
        cells = self.columns[name]
        sample = [cell for cell in cells[:: max(len(cells) // SAMPLE_SIZE, 1)] if cell]
        if not sample or name == self.options.label_column or column_selection.find_label_columns([name]):
            return None
        matches = [self.index.find_images(cell, self._directory) for cell in sample]
        matched_fraction = sum(map(bool, matches)) / len(sample)
        unique_fraction = sum(len(images) == 1 for images in matches) / len(sample)
        has_known_name = normalize_column_name(name) in FILE_COLUMNS
        has_suffixes = 2 * sum(map(has_image_suffix, sample)) > len(sample)
        are_numbers = all(map(str.isdecimal, sample))
        if are_numbers:  # row numbers and class indices also match files such as 0.png
            has_id_name = has_known_name or bool({"id", "image", "img", "file"} & set(split_words(name)))
            is_first_without_header = not self.table.has_header and name == "1" and len(self.columns) > 1
            is_class_list = bool(_CLASS_LIST_WORDS & set(split_words(self.path.stem)))
            if is_class_list or not (has_id_name or (is_first_without_header and matched_fraction == 1)):
                return None
            is_short = 2 * len(cells) < self.index.root.image_count and not self.named_split
            has_labels = bool(self.options.label_column or column_selection.find_label_columns(self.columns))
            if is_short and (not has_labels or unique_fraction < 0.5):
                return None
        is_declared = has_known_name and has_suffixes and bool(column_selection.find_label_columns(self.columns))
        if matched_fraction < 0.5 and not is_declared and not (matched_fraction and (has_suffixes or has_known_name)):
            return None
        return not are_numbers, matched_fraction >= 0.5, has_known_name, unique_fraction >= 0.5, has_suffixes

    def _decode_one_hot(self) -> list[str]:
        flags = [parse_booleans(self.columns[name]) or [] for name in self.one_hot_columns]
        names = ["" if name.lower() in ("unlabeled", "unlabelled") else name for name in self.one_hot_columns]
        return [
            LIST_SEPARATOR.join(name for name, flag in zip(names, row, strict=True) if flag)
            for row in zip(*flags, strict=True)
        ]

    def _describe_rows(self, rows: list[int]) -> str:
        cells = self.columns[self.file_columns[0]]
        return format_items([f"{cells[row]} (line {self.table.line_numbers[row]})" for row in rows], 20)


def open_label_tables(path: Path, index: ImageFileIndex, options: DataOptions) -> list[LabelTable]:
    """Return the tables in the file at `path`, whether or not their rows refer to images."""

    def is_image(cell: str) -> bool:
        return 0 < len(cell) < 1024 and bool(index.find_images(cell, str(path.parent)))

    return [LabelTable(table, index, options) for table in read_tables(path, is_image) if table.line_numbers]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d*)?", cell))
