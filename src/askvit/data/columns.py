"""Selects the label column and the split column, for tables and parquet files alike."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from askvit.data.labels import is_same_partition, normalize_spelling
from askvit.data.split_names import SPLIT_NAMES, assign_splits, infer_split, is_split_name
from askvit.errors import InputError, format_items, format_option

type Columns = Mapping[str, Sequence[str]]

# Normalized names, in order of preference. A secondary name counts only if there is no primary one.
LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "classname", "category", "target")
SECONDARY_LABEL_COLUMNS = (
    "choice", "choices", "labelname", "categoryname", "classlabel", "classes", "truelabel", "groundtruth", "classid",
    "labelid", "categoryid", "classindex", "classidx",
)  # fmt: skip
SPLIT_COLUMNS = ("split", "splits", "subset", "partition", "datasplit", "datasetsplit", "splitname")
NO_COLUMN = "none"
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "1,0", "1.00", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "0.00", "false", "no"), False),
}


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def get_column_name(names: Collection[str], requested_name: str, option_name: str, path: Path) -> str:
    """Return the one of `names` that the value `requested_name` of the option `option_name` refers to."""
    if requested_name in names:
        return requested_name
    matches = [name for name in names if normalize_column_name(name) == normalize_column_name(requested_name)]
    if len(matches) != 1:
        raise InputError(
            f"{format_option(option_name, requested_name)} is not a column of {path}, which has: "
            f"{format_items(names, 30)}."
        )
    return matches[0]


def find_label_columns(names: Collection[str]) -> list[str]:
    """Return those of `names` that are names of a label column, in order of preference."""
    for known_names in (LABEL_COLUMNS, SECONDARY_LABEL_COLUMNS):
        if matches := [name for known in known_names for name in names if normalize_column_name(name) == known]:
            return matches
    return []


def select_label_column(columns: Columns, candidates: Sequence[str], path: Path) -> str:
    """Return the first of the non-empty `candidates`, provided that all group the rows alike, as a name and an id do.

    Raises:
        InputError: If the candidates disagree.
    """
    candidates = [name for name in candidates if any(columns[name])] or candidates
    if not all(is_same_partition(columns[candidates[0]], columns[name]) for name in candidates[1:]):
        raise InputError(
            f"{path} has several columns that could be the label: {describe_columns(columns, candidates)}. Select one "
            f"with {format_option('label_column')}."
        )
    return candidates[0]


def describe_columns(columns: Columns, names: Collection[str]) -> str:
    """Return `names`, each with a few of its values."""
    descriptions = [f"{name.strip()!r} ({format_items(dict.fromkeys(columns[name]), 3)[:80]})" for name in names]
    return format_items(descriptions, 12)


def parse_booleans(cells: Sequence[str]) -> list[bool] | None:
    """Return `cells` as booleans, or None if one of them is not a boolean."""
    if not all(value.lower() in _BOOLEANS for value in set(cells)):
        return None
    return [_BOOLEANS[cell.lower()] for cell in cells]


def read_split_column(columns: Columns, requested_name: str | None, path: Path) -> tuple[str, list[str]] | None:
    """Return the name of the split column and each row's split, or None if there is no such column.

    A split column is one that has such a name, one whose values name splits, or a flag such as `is_valid`.

    Raises:
        InputError: If several split columns disagree, or a value is not a split and `requested_name` is None.
    """
    if requested_name == NO_COLUMN:
        return None
    if requested_name:
        names = [get_column_name(columns, requested_name, "split_column", path)]
    else:
        names = [name for name, cells in columns.items() if _is_split_column(name, cells)]
    if not names:
        return None
    splits = [_parse_splits(name, columns[name], bool(requested_name), path) for name in names]
    if any(other != splits[0] for other in splits[1:]):
        raise InputError(
            f"{path} has several columns that could be the split: {describe_columns(columns, names)}. Select one with "
            f"{format_option('split_column')}."
        )
    return names[0], splits[0]


def _is_split_column(name: str, cells: Sequence[str]) -> bool:
    values = set(cells)
    if normalize_column_name(name) in SPLIT_COLUMNS:
        return any(values) and (len(values) > 1 or is_split_name(cells[0]))
    if len(values) < 2 or len(values) > 12:
        return False
    if _is_split_flag(name, cells):
        return True
    splits = {infer_split(value) for value in values if is_split_name(value)}
    return len(splits) > 1 or (all(map(infer_split, values)) and len(set(map(infer_split, values))) > 1)


def _is_split_flag(name: str, cells: Sequence[str]) -> bool:
    has_flag_name = is_split_name(re.sub(r"^(is|in)[ _]?", "", name, flags=re.IGNORECASE))
    return has_flag_name and parse_booleans(cells) is not None


def _parse_splits(name: str, cells: Sequence[str], is_requested: bool, path: Path) -> list[str]:
    if _is_split_flag(name, cells):
        flagged_split = infer_split(re.sub(r"^(is|in)", "", name, flags=re.IGNORECASE)) or name
        other_split = "test" if flagged_split == "train" else "train"
        return [flagged_split if flag else other_split for flag in parse_booleans(cells) or ()]
    spellings = {value: SPLIT_NAMES.get(normalize_spelling(value), value.lower()) for value in dict.fromkeys(cells)}
    unknown_values = [
        repr(value) for value in spellings if not value or not (is_requested or infer_split(spellings[value]))
    ]
    if unknown_values:
        raise InputError(
            f"The column {name!r} of {path} has values that are not train, val or test: "
            f"{format_items(unknown_values)}. Correct them, keep them as split names with "
            f"{format_option('split_column', name)}, or ignore the column with "
            f"{format_option('split_column', NO_COLUMN)}."
        )
    splits = assign_splits(spellings.values())
    return [splits[spellings[cell]] for cell in cells]
