"""Signs that a metric is not what it seems. Each is a warning at the top of the report, and rules out `reliable`."""

from statistics import fmean

from askvit.adaptive.inspection import Inspection
from askvit.adaptive.steps import DiscreteStep
from askvit.attacks.gradient.gradient_check import CHECK_STAGE, GRADIENT_FREE_RAN
from askvit.attacks.suites import masking
from askvit.attacks.suites.gradient_search import ADAPTIVE_STAGE, LATE_SUCCESS
from askvit.errors import format_items, format_option
from askvit.evaluation import black_box, metrics
from askvit.evaluation.context import EvaluationContext
from askvit.evaluation.result import AttackResult, Result

# The fraction of the images that only the longest searches, or only AutoAttack's Square, may break.
MAX_LATE_SUCCESS_RATE = 0.002
MASKING_ADVICE = (
    "An attack made for this model may break more: remove what masks the gradients, or wrap that layer in "
    "askvit.BPDA, and evaluate again."
)


def get_warnings(context: EvaluationContext, result: Result, inspection: Inspection) -> list[str]:
    """Return the warnings about the outcome, the model's behavior, its weights and the choice of images."""
    return [
        *_get_result_warnings(context, result),
        *black_box.get_query_warnings(context, result),
        *_get_model_warnings(context, inspection),
        *context.model.metadata.warnings,
        *context.warnings,
    ]


def _get_model_warnings(context: EvaluationContext, inspection: Inspection) -> list[str]:
    warnings = []
    metadata = context.model.metadata
    expected_mean = getattr(context.model.network, "pretrained_cfg", {}).get("mean", ())
    if any(expected_mean) and not metadata.normalization and not metadata.training_image_hashes:
        warnings.append(
            "This bare timm model was given pixels in 0..1, but its configuration requires normalized input. Load it "
            f"as timm:NAME, or set {format_option('mean')} and {format_option('std')}."
        )
    if context.classifier.is_stochastic:
        warnings.append(
            "The model gives different outputs for the same image. The attacks used the mean of "
            f"{context.classifier.eot_samples} draws (EOT), and each accuracy is that of one fresh draw for each "
            "image. The checks for masked gradients cannot run on random outputs: raise "
            f"{format_option('eot_samples')} until the result stops falling."
        )
    if inspection.trace_error:
        warnings.append(
            "The forward pass could not be traced, so it may hold discrete steps that the attacks do not see "
            f"({inspection.trace_error})."
        )
    if inspection.is_batch_dependent:
        warnings.append(
            "The model's output for an image depends on the other images in its batch, so every metric changes with "
            "the batch size. Likely causes: BatchNorm with track_running_stats=False, or a mean, maximum or softmax "
            "over the batch dimension."
        )
    return warnings


def get_chance_warning(result: Result) -> str | None:
    """Return a warning if the model does no better than one that always predicts the majority class."""
    class_counts = result.labels.bincount()
    tested_class_count = int((class_counts > 0).sum())
    if tested_class_count > 1 and len(result.predicted.unique()) == 1 and result.predicted[0] >= 0:
        return (
            f"The model predicts '{result.class_names[result.predicted[0]]}' for every image, so its accuracy is that "
            "class's fraction of the data, which is chance. Its training has probably collapsed."
        )

    majority_fraction = int(class_counts.max()) / result.image_count
    chance = majority_fraction if tested_class_count > 1 else 1 / len(result.class_names)
    lower_bound, _ = metrics.compute_interval(result.clean, result.copy_groups)
    if lower_bound > chance or result.clean_accuracy >= (1 + chance) / 2:
        return None
    # On imbalanced classes, a model that trades accuracy on the majority for the rare classes is above chance.
    class_intervals = metrics.compute_class_intervals(result.clean, result.labels, result.copy_groups)
    balanced_chance = 1 / tested_class_count
    if fmean(lower for lower, _ in class_intervals.values()) > balanced_chance + (1 - balanced_chance) / 4:
        return None
    return (
        f"Clean accuracy is not significantly above chance, which is {chance:.1%} when always predicting the "
        "largest class. Likely causes: untrained weights, a model that ignores the rare classes, classes in another "
        "order, or a model that expects normalized input and not pixels in 0..1."
    )


def _get_result_warnings(context: EvaluationContext, result: Result) -> list[str]:
    warnings = []
    chance_warning = get_chance_warning(result)
    if chance_warning:
        warnings.append(chance_warning)
    if nan_count := int((result.predicted < 0).sum()):
        output = black_box.describe_unknown_predictions(context)
        warnings.append(f"The model returns {output} for {nan_count:,} clean images. They count as wrong.")
    blocking_steps = [step for step in result.discrete_steps if not step.is_bypassed]
    if blocking_steps:
        warnings.append(_describe_discrete_steps(result, blocking_steps))
    for attack in result.attacks:
        if not chance_warning:  # a constant model has no gradient, but nothing is masked
            warnings += _get_masking_warnings(result, attack, is_explained=bool(blocking_steps))
        if rejected_count := int(attack.is_rejected.sum()):
            warnings.append(
                f"{attack.attack} proposed {rejected_count:,} examples outside the budget or the pixel range. They "
                f"were not counted. Project its examples onto both. A rotation or another transform is a threat model "
                f"of its own: pass it as {format_option('threat')}."
            )
    return warnings


