"""The output directory of an evaluation: its finished shards, from which the same command resumes, and its result."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from askvit import __version__
from askvit.attacks.stages import Stage
from askvit.classifiers.function import is_black_box, make_label_probes
from askvit.classifiers.module import ModuleClassifier
from askvit.errors import InputError, format_option
from askvit.evaluation.context import EvaluationContext
from askvit.evaluation.result import Result
from askvit.evaluation.shard_result import ShardResult, deserialize_shard, serialize_shard
from askvit.report.evaluation import write_report
from askvit.report.pictures import Picture, write_pictures
from askvit.report.records import AUDIT_FILE
from askvit.runtime.rng import fork_seeded_rng
from askvit.storage.resume_state import CorruptFileError, read_resume_state, write_resume_state
from askvit.storage.serialization import REPORT_FILE, RESULT_FILE, make_directory, open_record, write_record

logger = logging.getLogger(__name__)

CHECKPOINT_DIRECTORY = "progress.askvit"
LOGIT_TOLERANCE = 1e-4  # relative; it covers another device or batch size
SHARD_KEY = "piece"  # the stored keys of a shard's file
SAMPLE_LOGITS_KEY = "behaviour"
IMAGE_INDICES_KEY = "image_indices"


@dataclass(frozen=True)
class EvaluationCheckpoint:
    directory: Path
    setup: dict[str, Any]  # the values that identify the evaluation
    sample_logits: Tensor  # the models' logits on a few images, which show a change of code that the weights do not
    result_file: str = RESULT_FILE

    @property
    def result_path(self) -> Path:
        return self.directory / self.result_file

    def get_identity(self) -> dict[str, Any]:
        """Return the keys of the result's record that `validate_directory` compares."""
        return {"setup": self.setup, "sample_logits": self.sample_logits.nan_to_num().tolist()}

    def validate_directory(self) -> None:
        """Raise an `InputError` if the directory holds another evaluation, finished or not, or an audit."""
        if (self.directory / AUDIT_FILE).exists():
            raise InputError(f"{self.directory} holds an audit and its report. Choose another {format_option('out')}.")
        if self.result_path.exists():
            with open_record(self.result_path) as record:
                sample_logits = torch.tensor(record["sample_logits"]) if "sample_logits" in record else None
                self.require_same_evaluation(record["setup"], sample_logits, "a result")

        shard_paths = (self.directory / CHECKPOINT_DIRECTORY).glob("*.pt")
        state = next(filter(None, map(_read_shard_file, shard_paths)), None)
        if state is None:
            return
        if state["askvit_version"] == __version__:
            self.require_same_evaluation(state["setup"], state[SAMPLE_LOGITS_KEY], "an unfinished evaluation")
        else:  # its shards are evaluated again, and that version may have preprocessed the images differently
            setup = state["setup"] | {"data": self.setup["data"]}
            self.require_same_evaluation(setup, None, "an unfinished evaluation")

    def read_shard(self, stage: Stage, shard_index: int, image_indices: Tensor) -> ShardResult | None:
        """Return None also if the stored shard has other images, as it does if another type of device sized it."""
        record = self.read_shard_record(stage.key, shard_index)
        if record is None or not torch.equal(record[IMAGE_INDICES_KEY], image_indices):
            return None
        return deserialize_shard(record)

    def write_shard(self, stage: Stage, shard_index: int, image_indices: Tensor, shard_result: ShardResult) -> None:
        record = serialize_shard(shard_result) | {IMAGE_INDICES_KEY: image_indices.clone()}
        self.write_shard_record(stage.key, shard_index, record)

    def read_shard_record(self, stage_key: str, shard_index: int) -> dict[str, Any] | None:
        """Return the stored record, or None if it is missing, corrupt, or from another version of askvit."""
        state = _read_shard_file(self._get_shard_path(stage_key, shard_index))
        if state is None or state["askvit_version"] != __version__:
            return None
        return dict(state[SHARD_KEY])

    def write_shard_record(self, stage_key: str, shard_index: int, record: dict[str, Any]) -> None:
        state = {
            "askvit_version": __version__,
            "setup": self.setup,
            SAMPLE_LOGITS_KEY: self.sample_logits,
            SHARD_KEY: record,
        }
        path = self._get_shard_path(stage_key, shard_index)
        make_directory(path.parent)
        write_resume_state(path, state)

    def write_result(self, record: dict[str, Any], pictures: list[Picture]) -> None:
        """Write result.json and the report, unless they exist already, and delete the shards.

        Raises:
            InputError: If the directory holds a result with another outcome than `record`.
        """
        is_finished = self.result_path.exists()
        if is_finished:
            self._require_same_outcome(record)
        else:
            captions = write_pictures(self.directory, pictures)
            write_record(self.result_path, record | {"pictures": captions} | self.get_identity())
        if not is_finished or not (self.directory / REPORT_FILE).exists():
            write_report(self.directory, [self.directory])
        self.delete_shards()

    def delete_shards(self) -> None:
        shutil.rmtree(self.directory / CHECKPOINT_DIRECTORY, ignore_errors=True)

    def _get_shard_path(self, stage_key: str, shard_index: int) -> Path:
        return self.directory / CHECKPOINT_DIRECTORY / f"{stage_key}-{shard_index}.pt"

    def require_same_evaluation(self, setup: dict[str, Any], sample_logits: Tensor | None, description: str) -> None:
        changed_keys = [key for key, value in self.setup.items() if setup.get(key) != value]
        if changed_keys:
            raise InputError(
                f"{self.directory} holds {description} with other {' and '.join(changed_keys)}. "
                f"Choose another {format_option('out')}."
            )
        if sample_logits is not None and not _are_logits_close(sample_logits, self.sample_logits):
            raise InputError(
                f"{self.directory} holds {description} for a model with the same weights but other outputs: its code, "
                f"{format_option('mean')}, {format_option('std')} or {format_option('prior')} differs. "
                f"Choose another {format_option('out')}."
            )

    def _require_same_outcome(self, record: dict[str, Any]) -> None:
        with open_record(self.result_path) as stored_record:
            if _get_outcome(stored_record) != _get_outcome(record):
                raise InputError(
                    f"{self.directory} holds a finished result of askvit {stored_record['askvit_version']} that "
                    f"differs from this one, and results are never overwritten. Choose another {format_option('out')}."
                )


