"""The three kinds of job in a study. Each job owns one directory, and is done once its output there is complete."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from askvit.evaluation.evaluate import evaluate
from askvit.evaluation.generate import attack
from askvit.storage.serialization import EXAMPLES_FILE, RESULT_FILE, ProgressCallback
from askvit.studies.datasets import StudyDataset
from askvit.training.checkpoint import is_finished
from askvit.training.train import train


@dataclass(frozen=True)
class Job(ABC):
    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def dependencies(self) -> list[Job]:
        """The jobs that must be done first. The first one trains the model that this job uses."""
        return []

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def run(self, device: str | None, progress: ProgressCallback) -> None: ...


@dataclass(frozen=True)
class TrainingJob(Job):
    """A call of `askvit.train`."""

    model_name: str
    image_size: int
    switches: dict[str, Any]
    dataset: StudyDataset
    options: dict[str, Any]

    @property
    def sized_switches(self) -> dict[str, Any]:
        """`switches` with `img_size`, which every network takes except timm's ResNet."""
        if self.model_name == "resnet50":
            return dict(self.switches)
        return self.switches | {"img_size": self.image_size}

    def is_done(self) -> bool:
        return is_finished(self.directory)

    def run(self, device: str | None, progress: ProgressCallback) -> None:
        options = dict(self.options)
        options.update(image_size=self.image_size, device=device, switches=self.sized_switches)
        train(self.model_name, self.dataset.location, out=self.directory, progress=progress, **options)


@dataclass(frozen=True)
class GenerationJob(Job):
    """A call of `askvit.attack`, which generates transfer examples on the model of `training_job`."""

    training_job: TrainingJob
    dataset: StudyDataset
    options: dict[str, Any]

    @property
    def dependencies(self) -> list[Job]:
        return [self.training_job, *_find_training_jobs(self.options)]

    def is_done(self) -> bool:
        return (self.directory / EXAMPLES_FILE).exists()

    def run(self, device: str | None, progress: ProgressCallback) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)  # the partial output of an interrupted job
        options = _resolve_options(self.options, device)
        attack(self.training_job.directory, self.dataset.location, out=self.directory, progress=progress, **options)


@dataclass(frozen=True)
class EvaluationJob(Job):
    """A call of `askvit.evaluate`. For a transfer evaluation, `data` is the directory of `generation_job`."""

    training_job: TrainingJob
    data: str
    options: dict[str, Any]
    generation_job: GenerationJob | None = None

    @property
    def dependencies(self) -> list[Job]:
        jobs: list[Job] = [self.training_job, *_find_training_jobs(self.options)]
        if self.generation_job:
            jobs.append(self.generation_job)
        return jobs

    def is_done(self) -> bool:
        return (self.directory / RESULT_FILE).exists()

    def run(self, device: str | None, progress: ProgressCallback) -> None:
        options = _resolve_options(self.options, device)
        evaluate(self.training_job.directory, self.data, out=self.directory, progress=progress, **options)


def _find_training_jobs(options: dict[str, Any]) -> list[TrainingJob]:
    return [value for value in options.values() if isinstance(value, TrainingJob)]


def _resolve_options(options: dict[str, Any], device: str | None) -> dict[str, Any]:
    """Return `options` with `device`, and with each training job replaced by its run directory."""
    run_directories = {name: value.directory for name, value in options.items() if isinstance(value, TrainingJob)}
    return options | run_directories | {"device": device}