def get_notes(context: EvaluationContext, result: Result) -> list[str]:
    """Return the checks that passed, and the faults that were corrected."""
    notes = black_box.get_query_notes(result)
    distinct_count = len(result.copy_groups.unique())
    if distinct_count < result.image_count:
        notes.append(
            f"The {result.image_count:,} images hold copies: {distinct_count:,} are distinct. The accuracies count "
            "every image, while intervals and tests count the copies of an image once."
        )
    if context.classifier.returns_probabilities and result.attacks:
        notes.append("The model returns probabilities, so the attacks worked on their logarithms.")
    if bypassed_steps := [step for step in result.discrete_steps if step.is_bypassed]:
        notes.append(f"The attacks used the model's own surrogate gradient for: {format_items(bypassed_steps)}.")
    for attack in result.attacks:
        if attack.diagnostics["searched again in fp32"]:
            notes.append("bf16 disagreed with full precision, so the search was run again in full precision.")
        if attack.diagnostics[GRADIENT_FREE_RAN] and not masking.is_masked(attack.diagnostics):
            notes.append(f"The checks for masked gradients passed. {masking.describe_checks(attack.diagnostics)}")
            if attack.diagnostics[masking.ESCALATED] and _has_converged(result, attack):
                notes.append(f"{masking.NON_SMOOTH_LOSS_MESSAGE} {_describe_escalation(attack)}")
    return notes


def _has_converged(result: Result, attack: AttackResult) -> bool:
    if not attack.diagnostics[masking.ESCALATED]:
        return True
    late_count = (
        attack.diagnostics[LATE_SUCCESS] + attack.broken_by[CHECK_STAGE] + attack.broken_by[masking.ESCALATION_STAGE]
    )
    return late_count <= MAX_LATE_SUCCESS_RATE * result.image_count


def _describe_escalation(attack: AttackResult) -> str:
    return (
        f"So the search was escalated on {attack.diagnostics[masking.ESCALATED]:,} robust images, and broke "
        f"{attack.broken_by[masking.ESCALATION_STAGE]:,} of them."
    )


def _describe_discrete_steps(result: Result, steps: list[DiscreteStep]) -> str:
    broken_counts = [
        attack.broken_by[ADAPTIVE_STAGE] for attack in result.attacks if ADAPTIVE_STAGE in attack.broken_by
    ]
    outcome = f"Only {format_option('attacks', 'verdict')} searches through them."
    if broken_counts:
        outcome = f"An adaptive search through them broke {max(broken_counts):,} more images."
    return (
        f"The model's gradient does not see these discrete steps, which depend on the input: {format_items(steps)}. "
        f"{outcome} An attack made for this model may break more. If the step is preprocessing, wrap it in "
        "askvit.BPDA."
    )


def _get_masking_warnings(result: Result, attack: AttackResult, is_explained: bool) -> list[str]:
    """Return the warnings about masked gradients. `is_explained` means that another warning names their cause."""
    warnings = []
    diagnostics = attack.diagnostics
    zero_gradient_count = int((attack.has_zero_gradient & result.is_robust).sum())
    if diagnostics[masking.WITHOUT_GRADIENT]:
        warnings.append(
            f"The model has zero or non-finite gradients on {int(attack.has_zero_gradient.sum()):,} images. A "
            f"gradient-free search ran on them, and broke {attack.broken_by[masking.GRADIENT_FREE_STAGE]:,}. "
            f"{MASKING_ADVICE}"
        )
    elif zero_gradient_count and not is_explained:
        warnings.append(
            f"{attack.attack} met zero or non-finite gradients on {zero_gradient_count:,} images that it left robust. "
            f"The gradients may be masked: try {format_option('attacks', 'verdict')}."
        )
    if masking.is_masked(diagnostics):
        checks = masking.describe_checks(diagnostics)
        warnings.append(f"The gradients are masked. {checks} {_describe_escalation(attack)} {MASKING_ADVICE}")
    elif not _has_converged(result, attack):
        warnings.append(
            f"{masking.NON_SMOOTH_LOSS_MESSAGE} {_describe_escalation(attack)} A still longer search may break more."
        )
    elif attack.broken_by["square"] > MAX_LATE_SUCCESS_RATE * result.image_count:
        warnings.append(
            f"The gradients are masked. Square, which uses none, broke {attack.broken_by['square']:,} images that the "
            f"gradient attacks left robust. {MASKING_ADVICE}"
        )
    return warnings
