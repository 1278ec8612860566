"""Scores every image under every corruption, generated or published, and adds the table to the result."""

from dataclasses import replace
from functools import partial

from askvit.attacks import AttackOutput, Verdict
from askvit.attacks.suites.corruptions_verdict import IS_CORRECT
from askvit.classifiers import wordnet
from askvit.data.sources.corruption_sets import CorruptionSet
from askvit.errors import format_items, format_option
from askvit.evaluation.context import EvalShard, EvaluationContext
from askvit.evaluation.corruptions_published import StoredCorruptions, describe_conditions, has_alexnet_baseline
from askvit.evaluation.corruptions_result import CorruptionResult
from askvit.evaluation.result import AttackResult, Result
from askvit.evaluation.tasks import AttackTask
from askvit.report.corruptions import GENERATED, PUBLISHED
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.corruptions.rendering import get_length_scale, get_reference_size
from askvit.threat_models.corruptions.threat_model import Corruptions


def adapt_to_corruptions(task: AttackTask, result: Result, context: EvaluationContext) -> AttackTask:
    """Return `task`, changed to run once on all images if it is the verdict under corruptions.

    Each image's mildest misclassified severity decides the whole curve.
    """
    if not _is_verdict(result.attacks[task.attack_index]) or not isinstance(result.threat, Corruptions):
        return task
    if context.corruption_set:
        task = replace(task, run=partial(_run_on_stored_images, task, context.corruption_set, context))
    return replace(task, threat_models=[result.threat], includes_misclassified=True)


def add_corruption_result(result: Result, context: EvaluationContext) -> None:
    """Set `result.corruptions`, with its notes and warnings, if the verdict ran under corruptions."""
    verdict = next(filter(_is_verdict, result.attacks), None)
    threat = result.threat
    if verdict is None or not isinstance(threat, Corruptions):
        return
    is_correct = verdict.details[IS_CORRECT]
    corruptions = CorruptionResult(GENERATED, threat.get_conditions(), is_correct, result.is_robust, result.copy_groups)
    corruption_set = context.corruption_set
    if corruption_set is None:
        result.notes.append(_describe_generation(threat, context.preprocessing.shape))
    else:
        corruptions = replace(
            corruptions,
            source=PUBLISHED,
            conditions=list(corruption_set.sources),
            has_alexnet_baseline=has_alexnet_baseline(corruption_set, context.classifier.num_classes),
        )
        result.notes += _get_published_notes(corruption_set, corruptions)
        result.warnings += _get_published_warnings(corruption_set, threat)
    result.corruptions = corruptions


def _is_verdict(attack: AttackResult) -> bool:
    return attack.attack == str(Verdict())


def _run_on_stored_images(
    task: AttackTask, corruption_set: CorruptionSet, context: EvaluationContext, shard: EvalShard, threat: ThreatModel
) -> AttackOutput:
    stored_threat = StoredCorruptions(
        **threat.get_settings(),
        corruption_set=corruption_set,
        preprocessing=context.preprocessing,
        rows=context.data.rows[shard.indices],
    )
    return task.run(shard, stored_threat)


def _describe_generation(threat: Corruptions, shape: Shape) -> str:
    _, height, width = shape
    note = (
        f"The corruptions were generated at {height} x {width} pixels, with the published constants for "
        f"{get_reference_size(height, width)} px"
    )
    if (length_scale := get_length_scale(height, width)) != 1:
        note += f" and lengths scaled by {length_scale:.3g}"
    note += ". Each image has one random draw for each corruption and severity."
    if "frost" in threat.names:
        note += " Frost is a procedural texture, where the published sets use photographs."
    return note


def _get_published_notes(corruption_set: CorruptionSet, corruptions: CorruptionResult) -> list[str]:
    notes = []
    if corruption_set.extra_names:
        extra_names = format_items(corruption_set.extra_names)
        notes.append(f"By convention, the extra corruptions were left out: {extra_names}.")
    class_count = corruption_set.images.num_classes
    if corruptions.corruption_errors and class_count < len(wordnet.get_imagenet_classes()):
        notes.append(
            f"The corruption errors are from {class_count:,} classes, while AlexNet's errors, which normalize them, "
            "are from all 1,000."
        )
    return notes


def _get_published_warnings(corruption_set: CorruptionSet, threat: Corruptions) -> list[str]:
    missing = [condition for condition in threat.get_conditions() if condition not in corruption_set.sources]
    if not missing:
        return []
    return [
        f"{corruption_set.images.title} is incomplete. It lacks {describe_conditions(missing)}. The metrics cover the "
        "remainder, so they are not comparable with published ones. Complete the download, or state the subset, as in "
        f"{format_option('threat', 'corruptions:only=fog+snow:severity=3')}."
    ]
