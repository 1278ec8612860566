"""The confusion matrices and the most fragile images of a result, from its `per_image` lists."""

import math
from collections import Counter
from dataclasses import dataclass

from askvit.report.records import Record, get_class_name

MAX_FULL_MATRIX_CLASSES = 20
REDUCED_MATRIX_CLASSES = 10
MAX_CONFUSIONS = 3
MAX_FRAGILE_IMAGES = 10
OTHER_CLASSES = "(other)"


@dataclass(frozen=True)
class ConfusionMatrix:
    """`counts[i][j]` images of the class `row_names[i]` were predicted as `column_names[j]`.

    The columns start with the classes of the rows, so the diagonal holds the correct predictions.
    """

    row_names: list[str]
    column_names: list[str]
    counts: list[list[int]]
    is_reduced: bool  # whether it has only the classes with the most errors
    confusions: list[tuple[str, str, int]]  # the most frequent errors of all classes: label, prediction and count


@dataclass(frozen=True)
class FragileImage:
    name: str
    label: str
    margin: float | None
    attacked_prediction: str
    attacked_margin: float | None


def make_confusion_matrix(result: Record, prediction_column: str) -> ConfusionMatrix | None:
    """Return None if `result` was stored without `prediction_column`."""
    images = result["per_image"]
    if prediction_column not in images:
        return None
    pairs = list(zip(images["label"], images[prediction_column], strict=True))
    errors = [(label, predicted) for label, predicted in pairs if label != predicted]
    labels = sorted(set(images["label"]))
    is_reduced = len(labels) > MAX_FULL_MATRIX_CLASSES
    if is_reduced:
        error_counts = Counter(label for label, _ in errors)
        labels = sorted(labels, key=lambda label: -error_counts[label])[:REDUCED_MATRIX_CLASSES]

    pair_counts = Counter(pairs)
    label_counts = Counter(images["label"])
    counts = [[pair_counts[label, predicted] for predicted in labels] for label in labels]
    row_names = [get_class_name(result, label) for label in labels]
    column_names = list(row_names)
    other_counts = [label_counts[label] - sum(row) for label, row in zip(labels, counts, strict=True)]
    if any(other_counts):
        column_names.append(OTHER_CLASSES)
        counts = [[*row, other_count] for row, other_count in zip(counts, other_counts, strict=True)]
    confusions = [
        (get_class_name(result, label), get_class_name(result, predicted), count)
        for (label, predicted), count in Counter(errors).most_common(MAX_CONFUSIONS)
    ]
    return ConfusionMatrix(row_names, column_names, counts, is_reduced, confusions)


def find_fragile_images(result: Record) -> list[FragileImage]:
    """Return correctly classified images: the broken ones by clean margin, then the others by attacked margin.

    An attack stops at its first success, so the attacked margin does not rank the broken images.
    """
    images = result["per_image"]
    if "margin" not in images or not result["attacks"]:
        return []

    def get_rank(index: int) -> tuple[int, float]:
        is_robust = images["standing"][index]
        margin = images["attacked_margin" if is_robust else "margin"][index]
        return is_robust, math.inf if margin is None else margin

    correct_indices = [index for index, label in enumerate(images["label"]) if images["predicted"][index] == label]
    return [
        FragileImage(
            name=images["name"][index],
            label=get_class_name(result, images["label"][index]),
            margin=images["margin"][index],
            attacked_prediction=get_class_name(result, images["attacked_predicted"][index]),
            attacked_margin=images["attacked_margin"][index],
        )
        for index in sorted(correct_indices, key=get_rank)[:MAX_FRAGILE_IMAGES]
    ]
