"""Writes the report of an audit, from audit.json and the results beside it."""

import math
from pathlib import Path

from askvit.report.evaluation import read_report_values
from askvit.report.next_steps import NextStep, format_evaluation_command, get_threat_spec, suggest_training
from askvit.report.overview import MissingResult, Overview
from askvit.report.page import write_page
from askvit.report.records import AUDIT_FILE, CLEAN, MIN_IMAGE_COUNT, Record, get_result_paths
from askvit.storage.serialization import REPORT_FILE, open_record

RESUME_TIME_FACTOR = 2
LOADING_MINUTES = 1


def write_audit_report(directory: Path) -> None:
    overview = read_audit_overview(directory)
    write_page(directory / REPORT_FILE, "audit.html.jinja", overview=overview, notes=_merge_notes(overview))


def read_audit_overview(directory: Path) -> Overview:
    with open_record(directory / AUDIT_FILE) as audit:
        results = {name: read_report_values(path.parent) for name, path in get_result_paths(audit, directory).items()}
        missing_entries = [entry for entry in audit["evaluations"] if entry["name"] not in results]
        missing_results = [MissingResult(entry["threat"], describe_missing_result(entry)) for entry in missing_entries]
        clean_result = results.pop(CLEAN, None)
        attacked_results = list(results.values())
        next_steps = [
            *_suggest_resuming(audit, missing_entries, directory),
            *_suggest_larger_samples(audit, attacked_results),
            *suggest_training(attacked_results, audit["gates"]),
        ]
        return Overview(audit, clean_result, attacked_results, audit["gates"], next_steps, tuple(missing_results))


def describe_missing_result(entry: Record) -> str:
    """Return why an entry of the audit's `evaluations` has no result."""
    if entry["unsupported"]:
        return str(entry["unsupported"])
    if entry["images"]:
        return f"Its sample of {entry['images']:,} images timed out, and a partial sample would be biased."
    return "Not one image fit into its part of the time limit."


def _suggest_resuming(audit: Record, missing_entries: list[Record], directory: Path) -> list[NextStep]:
    if all(entry["unsupported"] for entry in missing_entries):
        return []
    minutes = math.ceil(RESUME_TIME_FACTOR * audit["minutes"])
    command = format_evaluation_command("audit", audit, **audit["arguments"], out=directory, minutes=minutes)
    return [NextStep("Finish the audit. It keeps the finished results, and uses the time for the others.", command)]


def _suggest_larger_samples(audit: Record, results: list[Record]) -> list[NextStep]:
    small_results = [result for result in results if result["images"] < min(MIN_IMAGE_COUNT, audit["images"])]
    if not small_results:
        return []
    # A new audit divides its time equally, so the slowest threat model decides it. Twice that covers the pilots.
    seconds_per_image = max(result["attacks"][0]["seconds"] / result["images"] for result in small_results)
    required_minutes = LOADING_MINUTES + 2 * len(small_results) * MIN_IMAGE_COUNT * seconds_per_image / 60
    minutes = math.ceil(max(required_minutes, audit["minutes"]))
    threat = ",".join(get_threat_spec(result["threat"]) for result in small_results)
    command = format_evaluation_command("audit", audit, threat=threat, minutes=minutes)
    return [NextStep("Test the threats that got too few images again, with more time for each.", command)]


def _merge_notes(overview: Overview) -> dict[str, list[str]]:
    """Return the notes that all results share under "", and the others under their threat model's text."""
    results = overview.results
    first_notes = results[0]["notes"] if results else []
    shared_notes = [note for note in first_notes if all(note in result["notes"] for result in results)]
    notes = {"": shared_notes}
    for result in overview.attacked_results:
        notes[result["threat"]["text"]] = [note for note in result["notes"] if note not in shared_notes]
    return notes
