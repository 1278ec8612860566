"""Validation under attack: it selects the best weights and detects catastrophic overfitting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from askvit.attacks.runner import AttackRunner
from askvit.attacks.state import get_shard_size
from askvit.classifiers.outputs import predict_labels
from askvit.data.workers import parallel_map
from askvit.options import Recipe, TrainOptions
from askvit.pipeline.setup import load_sample, open_classifier
from askvit.report.statistics import Z, compute_wilson_interval
from askvit.runtime.distributed import DistributedContext
from askvit.runtime.precision import should_use_bf16
from askvit.runtime.rng import fork_seeded_rng
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel
from askvit.training.balancing import compute_effective_count, compute_image_weights
from askvit.training.collapse import detect_class_collapse
from askvit.training.methods.base import make_method
from askvit.training.methods.gaussian import count_correct_under_noise
from askvit.training.preparation import TrainingData
from askvit.training.splitting import MIN_VALIDATION_COUNT
from askvit.training.validation_attacks import LEGACY_ATTACKS, ValidationAttacks, select_validation_attacks

type ValidationMetrics = dict[str, Any]  # an entry of run.json's history

ACCURACY_NAMES = ("clean_accuracy", "one_step_accuracy", "robust_accuracy")
# A smaller difference in accuracy is noise. Below about 1,000 images the tolerance grows as the standard error does.
MIN_SELECTION_TOLERANCE = 0.01
SELECTION_TOLERANCE_SCALE = 0.3
MIN_OVERFITTING_GAP = 0.1


def validate_model(
    data: TrainingData,
    threats: Sequence[ThreatModel],
    options: TrainOptions,
    distributed: DistributedContext,
    balance: bool = False,
) -> ValidationMetrics:
    """Return the clean, one-step and robust accuracy of `data.model` on `data.validation`.

    They are means over `threats`, and over the classes if `balance`. The key "threats" has those of each threat model.
    The processes divide the shards among them, so all must call this.
    """
    images = data.validation
    weights = compute_image_weights(images.labels, balance)
    device = next(data.model.parameters()).device
    shards = torch.arange(len(images)).split(get_shard_size(data.preprocessing.shape, device))
    local_shard_indices = range(distributed.rank, len(shards), distributed.world_size)
    sigma = data.model.metadata.sigma
    attacks = [LEGACY_ATTACKS if data.is_legacy or sigma else select_validation_attacks(threat) for threat in threats]

    def read_shard(shard_index: int) -> Tensor:
        return images[shards[shard_index]].read(data.preprocessing)

    accuracies = torch.zeros(len(threats), len(ACCURACY_NAMES), dtype=torch.float64)
    with open_classifier(data.model, images, data.preprocessing, seed=options.seed) as classifier:
        sample = load_sample(classifier, images, data.preprocessing)
        bf16 = should_use_bf16(options.precision, classifier.device)
        first_runner = AttackRunner(classifier, threats[0], seed=options.seed, bf16=bf16, sample=sample)
        runners = [replace(first_runner, threat=threat) for threat in threats]  # they share the optimized copy
        loaded_shards = parallel_map(read_shard, local_shard_indices, use_workers=images.source.encoded)
        for shard_index, pixels in zip(local_shard_indices, loaded_shards, strict=True):
            shard_images = classifier.to_device(pixels)
            labels = images.labels[shards[shard_index]].to(classifier.device)
            shard_weights = weights[shards[shard_index]]
            with fork_seeded_rng(options.seed + shard_index, classifier.device):
                for index, runner in enumerate(runners):
                    if sigma:
                        accuracies[index] += _sum_under_noise(runner, sigma, shard_images, labels, shard_weights)
                    else:
                        is_correct = _attack_shard(runner, attacks[index], shard_images, labels, shard_index)
                        accuracies[index] += is_correct.cpu().double() @ shard_weights
        is_single_class = not data.is_legacy and detect_class_collapse(data, classifier)

    threat_metrics: list[ValidationMetrics] = []
    for threat, threat_attacks, row in zip(threats, attacks, accuracies.tolist(), strict=True):
        row = [round(accuracy, 9) for accuracy in distributed.all_reduce_sum(*row)]
        threat_metrics.append(
            {"threat": str(threat), "attack": threat_attacks.name} | dict(zip(ACCURACY_NAMES, row, strict=True))
        )
    metrics: ValidationMetrics = {name: fmean(entry[name] for entry in threat_metrics) for name in ACCURACY_NAMES}
    metrics |= {"threats": threat_metrics, "balanced": balance}
    if not data.is_legacy:
        metrics["effective_count"] = compute_effective_count(images.labels, balance)
        metrics["single_class"] = distributed.broadcast_object(is_single_class)
    return metrics


def describe_validation_size(data: TrainingData, balance: bool) -> list[str]:
    """Return a note if the validation images are too few to compare weights, and otherwise nothing."""
    labels = data.validation.labels
    effective_count = compute_effective_count(labels, balance)
    if effective_count >= MIN_VALIDATION_COUNT:
        return []
    size = f"{len(labels):,} validation images"
    if balance:
        size += f", with {int(labels.unique(return_counts=True)[1].min()):,} of the rarest class,"
    half_width = Z / 2 / math.sqrt(effective_count + Z**2)  # of Wilson's interval at an accuracy of 50%
    return [
        f"{size} are too few for a precise estimate: an accuracy is uncertain by up to {100 * half_width:.0f} points. "
        "So earlier weights are kept only if they are clearly better."
    ]


def select_best_validation(history: list[ValidationMetrics], recipe: Recipe) -> int:
    """Return the index of the latest entry whose accuracy is within the tolerance of the highest.

    The latest is preferred because later weights tend to have a higher clean accuracy. Weights that predict a single
    class are perfectly robust on that class, and are selected only if there are no others.
    """
    metric_name = "robust_accuracy" if make_method(recipe).is_adversarial else "clean_accuracy"
    indices = [index for index, metrics in enumerate(history) if not metrics.get("single_class")]
    accuracies = {index: history[index][metric_name] for index in indices or range(len(history))}
    effective_count = history[-1].get("effective_count", math.inf)
    tolerance = max(MIN_SELECTION_TOLERANCE, SELECTION_TOLERANCE_SCALE / math.sqrt(effective_count))
    threshold = max(accuracies.values()) - tolerance
    return max(index for index, accuracy in accuracies.items() if accuracy >= threshold)


def detect_catastrophic_overfitting(history: list[ValidationMetrics], image_count: int) -> bool:
    """Return whether any threat model's last robust accuracy is significantly below its last one-step accuracy, and is
    also either under half of it or significantly below its best robust accuracy."""
    # An entry that askvit 0.4.2 wrote holds the accuracies of its one threat model itself.
    for threat_history in zip(*(metrics.get("threats", [metrics]) for metrics in history), strict=True):
        robust_accuracy = threat_history[-1]["robust_accuracy"]
        one_step_accuracy = threat_history[-1]["one_step_accuracy"]
        best_robust_accuracy = max(metrics["robust_accuracy"] for metrics in threat_history)
        if _is_significantly_lower(robust_accuracy, one_step_accuracy, image_count) and (
            robust_accuracy < one_step_accuracy / 2
            or _is_significantly_lower(robust_accuracy, best_robust_accuracy, image_count)
        ):
            return True
    return False


def _is_significantly_lower(accuracy: float, reference_accuracy: float, image_count: int) -> bool:
    """Return whether the gap exceeds `MIN_OVERFITTING_GAP`, and the 95% confidence intervals are disjoint."""
    _, upper_bound = compute_wilson_interval(round(accuracy * image_count), image_count)
    reference_lower_bound, _ = compute_wilson_interval(round(reference_accuracy * image_count), image_count)
    return accuracy < reference_accuracy - MIN_OVERFITTING_GAP and upper_bound < reference_lower_bound


def _attack_shard(
    runner: AttackRunner, attacks: ValidationAttacks, images: Tensor, labels: Tensor, shard_index: int
) -> Tensor:
    """Return (3, N): whether each image is classified correctly when clean, after one step, and after the search too.

    Without a one-step attack, the second row equals the third.
    """
    is_correct = predict_labels(runner.reference_model.compute_logits(images)) == labels
    if not runner.threat.eps:
        return is_correct.expand(3, -1)
    runner.check_compatibility(attacks.search, targeted=False, direct=True)
    rows = [is_correct]
    for attack in filter(None, (attacks.one_step, attacks.search)):
        is_robust = rows[-1].clone()
        if is_robust.any():
            is_robust[rows[-1]] = ~runner.run(attack, images[rows[-1]], labels[rows[-1]], shard_index).broken
        rows.append(is_robust)
    return torch.stack([rows[0], rows[1], rows[-1]])


def _sum_under_noise(runner: AttackRunner, sigma: float, images: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return (3,): the counts of `count_correct_under_noise`, with each image at its entry of `weights` (N,)."""
    assert isinstance(runner.threat, LpThreatModel)
    sums = weights.new_zeros(len(ACCURACY_NAMES))
    for weight in weights.unique():
        mask = (weights == weight).to(labels.device)
        counts = count_correct_under_noise(runner.reference_model, runner.threat, sigma, images[mask], labels[mask])
        sums += weight * counts
    return sums
