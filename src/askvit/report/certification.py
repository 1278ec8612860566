"""Reports a certification as text and HTML. A `record` is the content of certificate.json."""

from bisect import bisect_right
from pathlib import Path
from typing import Any

from askvit.errors import format_option
from askvit.report.page import write_page
from askvit.report.summary import format_metric
from askvit.storage.serialization import open_record

CERTIFICATE_FILE = "certificate.json"
CERTIFICATE_REPORT_FILE = "certificate.html"
CURVE_POINT_COUNT = 200


def summarize_certification(record: dict[str, Any]) -> list[str]:
    sentences = [
        f"The smoothed classifier of {record['base_model']}, with Gaussian noise of sigma={record['sigma']:g}, was "
        f"tested on {record['images']:,} images from {record['data']}.",
        f"Its clean accuracy is {format_metric(record, 'smoothed_accuracy')}. It abstains on "
        f"{record['abstention_rate']:.1%}, which count as errors.",
    ]
    for point in record["curve"]:
        sentence = (
            f"At L2 radius {point['eps']:g}, its certified accuracy is {format_metric(point, 'certified_accuracy')}"
        )
        if "attacked_accuracy" in point:
            sentence += f", and its accuracy under attack is {point['attacked_accuracy']:.1%}"
        sentences.append(f"{sentence}.")
    return [*sentences, *_describe_guarantee(record)]


def write_certification_report(directory: Path) -> None:
    with open_record(directory / CERTIFICATE_FILE) as record:
        max_radius = record["curve"][-1]["eps"] or record["sigma"]
        write_page(
            directory / CERTIFICATE_REPORT_FILE,
            "certification.html.jinja",
            record=record,
            sentences=summarize_certification(record),
            max_radius=max_radius,
            certified_curve=_compute_certified_curve(record["per_image"]["radius"], max_radius),
        )


def _describe_guarantee(record: dict[str, Any]) -> list[str]:
    return [
        f"An image's certificate is false with a probability of at most alpha={record['alpha']:g}, over all radii.",
        "The certificates hold for the smoothed classifier only, and not for the base model. To run it, predict with "
        f"{format_option('sigma', record['sigma'])}.",
    ]


def _compute_certified_curve(image_radii: list[float], max_radius: float) -> list[tuple[float, float]]:
    """Return evenly spaced radii up to `max_radius`, each with the fraction of `image_radii` that exceed it."""
    sorted_radii = sorted(image_radii)
    radii = [max_radius * index / CURVE_POINT_COUNT for index in range(CURVE_POINT_COUNT + 1)]
    return [(radius, 1 - bisect_right(sorted_radii, radius) / len(sorted_radii)) for radius in radii]
