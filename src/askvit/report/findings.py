"""States what results show in plain words, for a reader who is not a specialist."""

from collections.abc import Iterable, Sequence

from askvit.errors import format_items
from askvit.report.records import (
    MIN_IMAGE_COUNT,
    Record,
    compute_class_accuracies,
    get_accuracy,
    get_accuracy_interval,
    get_untested_class_names,
    has_too_few_images,
)
from askvit.report.summary import format_attack_names

# The built-in threat models by name, as noun phrases.
THREAT_TITLES = {
    "linf": "a small change to every pixel",
    "l2": "a faint pattern over the image",
    "l1": "larger changes to scattered pixels",
    "l0": "a few replaced pixels",
    "patch": "a sticker",
    "spatial": "rotation and shift",
    "corruptions": "noise, blur, weather and compression",
}
TOO_FEW_IMAGES = (
    f"Too few images: fewer than {MIN_IMAGE_COUNT} distinct ones were tested, so the accuracy is a rough estimate."
)
OUT_OF_SCOPE = (
    "Larger budgets, several threats at once, physical objects in front of a camera, and images unlike the test data.",
    "Poisoned training data, backdoors, privacy, and the software around the model.",
)


def get_threat_title(threat: Record) -> str:
    if not threat["eps"]:
        return "clean images"
    return THREAT_TITLES.get(threat["norm"], "a custom change")


def describe_threat(threat: Record) -> str:
    return f"{get_threat_title(threat)} ({threat['text']})"


def find_weakest_result(results: Sequence[Record]) -> Record:
    """Return the result with the lowest accuracy. One with too few images counts by its interval's upper bound."""

    def get_rank(result: Record) -> tuple[float, float]:
        _, upper_bound = get_accuracy_interval(result)
        return upper_bound if has_too_few_images(result) else get_accuracy(result), upper_bound

    return min(results, key=get_rank)


def describe_weaknesses(results: Sequence[Record]) -> list[str]:
    """Return sentences on the weakest threat model of `results`, which were attacked, and its weakest class."""
    if not results:
        return ["No attack was run, so this report says nothing about robustness."]
    weakest = find_weakest_result(results)
    accuracy = get_accuracy(weakest)
    introduction = "The weakest threat is" if len(results) > 1 else "The threat tested is"
    qualifier = " on average" if weakest.get("corruptions") else ""
    sentences = [
        f"{introduction} {describe_threat(weakest['threat'])}: the model stays correct on {accuracy:.1%} of "
        f"{weakest['images']:,} images{qualifier}, against {weakest['clean_accuracy']:.1%} of the same images when "
        "they are unchanged.",
        _describe_weakest_class(weakest),
    ]
    other_results = [result for result in results if result is not weakest]
    if tied_results := [result for result in other_results if get_accuracy(result) == accuracy]:
        sentences.append(f"The accuracy is as low under: {_format_titles(tied_results)}.")
    if lower_results := [result for result in other_results if get_accuracy(result) < accuracy]:
        sentences.append(
            f"The accuracy is lower, but on too few images to tell, under: {_format_titles(lower_results)}."
        )
    return sentences


def _format_titles(results: Iterable[Record]) -> str:
    return "; ".join(get_threat_title(result["threat"]) for result in results)


def _describe_weakest_class(result: Record) -> str:
    classes = sorted(compute_class_accuracies(result), key=lambda record: (record.accuracy, -record.image_count))
    weakest = classes[0]
    tied_names = [f"'{record.name}'" for record in classes if record.accuracy == weakest.accuracy]
    if len(tied_names) == 1:
        return (
            f"Under that threat the weakest class is '{weakest.name}', with {weakest.accuracy:.1%} of "
            f"{weakest.image_count:,} images correct."
        )
    if len(tied_names) == len(classes):
        return f"No class is weaker than another: all {len(classes):,} tested classes are at {weakest.accuracy:.1%}."
    return f"Under that threat the weakest classes, all at {weakest.accuracy:.1%}, are {format_items(tied_names, 3)}."


def get_doubts(result: Record) -> list[str]:
    """Return the reasons not to rely on the accuracy of `result`."""
    doubts = list(result["warnings"])
    if result["transfer_from"]:
        doubts.append(f"The examples were made on {result['transfer_from']}. A direct attack usually breaks far more.")
    elif result["attacks"] and not result["reliable"] and not doubts:
        doubts.append(
            f"No full attack suite ran, only {format_attack_names(result)}. A stronger attack may break more."
        )
    if has_too_few_images(result):
        doubts.insert(0, TOO_FEW_IMAGES)
    return doubts


def get_trust_label(result: Record) -> str:
    if has_too_few_images(result):
        return "too few images"
    return "in doubt" if get_doubts(result) else "trusted"


def group_doubts(results: Sequence[Record]) -> dict[str, list[str]]:
    """Map each doubt to the titles of the threat models that it applies to.

    A few images raise false warnings, such as that of an accuracy at chance. So beside larger samples, a small one has
    only `TOO_FEW_IMAGES`.
    """
    has_large_sample = not all(map(has_too_few_images, results))
    titles_by_doubt: dict[str, list[str]] = {}
    for result in results:
        doubts = [TOO_FEW_IMAGES] if has_large_sample and has_too_few_images(result) else get_doubts(result)
        for doubt in doubts:
            titles_by_doubt.setdefault(doubt, []).append(get_threat_title(result["threat"]))
    return titles_by_doubt


def describe_untested(clean_result: Record | None, results: Sequence[Record], threats: Sequence[Record]) -> list[str]:
    """Return what `results` do not cover. `threats` are the threat models that were requested."""
    requested_names = {threat["norm"] for threat in threats if threat["eps"]}
    sentences = []
    if titles := [title for name, title in THREAT_TITLES.items() if name not in requested_names]:
        sentences.append(f"Other threat models: {'; '.join(titles)}.")
    if any(result["transfer_from"] for result in results):
        sentences.append("A direct attack on this model.")
    if any(result["target"] is not None for result in results):
        sentences.append("An attack that accepts any wrong class. This one aimed at a target class.")

    untested_names = get_untested_class_names(clean_result) if clean_result else []
    if untested_names:
        sentences.append(f"Classes of which no image was tested: {format_items(untested_names)}.")
    if partial_results := [result for result in results if get_untested_class_names(result) != untested_names]:
        sentences.append(
            f"Some classes, which a sample was too small to include, under: {_format_titles(partial_results)}."
        )
    return [*sentences, *OUT_OF_SCOPE]
