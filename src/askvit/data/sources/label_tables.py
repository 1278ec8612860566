"""Image files with tables that give their labels, their splits or both.

Every table in the inventory is examined. One that refers to images is used, agrees with what is used, or is refused.
"""

import json
import logging
import re
from pathlib import Path

from askvit.data.columns import LABEL_COLUMNS, describe_columns, find_label_columns, normalize_column_name
from askvit.data.image_index import ImageFileIndex
from askvit.data.inventory import Directory
from askvit.data.labels import is_same_partition, normalize_spelling, parse_labels
from askvit.data.reading import DataOptions, Reading
from askvit.data.sources import class_directories
from askvit.data.sources.table_merging import DirectoryLabels, format_table_hint, merge_tables
from askvit.data.split_names import ALL, is_split_name, split_words
from askvit.data.table_files import FILE_COLUMNS, TABLE_SUFFIXES, UnreadableTableError, read_tables
from askvit.data.tables import LabelTable, open_label_tables
from askvit.errors import InputError, format_items, format_option

logger = logging.getLogger(__name__)

LAYOUT = "table"
MAX_TEXT_FILES = 64  # more in one directory are per-image sidecar files, not tables
_OUTPUT_WORDS = {"submission", "submissions", "submit", "prediction", "predictions", "preds", "results", "readme"}
_LABEL_WORD = re.compile(r"\w*labels?|annotations?|annos?|gt|truth|groundtruth|metadata|splits?")
_UNSUPPORTED_SUFFIXES = (".mat", ".xml", ".yaml", ".yml", ".pkl", ".npy", ".h5", ".numbers")


def read(root: Directory, options: DataOptions) -> Reading | None:
    """Return the reading that the tables give, or None if they add nothing to the class directories."""
    index = ImageFileIndex(root)
    directories = DirectoryLabels(root)
    is_requested = bool(options.table or options.label_column or options.layout)
    if options.table:
        tables = _open_requested_tables(options.table, index, options)
    elif root.image_count:
        tables = _open_all_tables(index, directories, options)
    else:
        return None

    label_tables = [table for table in tables if _provides_labels(table, directories, is_requested)]
    list_tables = [table for table in tables if table not in label_tables and (table.row_splits or table.named_split)]
    if not label_tables:
        if len(directories.class_names) < 2 and tables:
            raise InputError(
                f"{tables[0].path} names images, but has no column of labels. Its columns are "
                f"{describe_columns(tables[0].columns, tables[0].columns)}. Select one with "
                f"{format_option('label_column')}."
            )
        if not any(_changes_splits(table) for table in list_tables) and not (options.table and list_tables):
            return None
    return merge_tables(label_tables, list_tables, index, directories, options, is_requested)


def _open_requested_tables(value: str, index: ImageFileIndex, options: DataOptions) -> list[LabelTable]:
    root = index.root.path
    names = [value] if (root / value).is_file() or Path(value).is_file() else value.split(",")
    tables = []
    for name in map(str.strip, names):
        path = root / name if (root / name).is_file() else Path(name).expanduser()
        if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"{format_option('table', name)} must be a file in {root} that ends in {', '.join(TABLE_SUFFIXES)}."
            )
        if path.resolve().is_relative_to(root.resolve()) and not path.is_relative_to(root):
            path = root / path.resolve().relative_to(root.resolve())
        image_tables = [table for table in open_label_tables(path, index, options) if table.file_columns]
        if not image_tables:
            raise InputError(
                f"No column of {path} names the images under {root}. Pass the directory of the images as the data and "
                f"the table as {format_option('table')}, or select the column with {format_option('file_column')}."
            )
        tables += image_tables
    return tables


def _open_all_tables(index: ImageFileIndex, directories: DirectoryLabels, options: DataOptions) -> list[LabelTable]:
    """Return the tables that refer to images, the preferred of equivalent ones first.

    Raises:
        InputError: If a file is named like labels or splits that the directories do not give, but cannot be used.
    """
    tables = []
    for path in _list_candidate_files(index.root):
        words = split_words(path.stem)
        if _OUTPUT_WORDS.intersection(words) or _is_sidecar(path, index):
            continue
        is_supported = path.suffix.lower() in TABLE_SUFFIXES
        try:
            opened_tables = open_label_tables(path, index, options) if is_supported else []
        except UnreadableTableError as error:
            could_be_labels = is_split_name(path.stem) or len(directories.class_names) < 2
            if _has_label_name(path) or (could_be_labels and path.suffix.lower() not in (".json", ".txt")):
                raise InputError(f"{error} {format_table_hint()}") from error
            logger.info("%s It is not named like a table of labels, and is skipped.", error)
            continue
        image_tables = [
            table for table in opened_tables if table.has_column(options.file_column) and table.file_columns
        ]
        tables += image_tables
        if not image_tables and is_supported and not (options.file_column or options.label_column):
            _check_unmatched_labels(path, directories)
        names_splits = "split" in words or "splits" in words or (path.suffix == ".mat" and is_split_name(path.stem))
        if names_splits and not image_tables and not index.splits_by_directory:
            raise InputError(
                f"{path} seems to define splits, but not by file names that askvit can read. Convert it to a CSV file "
                f"with the header filename,label,split. {format_table_hint()}"
            )
    if not tables:
        _check_sidecar_labels(directories)
    # trainval.txt is the union of train.txt and val.txt, where those exist.
    plain_tables = [table for table in tables if not re.search(r"train[ _-]?val", table.path.stem.lower())]
    if any(table.named_split == "train" for table in plain_tables):
        tables = plain_tables
    return sorted(tables, key=lambda table: (not _is_plain_csv(table), not table.named_split))


