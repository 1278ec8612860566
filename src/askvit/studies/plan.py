"""The jobs that fill a study's table. A job's directory name is a hash of its settings, so studies share jobs."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from askvit.attacks.black_box.rgf import LINF_STEP_SIZE, RGF
from askvit.studies.datasets import CIFAR_IMAGE_SIZE, HUB_DATASET_STATS, StudyDataset
from askvit.studies.declaration import (
    ADVERSARIAL_TRAINING,
    EXPENSIVE_ATTACKS,
    L2_ATTACKS,
    NATURAL_SHIFT_TITLES,
    PLAIN_TRAINING,
    QUERY_ATTACKS,
    ModelSpec,
    Study,
    StudyVariant,
)
from askvit.studies.jobs import EvaluationJob, GenerationJob, Job, TrainingJob
from askvit.studies.model_specs import SURROGATE_SPEC
from askvit.studies.scales import Scale
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import L2

SOURCE_SEED = 1000
PRIOR_SEED = 1001
PAPER_SURROGATE_EPOCHS = 100
CIFAR_L2_EPS = 0.5  # scaled with the image size, which keeps the perturbation per pixel constant
HASH_LENGTH = 10


@dataclass(frozen=True)
class Plan:
    """One study on one dataset.

    Attributes:
        scale: The scale named `scale_name`, with the user's overrides.
        threat: The Linf threat model.
        natural_shift_paths: The directories of ImageNet-A and ImageNet-R that the user gave, by column.
    """

    study: Study
    dataset: StudyDataset
    scale_name: str
    scale: Scale
    threat: ThreatModel
    natural_shift_paths: dict[str, str]
    output_directory: Path

    @property
    def directory(self) -> Path:
        return self.output_directory / f"{self.dataset.label}-{self.scale_name}"

    @property
    def is_paper_scale(self) -> bool:
        return self.scale_name == "paper"

    @property
    def seeds(self) -> range:
        return range(self.scale.seed_count)

    @property
    def attack_columns(self) -> list[str]:
        return [column for column in self.study.columns if column not in NATURAL_SHIFT_TITLES]

    @property
    def source_job(self) -> TrainingJob:
        """Trains the model on which transfer examples are generated."""
        return self._make_surrogate_job(SOURCE_SEED, PLAIN_TRAINING)

    def iterate_jobs(self) -> Iterator[Job]:
        """Yield every job, each after its dependencies."""
        yield self.source_job
        if "prgf" in self.attack_columns:
            victims = [self.source_job, *(self.make_training_job(variant, 0) for variant in self.study.variants)]
            yield from {job.directory: job for job in map(self.make_prior_job, victims)}.values()
        for column in self.attack_columns:
            yield self.make_generation_job(column)
        for seed in self.seeds:
            for variant in self.study.variants:
                training_job = self.make_training_job(variant, seed)
                yield training_job
                yield from self.make_evaluation_jobs(training_job).values()

    def make_training_job(self, variant: StudyVariant, seed: int) -> TrainingJob:
        recipe = self.study.paper_recipe if self.is_paper_scale else "default"
        return self._make_job_for_spec(variant.model_spec, {"recipe": recipe, **variant.training_options, "seed": seed})

    def make_prior_job(self, victim_job: TrainingJob) -> TrainingJob:
        """Return the job that trains P-RGF's prior. Only a hardened network has gradients like a hardened victim's."""
        is_plain = victim_job.options["objective"] == "plain"
        return self._make_surrogate_job(PRIOR_SEED, PLAIN_TRAINING if is_plain else ADVERSARIAL_TRAINING)

    def make_generation_job(self, column: str) -> GenerationJob:
        source_job = self.source_job
        options = self._get_attack_options(column, source_job)
        directory = self._get_job_directory("examples", column, source_job.name, options)
        return GenerationJob(directory, source_job, self.dataset, options)

    def make_evaluation_jobs(self, training_job: TrainingJob) -> dict[tuple[str, str], EvaluationJob]:
        """Return the evaluations of one run, by column and protocol ("direct" or "transfer")."""
        jobs = {("verdict", "direct"): self._make_direct_job("verdict", training_job)}
        for column in self.attack_columns:
            jobs[column, "transfer"] = self._make_transfer_job(column, training_job)
            jobs[column, "direct"] = self._make_direct_job(column, training_job)
        for column in self.natural_shift_paths:
            if column in self.study.columns:
                jobs[column, "direct"] = self._make_natural_shift_job(column, training_job)
        return jobs

    def get_published_values(self, variant: StudyVariant) -> dict[str, float]:
        """Return the paper's values by column, for its dataset with the same class count, or else for its first."""
        columns = self.study.published_columns
        class_counts = [HUB_DATASET_STATS[name].num_classes for name in self.study.datasets]
        offset = 0
        if self.dataset.stats.num_classes in class_counts:
            offset = class_counts.index(self.dataset.stats.num_classes) * len(columns)
        return dict(zip(columns, variant.published_values[offset:], strict=False))

    def get_threat_model(self, column: str, training_job: TrainingJob) -> ThreatModel:
        if column in L2_ATTACKS:
            return L2(CIFAR_L2_EPS * training_job.image_size / CIFAR_IMAGE_SIZE)
        return self.threat

    def _make_direct_job(self, column: str, training_job: TrainingJob) -> EvaluationJob:
        options = self._get_attack_options(column, training_job)
        directory = self._get_job_directory(f"results/{training_job.name}", column, "", options)
        return EvaluationJob(directory, training_job, self.dataset.location, options)

    def _make_transfer_job(self, column: str, training_job: TrainingJob) -> EvaluationJob:
        generation_job = self.make_generation_job(column)
        prefix = f"{column}-transfer"
        directory = self._get_job_directory(f"results/{training_job.name}", prefix, generation_job.name, {})
        return EvaluationJob(directory, training_job, str(generation_job.directory), {}, generation_job)

    def _make_natural_shift_job(self, column: str, training_job: TrainingJob) -> EvaluationJob:
        path = self.natural_shift_paths[column]
        options = {"eps": 0}
        directory = self._get_job_directory(f"results/{training_job.name}", column, path, options)
        return EvaluationJob(directory, training_job, path, options)

    def _get_attack_options(self, column: str, training_job: TrainingJob) -> dict[str, Any]:
        options: dict[str, Any] = {"attacks": column, "limit": self.scale.image_limit, "prior": None}
        if column in QUERY_ATTACKS:
            options["attacks"] = f"{column}:queries={self.scale.query_budget}"
            if column in ("rgf", "prgf") and self.scale.query_budget < RGF.queries:
                options["attacks"] += f":step_size={self._get_rgf_step_size():.3g}"
        elif column in self.scale.attack_settings:
            options["attacks"] = f"{column}:{self.scale.attack_settings[column]}"
        if column in EXPENSIVE_ATTACKS:
            options["limit"] = self.scale.expensive_image_limit
        if column == "prgf":
            options["prior"] = self.make_prior_job(training_job)
        return options | self.get_threat_model(column, training_job).to_dict()

    def _get_rgf_step_size(self) -> float:
        """The default suits the default budget. Noisy steps travel as the square root of their number, so scale it."""
        return self.threat.eps * min(LINF_STEP_SIZE * math.sqrt(RGF.queries / self.scale.query_budget), 1)

    def _make_surrogate_job(self, seed: int, training_options: Mapping[str, Any]) -> TrainingJob:
        """The job is independent of the study's recipe, so all studies on a dataset share it."""
        options = dict(training_options)
        if self.is_paper_scale:
            options["epochs"] = PAPER_SURROGATE_EPOCHS
        return self._make_job_for_spec(SURROGATE_SPEC, options | {"seed": seed})

    def _make_job_for_spec(self, spec: ModelSpec, options: dict[str, Any]) -> TrainingJob:
        model_name, switches = spec.configs[self.scale_name]
        options = {**options, **self.scale.training_options, "eps": self.threat.eps}
        if options["objective"] == "plain":
            options["eps"] = 0
        if options["objective"] != "mixed":
            options.pop("attack", None)

        if self.is_paper_scale:
            image_size = spec.paper_image_size
        else:
            image_size = math.ceil(self.dataset.image_size / spec.size_multiple) * spec.size_multiple
            # The default recipe already disables these options, so omitting them gives equal runs equal hashes.
            options = {name: value for name, value in options.items() if value is not False}

        directory = self._get_job_directory("runs", model_name, image_size, switches, options)
        return TrainingJob(directory, model_name, image_size, dict(switches), self.dataset, options)

    def _get_job_directory(self, subdirectory: str, prefix: str, *settings: Any) -> Path:
        """The hash of `settings` must be stable across releases, or stored studies would run again."""
        serialized = json.dumps(settings, sort_keys=True, default=lambda job: job.name)
        settings_hash = hashlib.sha256(serialized.encode()).hexdigest()[:HASH_LENGTH]
        return self.directory / subdirectory / f"{prefix}-{settings_hash}"
