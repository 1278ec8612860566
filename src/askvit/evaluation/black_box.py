"""What differs in an evaluation of a function without gradients: its use of a surrogate, its warnings and its notes."""

import math

from askvit.attacks import CGBA, Attack, RayS, Verdict
from askvit.attacks.query_limit import QUERY_LIMIT_REACHED
from askvit.attacks.suites.black_box_search import LABEL_ONLY_THREAT_MODELS
from askvit.attacks.suites.definition import get_verdict_definition
from askvit.classifiers.function import find_function, is_black_box
from askvit.errors import format_items, format_option
from askvit.evaluation.context import EvaluationContext
from askvit.evaluation.result import Result
from askvit.report.pictures import Picture
from askvit.threat_models.base import ThreatModel


def starts_from_surrogate(context: EvaluationContext, attacks: list[Attack], threat: ThreatModel) -> bool:
    """Return whether all `attacks` query the model, and start from the examples of `transfer_from`."""
    has_black_box_verdict = is_black_box(context.model) and isinstance(threat, LABEL_ONLY_THREAT_MODELS)
    return context.options.target is None and all(
        isinstance(attack, RayS | CGBA) or (attack == Verdict() and has_black_box_verdict) for attack in attacks
    )


def get_query_warnings(context: EvaluationContext, result: Result) -> list[str]:
    """Return the warnings that the search had no gradients, or too few queries."""
    warnings = []
    is_attacked_directly = bool(result.attacks) and not result.transfer_from
    if is_black_box(context.model) and is_attacked_directly and get_verdict_definition(result.threat).uses_gradients:
        outputs = "only labels" if context.classifier.returns_labels else "scores without gradients"
        warnings.append(
            f"The function returns {outputs}, so the search could only query it. The robust accuracy is an upper "
            "bound, which an attack with gradients would probably lower. For a reliable result, evaluate the module "
            "or its ONNX file."
        )
        if context.classifier.returns_labels and not isinstance(result.threat, LABEL_ONLY_THREAT_MODELS):
            warnings.append(
                f"There is no label-only attack for {result.threat.norm}, and labels cannot guide its score-based "
                "search. The search was random, so the upper bound is very loose."
            )
    if stopped_attacks := [attack.attack for attack in result.attacks if attack.diagnostics[QUERY_LIMIT_REACHED]]:
        warnings.append(
            f"{format_option('max_queries', result.max_queries)} ended the search of {format_items(stopped_attacks)} "
            "early. More queries may break more images."
        )
    return warnings


def get_query_notes(result: Result) -> list[str]:
    if result.query_count is None:
        return []
    return [f"The function was called on {result.query_count:,} images in total."]


def discard_label_scores(context: EvaluationContext, result: Result, pictures: list[Picture]) -> None:
    """Mark confidences and margins as unknown if the model returns only labels, whose one-hot rows have neither."""
    if not context.classifier.returns_labels:
        return
    for predictions in (result.clean_predictions, result.attacked_predictions):
        predictions.confidence.fill_(math.nan)
        predictions.margin.fill_(math.inf)
    for picture in pictures:
        picture["confidence"] = None


def describe_unknown_predictions(context: EvaluationContext) -> str:
    """Return what the model returns for an image whose predicted class is -1."""
    function = find_function(context.model)
    if function and function.returns_labels:
        return "a label that is not among the classes"
    return "NaN"
