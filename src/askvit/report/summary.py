"""Describes a result in sentences, for the report and the terminal. A `result` is the content of result.json."""

from statistics import fmean

from askvit.report.corruptions import describe_corruptions, is_published, summarize_published_result
from askvit.report.records import Record

# Classes are imbalanced if the largest has this many times the images of the smallest, and at least this many more.
IMBALANCE_RATIO = 1.5
IMBALANCE_DIFFERENCE = 10
RELIABLE_SENTENCE = (
    "The result is reliable: a full attack suite ran, and every check passed. That describes the measurement, "
    "not the model."
)


def format_interval(bounds: list[float]) -> str:
    return f"{bounds[0]:.1%} to {bounds[1]:.1%}"


def summarize_result(result: Record) -> list[str]:
    if is_published(result):
        return summarize_published_result(result)
    sentences = [f"{result['model']} was tested on {result['images']:,} images from {result['data']}."]
    if result["attacks"]:
        threat_model = result["threat"]
        explanation = f": {threat_model['description']}" if "description" in threat_model else ""
        sentences.append(f"The threat model is {threat_model['text']}{explanation}.")
    sentences += _describe_class_imbalance(result)
    sentences.append(f"Clean accuracy is {format_metric(result, 'clean_accuracy')}.")

    if not result["attacks"]:
        return [*sentences, "No attack was run, since eps is 0. This says nothing about robustness."]
    if result["transfer_from"]:
        return sentences + _describe_transfer_attack(result)
    return [*sentences, *describe_corruptions(result), *_describe_direct_attack(result), _describe_reliability(result)]


def _describe_transfer_attack(result: Record) -> list[str]:
    return [
        f"Transfer accuracy is {format_metric(result, 'transfer_accuracy')}, on examples that "
        f"{format_attack_names(result)} generated on {result['transfer_from']}.",
        *_describe_curve(result),
        "This is not robust accuracy: a direct attack on the model usually succeeds on far more images.",
    ]


def _describe_direct_attack(result: Record) -> list[str]:
    attack = f"direct attack by {format_attack_names(result)}"
    if result["target"] is not None:
        attack += f", with the target '{result['target']}'"
    sentences = [f"Robust accuracy is {format_metric(result, 'robust_accuracy')}, under {attack}."]
    sentences += _describe_curve(result)
    if result["success_rate"] is not None:
        sentences.append(f"The attack success rate on correctly classified images is {result['success_rate']:.1%}.")
    return sentences


def _describe_reliability(result: Record) -> str:
    if result["reliable"]:
        return RELIABLE_SENTENCE
    advice = "See the warnings." if result["warnings"] else "For a result to publish, use the verdict attack suite."
    return f"The result is not reliable. It is an upper bound, which stronger attacks may lower. {advice}"


def _describe_class_imbalance(result: Record) -> list[str]:
    """Return the balanced and worst-class accuracies, if the classes are imbalanced."""
    classes = _get_tested_classes(result)
    largest_count = max(record["images"] for record in classes)
    smallest_count = min(record["images"] for record in classes)
    if largest_count < max(IMBALANCE_RATIO * smallest_count, smallest_count + IMBALANCE_DIFFERENCE):
        return []

    balanced_clean_accuracy = fmean(record["clean"] / record["images"] for record in classes)
    balanced_accuracies = f"{balanced_clean_accuracy:.1%} clean"
    metric_name = "clean"
    if result["attacks"]:
        metric_name = "under transfer" if result["transfer_from"] else "robust"
        balanced_accuracies += f" and {fmean(map(_get_class_robust_accuracy, classes)):.1%} {metric_name}"
    worst_class = min(classes, key=_get_class_robust_accuracy)
    return [
        f"The classes are imbalanced, with {smallest_count:,} to {largest_count:,} images. Balanced accuracy, which "
        f"weights them equally, is {balanced_accuracies}.",
        f"The worst class is '{worst_class['name']}': {_get_class_robust_accuracy(worst_class):.1%} {metric_name}, on "
        f"{worst_class['images']:,} images.",
    ]


def _describe_curve(result: Record) -> list[str]:
    points = [f"{point['accuracy']:.1%} ({point['text']})" for point in result["curve"][:-1]]
    if not points:
        return []
    return [f"At the smaller budgets it is {'; '.join(points)}."]


def format_attack_names(result: Record) -> str:
    return ", ".join(attack["attack"] for attack in result["attacks"])


def format_metric(result: Record, name: str) -> str:
    return f"{result[name]:.1%} (95% confidence interval {format_interval(result[f'{name}_interval'])})"


def _get_tested_classes(result: Record) -> list[Record]:
    return [record for record in result["classes"] if record["images"]]


def _get_class_robust_accuracy(class_record: Record) -> float:
    return class_record["standing"] / class_record["images"]  # "standing" is the stored key for the robust count
