"""Maps a `Result` to the keys of result.json, which docs/formats.md describes."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from askvit import __version__
from askvit.attacks.predictions import Predictions
from askvit.evaluation import metrics
from askvit.evaluation.corruptions_result import add_corruptions_to_record
from askvit.threat_models.base import ThreatModel

if TYPE_CHECKING:
    from askvit.evaluation.result import AttackResult, Result


def serialize_result(result: Result) -> dict[str, Any]:
    is_correct = result.clean
    is_robust = result.is_robust
    copy_groups = result.copy_groups
    record = {
        "askvit_version": __version__,
        "date": result.date,
        "model": result.model,
        "model_hash": result.model_hash,
        "data": result.data,
        "threat": serialize_threat(result.threat),
        "transfer_from": result.transfer_from,
        "target": result.target,
        "images": result.image_count,
        "distinct_images": len(copy_groups.unique()),
        **_serialize_accuracy("clean_accuracy", is_correct, copy_groups),
        **_serialize_accuracy("robust_accuracy", result.robust, copy_groups),
        **_serialize_accuracy("transfer_accuracy", is_robust if result.transfer_from else None, copy_groups),
        "balanced_clean_accuracy": result.balanced_clean_accuracy,
        "balanced_robust_accuracy": result.balanced_robust_accuracy,
        "worst_class_robust_accuracy": result.worst_class_robust_accuracy,
        "curve": _serialize_curve(result),
        "success_rate": _compute_rate(is_correct & ~is_robust, is_correct),
        "query_count": result.query_count,
        "max_queries": result.max_queries,
        "reliable": result.reliable,
        "warnings": result.warnings,
        "notes": result.notes,
        "discrete_steps": [step.to_dict() for step in result.discrete_steps],
        "attacks": [_serialize_attack(attack, result) for attack in result.attacks],
        "classes": _serialize_classes(result),
        "per_image": {
            "row": result.rows.tolist(),
            "name": result.names,
            "digest": result.digests,
            "copy_group": copy_groups.tolist(),
            "label": result.labels.tolist(),
            **_serialize_predictions("", result.clean_predictions),
            **_serialize_predictions("attacked_", result.attacked_predictions),
            "standing": is_robust.int().tolist(),
            "attacks": [_serialize_attack_per_image(attack) for attack in result.attacks],
        },
    }
    if result.corruptions:
        add_corruptions_to_record(record, result.corruptions)
    return record


def serialize_threat(threat: ThreatModel) -> dict[str, Any]:
    return threat.to_dict() | {"text": str(threat), "description": threat.description, "spec": threat.to_spec()}


def _serialize_accuracy(key: str, is_correct: Tensor | None, copy_groups: Tensor) -> dict[str, Any]:
    """Return the keys `key` and `key`_interval. Both are None if `is_correct` is."""
    if is_correct is None:
        return {key: None, f"{key}_interval": None}
    return {
        key: metrics.compute_accuracy(is_correct),
        f"{key}_interval": metrics.compute_interval(is_correct, copy_groups),
    }


def _serialize_predictions(prefix: str, predictions: Predictions) -> dict[str, Any]:
    return {
        f"{prefix}predicted": predictions.predicted.tolist(),
        f"{prefix}confidence": [_serialize_float(round(value, 4)) for value in predictions.confidence.tolist()],
        f"{prefix}margin": [_serialize_float(round(value, 6)) for value in predictions.margin.tolist()],
    }


def _serialize_curve(result: Result) -> list[dict[str, Any]]:
    points = []
    for threat in result.threat_models:
        accuracy = _serialize_accuracy("accuracy", result.is_robust_at(threat), result.copy_groups)
        points.append({"eps": threat.eps, "text": str(threat), **accuracy})
    return points


def _serialize_attack(attack: AttackResult, result: Result) -> dict[str, Any]:
    is_correct = result.clean
    target_rate = None
    if result.target is not None:
        target_rate = _compute_rate(attack.is_successful, is_correct)
    median_distance = None
    if attack.distance is not None and is_correct.any():
        median_distance = _serialize_float(float(attack.distance[is_correct].median()))
    queries_to_success = attack.queries[attack.broken]
    mean_queries = None
    if queries_to_success.any():
        mean_queries = float(queries_to_success.double().mean())
    return {
        "attack": attack.attack,
        "settings": attack.settings,
        **_serialize_accuracy("accuracy", is_correct & ~attack.broken, result.copy_groups),
        "success_rate": _compute_rate(attack.broken, is_correct),
        "target_rate": target_rate,
        "median_distance": median_distance,
        "mean_queries_to_success": mean_queries,
        "broken_by": dict(attack.broken_by),
        "evidence": dict(attack.diagnostics),
        "passes": asdict(attack.pass_counter),
        "seconds": round(attack.seconds, 3),
    }


def _serialize_attack_per_image(attack: AttackResult) -> dict[str, Any]:
    record: dict[str, Any] = {"broken": attack.broken.int().tolist(), "distance": None, "queries": None}
    if attack.distance is not None:
        record["distance"] = [_serialize_float(distance) for distance in attack.distance.tolist()]
    if attack.queries.any():
        record["queries"] = attack.queries.tolist()
    return record


def _serialize_classes(result: Result) -> list[dict[str, Any]]:
    def count_by_class(labels: Tensor) -> list[int]:
        return labels.bincount(minlength=len(result.class_names)).tolist()

    image_counts = count_by_class(result.labels)
    clean_counts = count_by_class(result.labels[result.clean])
    robust_counts = count_by_class(result.labels[result.is_robust])
    intervals = metrics.compute_class_intervals(result.is_robust, result.labels, result.copy_groups)
    return [
        {
            "name": name,
            "images": image_counts[index],
            "clean": clean_counts[index],
            "standing": robust_counts[index],
            "standing_interval": intervals.get(index),
        }
        for index, name in enumerate(result.class_names)
    ]


def _compute_rate(is_success: Tensor, is_attacked: Tensor) -> float | None:
    if not is_attacked.any():
        return None
    return int(is_success.sum()) / int(is_attacked.sum())


def _serialize_float(value: float) -> float | None:
    """Return None for inf and NaN, which JSON cannot represent."""
    return value if math.isfinite(value) else None
