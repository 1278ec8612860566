"""Groups the results of a comparison into one row for each model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from askvit.errors import InputError, format_option
from askvit.report.records import Record, get_model_hash

DESCRIPTIVE_KEYS = ("text", "description", "spec")  # the keys of a stored threat model that do not identify it


@dataclass(frozen=True)
class ComparisonEntry:
    directory: str
    directory_index: int  # the results of one audit have the same
    result: Record  # the content of result.json
    label: str | None  # from the user

    @property
    def name(self) -> str:
        return self.result["model"] if self.label is None else self.label

    @property
    def protocol(self) -> Hashable:
        """The threat model, source model and target. Accuracies are comparable only if these are equal."""
        threat = self.result["threat"]
        settings = {name: value for name, value in threat.items() if name not in DESCRIPTIVE_KEYS}
        settings["eps"] = f"{threat['eps']:.6g}"
        settings["source"] = (self.result.get("corruptions") or {}).get("source")  # generated or published
        threat_key = repr(sorted(settings.items())) if threat["eps"] else None
        return threat_key, self.result["transfer_from"], self.result["target"]

    @property
    def columns(self) -> set[Hashable]:
        """The pairs of protocol and attack that the result has an accuracy for."""
        attack_names = [attack["attack"] for attack in self.result["attacks"]] or [None]
        return {(self.protocol, attack_name) for attack_name in attack_names}

    @property
    def row_key(self) -> Hashable:
        if self.label is not None:
            return self.label
        result = self.result
        return result["model"], get_model_hash(result), result["data"], result["data_path"]


@dataclass(frozen=True)
class ComparisonRow:
    entries: list[ComparisonEntry]

    @property
    def protocols(self) -> set[Hashable]:
        return {entry.protocol for entry in self.entries}

    def has_column_of(self, other: ComparisonEntry) -> bool:
        """Return whether another directory has filled a column of `other` in this row."""
        return any(
            entry.directory_index != other.directory_index and entry.columns & other.columns for entry in self.entries
        )


def group_rows(entries: Sequence[ComparisonEntry]) -> list[ComparisonRow]:
    """Put the results with the same label, or of the same model and data, into one row unless their columns overlap.

    Raises:
        InputError: If two directories with the same label measure the same attack and threat model.
    """
    entries_by_directory: dict[int, list[ComparisonEntry]] = {}
    for entry in entries:
        entries_by_directory.setdefault(entry.directory_index, []).append(entry)

    rows: list[ComparisonRow] = []
    for new_entries in entries_by_directory.values():
        first_entry = new_entries[0]
        attacked_entries = [entry for entry in new_entries if entry.result["attacks"]] or new_entries
        same_key_rows = [row for row in rows if row.entries[0].row_key == first_entry.row_key]
        free_rows = [row for row in same_key_rows if not any(map(row.has_column_of, attacked_entries))]
        if free_rows:
            free_rows[0].entries.extend(new_entries)
        elif same_key_rows and first_entry.label is not None:
            raise InputError(
                f"{first_entry.directory} repeats an attack and threat model of the row {first_entry.label!r}. Give it "
                f"another label in {format_option('labels')}."
            )
        else:
            rows.append(ComparisonRow(new_entries))
    return rows


def describe_protocol(result: Record) -> str:
    if not result["threat"]["eps"]:
        return "clean images"
    if result.get("corruptions"):
        return f"{result['threat']['text']}, {result['corruptions']['source']}"
    protocol = f"transfer from {result['transfer_from']}" if result["transfer_from"] else "direct attack"
    description = f"{result['threat']['text']}, {protocol}"
    if result["target"] is not None:
        description += f", aimed at '{result['target']}'"
    return description
