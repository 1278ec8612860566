"""Flattens the usual forms of JSON annotations into records."""

from collections import defaultdict
from typing import Any

type Record = dict[str, Any]


def extract_records(document: Any) -> list[Record]:
    """Return one flat record for each item of `document`.

    It may be a list of objects, rows or names; an object of labels or objects by file name; an object of such lists
    by class or split; a Label Studio export; or a COCO file.
    """
    if isinstance(document, list):
        return [_flatten_item(item) for item in document]
    if not isinstance(document, dict):
        return []
    if {"images", "annotations", "categories"} <= document.keys():
        return _extract_coco_records(document)
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(lists) == 1 and len(next(iter(lists.values()))) > 1:
        return extract_records(*lists.values())
    if lists:
        return [{"key": key} | record for key, items in lists.items() for record in extract_records(items)]
    return [{"key": key} | _flatten_item(value) for key, value in document.items()]


def _flatten_item(item: Any) -> Record:
    if isinstance(item, list):
        return {str(number): value for number, value in enumerate(item, 1)}
    if not isinstance(item, dict):
        return {"value": item}
    if isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list):
        return _flatten_label_studio_task(item)
    record = {key: value for key, value in item.items() if not isinstance(value, dict)}
    for key, value in item.items():
        if isinstance(value, dict):
            for inner_key, inner_value in _flatten_item(value).items():
                record[f"{key}.{inner_key}" if inner_key in record else inner_key] = inner_value
    return record


def _flatten_label_studio_task(task: Record) -> Record:
    choices: dict[str, list[str]] = defaultdict(list)
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled"):
            continue
        for result in annotation.get("result", []):
            choices[result.get("from_name", "choice")] += result.get("value", {}).get("choices", [])
    return dict(task["data"]) | {name: list(dict.fromkeys(values)) for name, values in choices.items()}


def _extract_coco_records(document: Record) -> list[Record]:
    class_names = {category["id"]: category["name"] for category in document["categories"]}
    labels = defaultdict(set)
    for annotation in document["annotations"]:
        labels[annotation["image_id"]].add(class_names[annotation["category_id"]])
    return [{"file_name": image["file_name"], "label": sorted(labels[image["id"]])} for image in document["images"]]
