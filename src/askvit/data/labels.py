"""Validates label values, whichever layout they come from."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

from askvit.errors import InputError

_MISSING_VALUE = re.compile(r"|#[A-Z/0]+[!?]|#n/?a|n/a|n\.a\.|<na>|NA|nan|null|\\N|[-?\u2013\u2014]+", re.IGNORECASE)
_INTEGRAL_DECIMAL = re.compile(r"(-?\d+)[.,](0+)")
_DISTINCT_BY_CASE = {"Cardigan", "cardigan"}  # in ImageNet, a dog and a garment


def normalize_spelling(label: str) -> str:
    """Return a key that is equal for spellings of one class. Single letters keep their case: A and a may be classes."""
    text = " ".join(unicodedata.normalize("NFKC", label).replace("_", " ").split())
    text = "".join(filter(str.isprintable, text))
    if text.isdecimal():
        return text.lstrip("0")
    if len(text.rstrip(".")) <= 1:
        return text
    return text.rstrip(".").casefold()


def check_spellings(labels: Iterable[str], title: str) -> None:
    """Refuse `labels` that differ only in letter case, spacing or Unicode form."""
    first_spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        other = first_spellings.setdefault(normalize_spelling(label), label)
        if other != label and {other, label} != _DISTINCT_BY_CASE:
            raise InputError(
                f"{title} has the classes {other!a} and {label!a}, which differ only in case, spacing, punctuation or "
                "Unicode form. Use one spelling, or rename one if they are different classes."
            )


def parse_labels(cells: Sequence[str]) -> list[str | None]:
    """Return the label in each of a column's `cells`, or None for a missing value such as "", "#N/A" or -1.

    A spreadsheet's "1.0" is the label "1". "1,000" and "1.000" are kept, since they may mean a thousand.
    """
    values = set(cells)
    has_three_decimals = bool(values & {"0.000", "0,000"})
    labels: dict[str, str | None] = {}
    for value in values:
        number = _INTEGRAL_DECIMAL.fullmatch(value)
        if number and (len(number[2]) != 3 or has_three_decimals):
            labels[value] = number[1]
        elif _MISSING_VALUE.fullmatch(value) and not _is_symbol_class(value, values):
            labels[value] = None
        else:
            labels[value] = value
    distinct_labels = set(labels.values()) - {None}
    is_signed = distinct_labels in ({"-1", "1"}, {"-1", "+1"}) or "-2" in distinct_labels
    if not is_signed:
        labels = {value: None if label == "-1" else label for value, label in labels.items()}
    return [labels[cell] for cell in cells]


def is_same_partition(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Return whether two label sequences differ only in what they call each class."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _is_symbol_class(value: str, values: set[str]) -> bool:
    """Return whether `value` is "-" or "?" in a set of symbols, such as "+" and "-", or the element "Na"."""
    if len(value) == 1:
        return any(len(other) == 1 and not other.isalnum() and other not in "-?" for other in values)
    return value == "Na"
