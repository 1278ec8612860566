"""Reads the values of a stored result that depend on its kind or version. This module imports no torch."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from askvit.report.statistics import compute_wilson_interval
from askvit.storage.serialization import RESULT_FILE

type Record = dict[str, Any]

AUDIT_FILE = "audit.json"
CLEAN = "clean"  # the name of the evaluation without an attack, in an audit and in its requirements
MIN_IMAGE_COUNT = 30  # with fewer images, a 95% confidence interval can be wider than a third of the scale


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    image_count: int
    clean_accuracy: float
    accuracy: float  # as `get_accuracy` defines it
    interval: tuple[float, float]


def get_result_paths(audit: Record, directory: Path) -> dict[str, Path]:
    """Return the path of each finished evaluation's result.json by name, for the audit in `directory`."""
    paths = {entry["name"]: directory / entry["name"] / RESULT_FILE for entry in audit["evaluations"]}
    return {name: path for name, path in paths.items() if path.is_file()}


def get_metric_name(result: Record) -> str:
    """Return "clean", "transfer" or "robust": the kind of accuracy that `result` measures."""
    if result["transfer_from"]:
        return "transfer"
    return "robust" if result["threat"]["eps"] else CLEAN


def get_accuracy(result: Record) -> float:
    """Return the accuracy that summarizes `result`. For corruptions it is the mean, and not the worst case."""
    if result.get("corruptions"):
        return result["corruptions"]["mean_accuracy"]
    return result[f"{get_metric_name(result)}_accuracy"]


def get_accuracy_interval(result: Record) -> list[float]:
    if result.get("corruptions"):
        return result["corruptions"]["mean_accuracy_interval"]
    return result[f"{get_metric_name(result)}_accuracy_interval"]


def compute_class_accuracies(result: Record) -> list[ClassAccuracy]:
    """Return the accuracy of each class that has images. The copies of an image count once in its interval."""
    images = result["per_image"]
    scores = result["corruptions"]["per_image_accuracy"] if result.get("corruptions") else images["standing"]
    groups = images.get("copy_group", images["digest"])
    scores_by_class: dict[int, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for label, group, score in zip(images["label"], groups, scores, strict=True):
        scores_by_class[label][group].append(score)

    accuracies = []
    for label, scores_by_group in sorted(scores_by_class.items()):
        record = result["classes"][label]
        accuracy = fmean(score for group_scores in scores_by_group.values() for score in group_scores)
        interval = compute_wilson_interval(sum(map(min, scores_by_group.values())), len(scores_by_group))
        clean_accuracy = math.nan if record["clean"] is None else record["clean"] / record["images"]
        accuracies.append(ClassAccuracy(record["name"], record["images"], clean_accuracy, accuracy, interval))
    return accuracies


def get_untested_class_names(result: Record) -> list[str]:
    return [record["name"] for record in result["classes"] if not record["images"]]


def get_class_name(result: Record, class_index: int) -> str:
    """Return the name of a predicted class. A negative `class_index` stands for NaN logits."""
    return result["classes"][class_index]["name"] if class_index >= 0 else "NaN output"


def get_model_hash(result: Record) -> str:
    return result.get("model_hash") or result["setup"]["weights"]


def has_too_few_images(result: Record) -> bool:
    image_count: int = result.get("distinct_images") or result["images"]
    return image_count < MIN_IMAGE_COUNT
