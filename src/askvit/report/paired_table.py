"""The comparison table with one row for each result, and its paired tests."""

from collections.abc import Hashable, Sequence

from askvit.report.comparison_rows import ComparisonEntry, describe_protocol
from askvit.report.pairing import PairedCounts, count_pairs, get_clean_outcomes, get_robust_outcomes
from askvit.report.records import CLEAN, Record, get_accuracy, get_accuracy_interval, get_metric_name, get_model_hash
from askvit.report.summary import format_attack_names, format_interval
from askvit.report.tables import Table

SETTING_COLUMNS = ("Data", "Images", "Threat", "Attacks", "Reliable")
CLEAN_SUFFIX = ", clean images"  # `Table` prints these columns as a second table


def make_paired_table(entries: Sequence[ComparisonEntry]) -> Table:
    """Test each result against the first one with the same threat model, which it is listed under."""
    entries_by_protocol: dict[Hashable, list[ComparisonEntry]] = {}
    for entry in entries:
        entries_by_protocol.setdefault(entry.protocol, []).append(entry)
    metric_names = [get_metric_name(entry.result) for entry in entries]

    rows = []
    clean_rows = []
    for group in entries_by_protocol.values():
        names = [entry.name for entry in group]
        baseline = group[0].result
        for index, entry in enumerate(group):
            label = entry.name
            if entry.label is None and names.count(label) > 1:
                label += f" ({entry.directory})"
            counts = None
            clean_counts = None
            if index:
                counts = count_pairs(get_robust_outcomes(baseline), get_robust_outcomes(entry.result))
            if index and entry.result["clean_accuracy"] is not None:
                clean_counts = count_pairs(get_clean_outcomes(baseline), get_clean_outcomes(entry.result))
            shared_count = str(counts.shared_count) if counts else ""
            metrics = _format_metrics(entry.result, metric_names)
            rows.append({"Model": label} | metrics | {"Shared": shared_count} | _format_test(counts))
            clean_rows.append(clean_counts)

    note = (
        "Gained and Lost count the shared images that are robust only in that row or only in the first "
        f"({entries[0].name}). p is McNemar's exact two-sided test on them, uncorrected for multiple comparisons."
    )
    if any(entry.result.get("corruptions") for entry in entries):
        note += " For corruptions, Robust is the mean accuracy, and the test is on the images that pass them all."
    if len(entries_by_protocol) > 1:
        note += " Each threat model has its own first row."
    # With several threat models, the paper table tests the clean accuracy, once for each model.
    elif metric_names[0] != CLEAN and _can_clean_accuracies_differ(entries, clean_rows):
        note += " The same test is given for the clean images."
        rows = [row | _format_test(counts, CLEAN_SUFFIX) for row, counts in zip(rows, clean_rows, strict=True)]
    return Table(list(rows[0]), [list(row.values()) for row in rows], note, SETTING_COLUMNS)


def _can_clean_accuracies_differ(entries: Sequence[ComparisonEntry], clean_counts: list[PairedCounts | None]) -> bool:
    """Return False for a comparison of attacks on one model."""
    has_several_models = len({get_model_hash(entry.result) for entry in entries}) > 1
    return has_several_models or any(counts.gained_count or counts.lost_count for counts in clean_counts if counts)


def _format_metrics(result: Record, metric_names: list[str]) -> dict[str, str]:
    """Return a cell for each of `metric_names`, the metrics of all rows. It is empty if `result` has another."""
    accuracies = dict.fromkeys([CLEAN, *metric_names], "")
    if result["clean_accuracy"] is not None:  # a published set of corrupted images has no clean ones
        accuracies[CLEAN] = f"{result['clean_accuracy']:.1%}"
    accuracies[get_metric_name(result)] = f"{get_accuracy(result):.1%}"
    return {
        "Data": result["data"],
        "Threat": describe_protocol(result),
        "Images": str(result["images"]),
        **{name.capitalize(): accuracy for name, accuracy in accuracies.items()},
        "95% interval": format_interval(get_accuracy_interval(result)),
        "Attacks": format_attack_names(result),
        "Reliable": "yes" if result["reliable"] else "no",
    }


def _format_test(counts: PairedCounts | None, suffix: str = "") -> dict[str, str]:
    values = ("", "", "")
    if counts:
        values = (str(counts.gained_count), str(counts.lost_count), f"{counts.p_value:.3g}")
    return {f"{name}{suffix}": value for name, value in zip(("Gained", "Lost", "p"), values, strict=True)}
