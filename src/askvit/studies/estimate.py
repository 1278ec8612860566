"""Estimates a study's running time: the passes that its jobs need, times each network's measured time per pass."""

import time
from functools import cache
from pathlib import Path
from typing import Any

import torch

from askvit.attacks import losses
from askvit.attacks.registry import resolve_attacks
from askvit.classifiers.wrapping import wrap_classifier
from askvit.models import create_model
from askvit.options import TrainOptions
from askvit.report.tables import Table
from askvit.runtime.device import resolve_device
from askvit.runtime.precision import has_native_bf16
from askvit.runtime.rng import fork_seeded_rng
from askvit.storage.serialization import StrPath
from askvit.studies.jobs import EvaluationJob, GenerationJob, Job, TrainingJob
from askvit.studies.plan import Plan
from askvit.studies.request import DataLocations, Names, collect_jobs, make_plans
from askvit.training.methods.base import make_method
from askvit.training.recipes import resolve_recipe

# Costs per image. The unit is one gradient pass: a forward pass and a backward pass to the input.
FORWARD_COST = 0.5
TRAIN_STEP_COST = 1.5
TYPICAL_ATTACK_COSTS = {
    "verdict": 30,
    "deepfool": 25,  # about five steps, each with backward passes for nine target classes
}
MEAN_BUDGET_FRACTION = 0.5  # of their budget, that C&W and the query attacks spend on an average image

MIN_TIMING_SECONDS = 0.3
MAX_TIMING_BATCH_SIZE = 128
SECONDS_PER_UNIT = {"days": 86400, "h": 3600, "min": 60}
HEADER = ("Row", "Data", "Run", "Objective", "Seed", "Jobs left", "Time")


def estimate_studies(names: Names, data: DataLocations, *, out: StrPath, **options: Any) -> Table:
    """Return a table with a row for each training run: its pending jobs and their estimated time."""
    plans = make_plans(names, data, out=out, **options)
    device = options.get("device")
    labels = _get_variant_labels(plans)
    rows = []
    total_seconds = 0.0
    for training_job, *dependent_jobs in _group_jobs_by_run(collect_jobs(plans)):
        assert isinstance(training_job, TrainingJob)
        jobs = [training_job, *dependent_jobs]
        pending_jobs = [job for job in jobs if not job.is_done()]
        seconds = sum(_estimate_job_cost(job) * _get_pass_seconds(training_job, device) for job in pending_jobs)
        total_seconds += seconds
        rows.append(
            [
                labels.get(training_job.directory, "Source or prior"),
                training_job.dataset.label,
                training_job.name,
                training_job.options["objective"],
                str(training_job.options["seed"]),
                f"{len(pending_jobs)} of {len(jobs)}",
                _format_duration(seconds),
            ]
        )
    note = (
        f"About {_format_duration(total_seconds)} in all with one worker, from a timed gradient pass of each network "
        f"on {resolve_device(device)}. This excludes reading images and starting each job."
    )
    return Table(list(HEADER), rows, note)


def _get_variant_labels(plans: list[Plan]) -> dict[Path, str]:
    """Return the variants' labels by run directory."""
    labels = {}
    for plan in plans:
        for variant in plan.study.variants:
            for seed in plan.seeds:
                labels[plan.make_training_job(variant, seed).directory] = variant.label
    return labels


def _group_jobs_by_run(jobs: list[Job]) -> list[list[Job]]:
    """Return a list for each run: its training job, and then the jobs that use its model."""
    groups: dict[Path, list[Job]] = {}
    for job in jobs:
        training_job = job.dependencies[0] if job.dependencies else job
        groups.setdefault(training_job.directory, []).append(job)
    return list(groups.values())


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:,.0f} s"


def _estimate_job_cost(job: Job) -> float:
    """Return the number of single-image gradient passes that `job` is equivalent to."""
    if isinstance(job, TrainingJob):
        return _estimate_training_cost(job)
    assert isinstance(job, GenerationJob | EvaluationJob)
    limit = job.options.get("limit")
    if isinstance(job, EvaluationJob) and job.generation_job:
        limit = job.generation_job.options["limit"]
    test_image_count = job.training_job.dataset.stats.test_image_count
    image_count = min(limit or test_image_count, test_image_count)
    return image_count * (FORWARD_COST + _estimate_attack_cost(job.options.get("attacks")))


def _estimate_training_cost(job: TrainingJob) -> float:
    recipe = resolve_recipe(TrainOptions(**job.options))
    if recipe.objective == "mixed":
        attack_cost = recipe.adversarial_share * _estimate_attack_cost(recipe.attack)
    else:
        attack_cost = recipe.attack_steps or make_method(recipe).default_attack_steps
    sample_count = (recipe.epochs or 0) * job.dataset.stats.training_image_count
    return sample_count * (TRAIN_STEP_COST + attack_cost)


def _estimate_attack_cost(attack_spec: str | None) -> float:
    """Return the cost per image. Without `attack_spec`, that is the forward pass on a stored example."""
    if not attack_spec:
        return FORWARD_COST
    attack = resolve_attacks(attack_spec)[0]
    settings = attack.get_settings()
    if "queries" in settings:
        return MEAN_BUDGET_FRACTION * FORWARD_COST * settings["queries"]
    if "rounds" in settings:
        return MEAN_BUDGET_FRACTION * settings["rounds"] * settings["steps"]
    return TYPICAL_ATTACK_COSTS.get(attack.name) or settings["steps"]


def _get_pass_seconds(job: TrainingJob, device: str | None) -> float:
    switches = job.sized_switches | {"num_classes": job.dataset.stats.num_classes}
    return _measure_pass_seconds(job.model_name, job.image_size, tuple(sorted(switches.items())), device)


@cache
def _measure_pass_seconds(
    model_name: str, image_size: int, switches: tuple[tuple[str, object], ...], device: str | None
) -> float:
    """Return the seconds per image of the fastest of several gradient passes."""
    with fork_seeded_rng(0, torch.device("cpu")):
        network = create_model(model_name, **dict(switches)).to(resolve_device(device))
        sample = torch.rand(1, 3, image_size, image_size)
    with wrap_classifier(network, sample) as reference_model:
        batch_size = min(reference_model.batch_size, MAX_TIMING_BATCH_SIZE)
        images = reference_model.to_device(sample).expand(batch_size, -1, -1, -1)
        labels = images.new_zeros(batch_size, dtype=torch.long)
        search_model = reference_model.optimize_for_attack(images[:1], has_native_bf16(reference_model.device))
        durations: list[float] = []
        while sum(durations[1:]) < MIN_TIMING_SECONDS:  # the first pass is a warm-up
            start_time = time.perf_counter()
            gradients = search_model.compute_gradient(images, losses.log_odds_loss, labels)[1]
            gradients.sum().item()  # synchronizes with the device
            durations.append(time.perf_counter() - start_time)
    return min(durations) / batch_size
