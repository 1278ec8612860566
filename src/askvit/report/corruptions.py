"""Describes a result under the common corruptions in sentences. A `result` is the content of result.json."""

from typing import Any

GENERATED = "generated"
PUBLISHED = "published"


def is_published(result: dict[str, Any]) -> bool:
    """Return whether `result` is from a published corruption set, and so has no clean accuracy."""
    return bool(result.get("corruptions")) and result["corruptions"]["source"] == PUBLISHED


def describe_corruptions(result: dict[str, Any]) -> list[str]:
    """Return the sentences about the mean and the worst case, or none for another threat model."""
    corruptions = result.get("corruptions")
    if not corruptions:
        return []
    rows = corruptions["by_corruption"]
    severities = corruptions["severities"]
    names = rows[0]["name"] if len(rows) == 1 else f"{len(rows)} corruptions"
    severity_text = f"{'severity' if len(severities) == 1 else 'severities'} {', '.join(map(str, severities))}"
    sentences = [
        f"Mean corruption accuracy is {_format_metric(corruptions, 'mean_accuracy')}: the average over {names} at "
        f"{severity_text}, on all images."
    ]
    if corruptions["source"] == GENERATED:
        sentences.append("The corrupted images were generated, and are not the published CIFAR-10-C or ImageNet-C.")
    if corruptions["mce"] is not None:
        sentences.append(f"The mean corruption error (mCE) is {corruptions['mce']:.1%}, where AlexNet has 100%.")
    if len(rows) > 1:
        lowest_row = min(rows, key=lambda row: row["accuracy"])
        sentences.append(f"The lowest mean is {lowest_row['accuracy']:.1%}, under {lowest_row['name']}.")
    sentences.append(
        "The worst case, reported as robust accuracy, counts an image only if it is correct under every corruption "
        "and severity."
    )
    return sentences


def summarize_published_result(result: dict[str, Any]) -> list[str]:
    sentences = [
        f"{result['model']} was tested on {result['images']:,} images from {result['data']}.",
        "That is a published corruption set. It has no clean images, so clean accuracy was not measured.",
        *describe_corruptions(result),
        f"Robust accuracy is {_format_metric(result, 'robust_accuracy')}.",
    ]
    if points := [f"{point['accuracy']:.1%} up to severity {point['eps']:g}" for point in result["curve"][:-1]]:
        sentences.append(f"At the lower severities it is {', '.join(points)}.")
    if not result["reliable"]:
        return [*sentences, "The result is not reliable. See the warnings."]
    return [
        *sentences,
        "The result is reliable: every requested corruption was scored, and every check passed. That describes the "
        "measurement, not the model.",
    ]


def _format_metric(record: dict[str, Any], name: str) -> str:
    lower_bound, upper_bound = record[f"{name}_interval"]
    return f"{record[name]:.1%} (95% confidence interval {lower_bound:.1%} to {upper_bound:.1%})"