def _check_unmatched_labels(path: Path, directories: DirectoryLabels) -> None:
    """Refuse a file that is named like labels and has about one row for each image, but names none of them."""
    if not _has_label_name(path):
        return
    row_count = sum(len(table.line_numbers) for table in read_tables(path, is_image=bool))
    if 2 * row_count >= directories.root.image_count and row_count > 2 * len(directories.class_names):
        raise InputError(
            f"{path} seems to hold labels, but none of its columns names the images under {directories.root.path}. Add "
            f"a column of file names, or select one with {format_option('file_column')}. {format_table_hint()}"
        )


def _is_sidecar(path: Path, index: ImageFileIndex) -> bool:
    """Return whether `path` describes the one image that it is named after, as a caption or YOLO's boxes do."""
    if path.suffix.lower() not in (".txt", ".json", ".xml") or _has_label_name(path) or is_split_name(path.stem):
        return False
    return bool(index.find_images(path.stem, str(path.parent)))


def _check_sidecar_labels(directories: DirectoryLabels) -> None:
    """Refuse class directories whose first image has a JSON file of its own that gives another label."""
    for directory in directories.root.walk():
        if not directory.images or not directory.files:
            continue
        image = directory.images[0]
        path = Path(image).with_suffix(".json")
        if not path.is_file() or image not in directories.labels:
            continue
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            logger.info("%s is not JSON, and is skipped: %s", path, error)
            continue
        for name in find_label_columns(document) if isinstance(document, dict) else ():
            label = document[name]
            if isinstance(label, str) and normalize_spelling(label) != normalize_spelling(directories.labels[image]):
                raise InputError(
                    f"{path} gives its image the {name} {label!r}, but its directory is {directories.labels[image]!r}. "
                    f"Collect the labels in one CSV file with the header filename,label. {format_table_hint()}"
                )


def _list_candidate_files(root: Directory) -> list[Path]:
    candidates = []
    for directory in root.walk():
        files = [file for file in directory.files if file.suffix.lower() in (*TABLE_SUFFIXES, *_UNSUPPORTED_SUFFIXES)]
        if len(files) > MAX_TEXT_FILES:
            files = [
                file for file in files if file.suffix == ".csv" or _has_label_name(file) or is_split_name(file.stem)
            ][:MAX_TEXT_FILES]
        candidates += files
    return candidates


def _has_label_name(path: Path) -> bool:
    return any(_LABEL_WORD.fullmatch(word) for word in split_words(path.stem))


def _is_plain_csv(table: LabelTable) -> bool:
    """Return whether `table` is a CSV file whose header has the primary names of a file and a label column."""
    names = set(map(normalize_column_name, table.columns))
    is_csv = table.path.suffix.lower() in (".csv", ".tsv")
    return is_csv and not names.isdisjoint(FILE_COLUMNS) and not names.isdisjoint(LABEL_COLUMNS)


def _provides_labels(table: LabelTable, directories: DirectoryLabels, is_requested: bool) -> bool:
    """Return whether the labels come from `table`; False if it has none, or repeats the class directories.

    Raises:
        InputError: If both the table and the class directories could be the labels.
    """
    is_test_table = table.named_split not in (None, "train")
    if is_test_table and not table.has_column(table.options.label_column):
        return False  # the unlabelled test table of a competition
    if not table.label_candidates:
        return False
    if is_requested or _is_plain_csv(table) or len(directories.class_names) < 2:
        return True
    rows = [row for row, images in enumerate(table.matches) if images and images[0] in directories.labels]
    if not rows:
        return True
    is_one_hot = table.label_candidates == table.one_hot_columns
    candidates = (
        [table.labels] if is_one_hot else [parse_labels(table.columns[name]) for name in table.label_candidates]
    )
    directory_labels = [directories.labels[table.matches[row][0]] for row in rows]
    for candidate in candidates:
        labels = [candidate[row] or "" for row in rows]
        if _repeats_directories(labels, directory_labels, [table.matches[row] for row in rows], directories):
            return False
    are_batches = all(re.search(r"\d", name) for name in directories.class_names)
    is_declared = bool(table.named_label_columns) or is_one_hot
    if is_declared and (are_batches or _has_label_name(table.path)) and len(rows) == len(table.matches):
        return True
    raise InputError(
        f"The labels could be the directories {format_items(sorted(directories.class_names))}, or come from "
        f"{table.path}, which has {describe_columns(table.columns, table.label_candidates)}. Select a column with "
        f"{format_option('label_column')}, or the directories with "
        f"{format_option('layout', class_directories.CLASS_LAYOUT)}."
    )


def _repeats_directories(
    labels: list[str], directory_labels: list[str], matches: list[list[str]], directories: DirectoryLabels
) -> bool:
    """Return whether `labels` are the names of the images' class directories, or indices for them."""
    if all(label.isdecimal() for label in labels) and not all(name.isdecimal() for name in directories.class_names):
        return is_same_partition(labels, directory_labels)
    keys = {name: normalize_spelling(name) for name in {*labels, *directories.class_names}}
    return all(
        any(keys[label] == keys.get(directories.labels.get(image, "")) for image in images)
        for label, images in zip(labels, matches, strict=True)
    )


def _changes_splits(table: LabelTable) -> bool:
    """Return whether `table` puts an image into another split than that of its directory."""
    splits = table.row_splits or [table.named_split or ALL] * len(table.matches)
    return any(
        images and split not in map(table.index.get_split, images)
        for images, split in zip(table.matches, splits, strict=True)
    )
