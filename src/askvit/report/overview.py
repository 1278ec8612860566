"""The first part of a report, which a reviewer signs. A single evaluation and an audit share it."""

from dataclasses import dataclass

from askvit.report.findings import describe_untested, describe_weaknesses, get_doubts, group_doubts
from askvit.report.next_steps import NextStep
from askvit.report.records import Record, get_model_hash


@dataclass(frozen=True)
class MissingResult:
    """A threat model that was requested and has no result."""

    threat: Record
    reason: str


@dataclass(frozen=True)
class Overview:
    record: Record  # result.json or audit.json
    clean_result: Record | None  # the result that gives the clean accuracy
    attacked_results: list[Record]
    gates: list[Record]
    next_steps: list[NextStep]
    missing_results: tuple[MissingResult, ...] = ()

    @property
    def results(self) -> list[Record]:
        """The distinct results. In a single evaluation, the attacked result also gives the clean accuracy."""
        if self.clean_result is None or self.clean_result["attacks"]:
            return self.attacked_results
        return [self.clean_result, *self.attacked_results]

    @property
    def failed_count(self) -> int:
        return sum(not gate["passed"] for gate in self.gates)

    @property
    def decision(self) -> str:
        if not self.gates:
            return "No requirement was set, so nothing has passed or failed."
        if self.failed_count:
            return f"Failed: {self.failed_count} of {len(self.gates)} requirements not met."
        return f"Passed: {len(self.gates)} of {len(self.gates)} requirements met."

    @property
    def weaknesses(self) -> list[str]:
        return describe_weaknesses(self.attacked_results)

    @property
    def doubts(self) -> dict[str, list[str]]:
        return group_doubts(self.results)

    @property
    def doubted_count(self) -> int:
        return sum(bool(get_doubts(result)) for result in self.results)

    @property
    def untested(self) -> list[str]:
        threats = [result["threat"] for result in self.attacked_results]
        threats += [missing_result.threat for missing_result in self.missing_results]
        return describe_untested(self.clean_result, self.attacked_results, threats)

    @property
    def facts(self) -> dict[str, str]:
        record = self.record
        return {
            "Model": record["model"],
            "Model hash": get_model_hash(record),
            "Data": f"{record['data']}, {record['images']:,} images",
            "Data hash": record["setup"]["data"],
            "Date": record.get("date", "not recorded").replace("T", " ").replace("+00:00", " UTC"),
            "Version": f"askvit {record['askvit_version']}",
        }