def make_checkpoint(
    directory: Path, context: EvaluationContext, result: Result, surrogates: Sequence[ModuleClassifier | None]
) -> EvaluationCheckpoint:
    """Return the checkpoint of the evaluation that will fill `result`. Nothing is written yet."""
    setup = {
        "weights": result.model_hash,
        "data": context.digest,
        "classes": context.classifier.num_classes,
        "threat": [threat.to_dict() for threat in result.threat_models],
        "attacks": [attack.attack for attack in result.attacks],
        "transfer_from": result.transfer_from,
        "target": result.target,
        "seed": context.options.seed,
    }
    if context.classifier.is_stochastic:
        setup["eot_samples"] = context.classifier.eot_samples
    if context.corruption_set:
        setup["published_corruptions"] = [list(condition) for condition in context.corruption_set.sources]
    classifiers = [classifier for classifier in (context.classifier, *surrogates) if classifier is not None]
    num_classes = context.classifier.num_classes  # the surrogate of a function that returns labels may have more
    sample_logits = [compute_sample_logits(classifier, context.sample)[:, :num_classes] for classifier in classifiers]
    return EvaluationCheckpoint(directory, setup, torch.cat(sample_logits))


def compute_sample_logits(classifier: ModuleClassifier, sample: Tensor) -> Tensor:
    """Run one image at a time, so that the batch size changes neither the logits nor a stochastic model's draws."""
    if classifier.is_stochastic and is_black_box(classifier.module):  # no seed controls a service's draws
        return torch.empty(0, classifier.num_classes)
    if classifier.returns_labels:
        sample = make_label_probes(sample)
    with fork_seeded_rng(0, classifier.device):
        return torch.cat([classifier.compute_logits(image) for image in sample.split(1)]).cpu()


def _get_outcome(record: dict[str, Any]) -> tuple[Any, ...]:
    return record["per_image"]["predicted"], record["per_image"]["standing"], record["reliable"]


def _are_logits_close(stored_logits: Tensor, logits: Tensor) -> bool:
    if stored_logits.shape != logits.shape:
        return False
    stored_logits = _make_finite(stored_logits)
    logits = _make_finite(logits)
    return bool((stored_logits - logits).norm() <= LOGIT_TOLERANCE * logits.norm())


def _make_finite(logits: Tensor) -> Tensor:
    """Zero NaN and inf, and clamp the rest so that their squares fit in float32."""
    return logits.float().nan_to_num(0, 0, 0).clamp(-1e18, 1e18)


def _read_shard_file(path: Path) -> dict[str, Any] | None:
    try:
        return read_resume_state(path, SHARD_KEY)
    except CorruptFileError as error:
        logger.warning("A shard is evaluated again, because %s", error)
        return None
