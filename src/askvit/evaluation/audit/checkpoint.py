"""audit.json: what identifies an audit, and the sample sizes with which it resumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch

from askvit import __version__
from askvit.errors import InputError, format_option
from askvit.evaluation.audit.threats import AuditedThreat
from askvit.evaluation.checkpoint import EvaluationCheckpoint, compute_sample_logits
from askvit.evaluation.context import EvaluationContext
from askvit.evaluation.result_serialization import serialize_threat
from askvit.report.records import AUDIT_FILE, Record
from askvit.storage.serialization import RESULT_FILE, open_record, write_record


@dataclass(frozen=True)
class AuditCheckpoint:
    directory: Path
    record: Record  # the content of audit.json

    def get_sample_size(self, name: str) -> int:
        """Return the stored sample size of the evaluation `name`, or 0 if it has none yet."""
        return int(self._get_entry(name)["images"])

    def write_sample_size(self, name: str, image_count: int) -> None:
        self._get_entry(name)["images"] = image_count
        self.write()

    def is_finished(self, name: str) -> bool:
        return (self.directory / name / RESULT_FILE).exists()

    def write(self) -> None:
        write_record(self.directory / AUDIT_FILE, self.record)

    def _get_entry(self, name: str) -> Record:
        return next(entry for entry in self.record["evaluations"] if entry["name"] == name)


def read_stored_limit(directory: Path) -> int | None:
    """Return the number of images that the audit in `directory` read, or None if it read all."""
    with open_record(directory / AUDIT_FILE) as record:
        return record["limit"]


def open_checkpoint(directory: Path, context: EvaluationContext, threats: Sequence[AuditedThreat]) -> AuditCheckpoint:
    """Return the checkpoint in `directory`, or a new one.

    Raises:
        InputError: If `directory` holds an evaluation, or an audit of another model, data, threat list or seed.
    """
    if (directory / RESULT_FILE).exists():
        raise InputError(f"{directory} holds an evaluation and its report. Choose another {format_option('out')}.")
    setup = {
        "weights": context.model_hash,
        "data": context.digest,
        "classes": context.classifier.num_classes,
        "threat": [[threat_model.to_dict() for threat_model in threat.threat_models] for threat in threats],
        "seed": context.options.seed,
    }
    sample_logits = compute_sample_logits(context.classifier, context.sample)
    if (directory / AUDIT_FILE).exists():
        with open_record(directory / AUDIT_FILE) as record:
            identity = EvaluationCheckpoint(directory, setup, sample_logits)
            identity.require_same_evaluation(record["setup"], torch.tensor(record["sample_logits"]), "an audit")
            return AuditCheckpoint(directory, record)

    evaluations = [
        {
            "name": threat.name,
            "threat": serialize_threat(threat.threat),
            "images": 0,
            "unsupported": threat.unsupported_reason,
        }
        for threat in threats
    ]
    record = {
        "askvit_version": __version__,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": context.model.metadata.name,
        "model_hash": context.model_hash,
        "data": context.data.title,
        "images": len(context.data),
        "limit": context.options.limit,
        "seconds": 0.0,
        "evaluations": evaluations,
        "setup": setup,
        "sample_logits": sample_logits.nan_to_num().tolist(),
    }
    return AuditCheckpoint(directory, record)
