"""Writes the report of an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from askvit.classifiers.wordnet import get_imagenet_classes
from askvit.report.corruptions import is_published
from askvit.report.gates import read_gates
from askvit.report.next_steps import suggest_after_evaluation
from askvit.report.overview import Overview
from askvit.report.page import write_page
from askvit.report.per_image import find_fragile_images, make_confusion_matrix
from askvit.report.pictures import read_pictures
from askvit.report.records import Record, compute_class_accuracies
from askvit.report.summary import summarize_result
from askvit.storage.serialization import REPORT_FILE, RESULT_FILE, open_record


def write_report(output_directory: Path, result_directories: Sequence[Path]) -> None:
    """Write one page about the results in `result_directories`."""
    overviews = []
    for directory in result_directories:
        result = read_report_values(directory)
        gates = read_gates(directory)
        if is_published(result):  # it has no clean accuracy, which every part of an overview shows
            write_page(output_directory / REPORT_FILE, "published_corruptions.html.jinja", result=result, gates=gates)
            return
        attacked_results = [result] if result["attacks"] else []
        overviews.append(Overview(result, result, attacked_results, gates, suggest_after_evaluation(result, gates)))
    write_page(output_directory / REPORT_FILE, "report.html.jinja", overviews=overviews)


def read_report_values(directory: Path) -> Record:
    """Return the result in `directory`, with the derived values that the templates show."""
    with open_record(directory / RESULT_FILE) as result:
        for class_record in result["classes"]:
            class_record["name"] = _describe_class(class_record["name"])
        return result | {
            "sentences": summarize_result(result),
            "urls": read_pictures(directory),
            "class_accuracies": compute_class_accuracies(result),
            "clean_matrix": make_confusion_matrix(result, "predicted"),
            "attacked_matrix": make_confusion_matrix(result, "attacked_predicted") if result["attacks"] else None,
            "fragile_images": find_fragile_images(result),
        }


def _describe_class(name: str) -> str:
    """Return `name`, after the class's first term if it is an ImageNet id: "bee (n02206856)"."""
    description = get_imagenet_classes().get(name)
    return f"{description.partition(',')[0]} ({name})" if description else name
