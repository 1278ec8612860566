"""Pairs the images of two results, for McNemar's test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from askvit.report.records import Record
from askvit.report.statistics import compute_mcnemar_p_value


@dataclass(frozen=True)
class PairedCounts:
    """The images that a result shares with the baseline, and those that are correct in only one of the two."""

    shared_count: int
    gained_count: int
    lost_count: int

    @property
    def p_value(self) -> float:
        return compute_mcnemar_p_value(self.gained_count, self.lost_count)


@dataclass(frozen=True)
class Outcomes:
    """Whether the model classifies each image of `result` correctly: clean, under one attack or under all."""

    result: Record
    is_correct: Sequence[bool]


def get_clean_outcomes(result: Record) -> Outcomes:
    images = result["per_image"]
    is_correct = [label == predicted for label, predicted in zip(images["label"], images["predicted"], strict=True)]
    return Outcomes(result, is_correct)


def get_robust_outcomes(result: Record) -> Outcomes:
    return Outcomes(result, [bool(is_robust) for is_robust in result["per_image"]["standing"]])


def get_attack_outcomes(result: Record, attack_index: int) -> Outcomes:
    broken = result["per_image"]["attacks"][attack_index]["broken"]
    pairs = zip(get_clean_outcomes(result).is_correct, broken, strict=True)
    return Outcomes(result, [is_correct and not is_broken for is_correct, is_broken in pairs])


def count_pairs(baseline: Outcomes, candidate: Outcomes) -> PairedCounts | None:
    """Return the counts over the shared images, or None if there are none. Copies of an image count once."""
    key_column = _get_key_column(baseline.result, candidate.result)
    baseline_images = _group_copies(baseline, key_column)
    images = _group_copies(candidate, key_column)

    changes_by_group = {}
    for key in baseline_images.keys() & images.keys():
        group, was_correct = baseline_images[key]
        _, is_correct = images[key]
        changes_by_group[group] = is_correct - was_correct
    changes = list(changes_by_group.values())
    if not changes:
        return None
    return PairedCounts(len(changes), changes.count(1), changes.count(-1))


def _get_key_column(baseline: Record, result: Record) -> str:
    """Pair images by digest, or by name if the data is the same and the preprocessing differs."""
    has_same_path = baseline["data_path"] and baseline["data_path"] == result["data_path"]
    if has_same_path and baseline["data"] == result["data"] and baseline["fit"] != result["fit"]:
        return "name"
    return "digest"


def _group_copies(outcomes: Outcomes, key_column: str) -> dict[str, tuple[Any, bool]]:
    """Map each image's `key_column` to its group of copies, and to whether every image in that group is correct."""
    images = outcomes.result["per_image"]
    groups = images.get("copy_group", images["digest"])
    incorrect_groups = {group for group, is_correct in zip(groups, outcomes.is_correct, strict=True) if not is_correct}
    return {key: (group, group not in incorrect_groups) for key, group in zip(images[key_column], groups, strict=True)}
