"""Collects a finished study's runs and results into the record that docs/formats.md describes."""

from typing import Any

from askvit import __version__
from askvit.data.examples import read_examples
from askvit.models import load
from askvit.storage.serialization import RESULT_FILE, open_record
from askvit.studies.declaration import ATTACK_TITLES, NATURAL_SHIFT_TITLES, StudyVariant
from askvit.studies.jobs import TrainingJob
from askvit.studies.plan import Plan


def summarize_study(plan: Plan) -> dict[str, Any]:
    """Return the study's record, except for its "figures". Every job of `plan` must be done."""
    return {
        "askvit_version": __version__,
        "study": plan.study.name,
        "title": plan.study.title,
        "data": plan.dataset.label,
        "scale": plan.scale_name,
        "seeds": plan.scale.seed_count,
        "threat": str(plan.threat),
        "source": _describe_model(plan.source_job),
        "source_run": plan.source_job.name,
        "columns": [_summarize_column(plan, column) for column in plan.study.columns],
        "rows": [_summarize_variant(plan, variant) for variant in plan.study.variants],
    }


def _describe_model(job: TrainingJob) -> str:
    if not job.switches:
        return job.model_name
    switches = ", ".join(f"{name}={value}" for name, value in job.switches.items())
    return f"{job.model_name} with {switches}"


def _summarize_column(plan: Plan, column: str) -> dict[str, Any]:
    if column in NATURAL_SHIFT_TITLES:
        return {"name": column, "title": NATURAL_SHIFT_TITLES[column], "attack": None}
    generation_job = plan.make_generation_job(column)
    return {
        "name": column,
        "title": ATTACK_TITLES[column],
        "images": len(read_examples(generation_job.directory).clean),
        "attack": generation_job.options["attacks"],
        "threat": str(plan.get_threat_model(column, plan.source_job)),
    }


def _summarize_variant(plan: Plan, variant: StudyVariant) -> dict[str, Any]:
    training_jobs = [plan.make_training_job(variant, seed) for seed in plan.seeds]
    values_by_metric: dict[str, list[float | None]] = {}  # one value for each seed
    warnings: set[str] = set()
    for training_job in training_jobs:
        for (column, protocol), evaluation_job in plan.make_evaluation_jobs(training_job).items():
            with open_record(evaluation_job.directory / RESULT_FILE) as result:
                for metric, value in _extract_metrics(column, protocol, result).items():
                    values_by_metric.setdefault(metric, []).append(value)
                if column == "verdict":
                    image_count = result["images"]
                    warnings.update(result["warnings"])

    first_job = training_jobs[0]
    return {
        "label": variant.label,
        "against": variant.baseline if variant.baseline != variant.label else None,
        "model": first_job.model_name,
        "switches": first_job.switches,
        "side": first_job.image_size,
        "training": {name: value for name, value in first_job.options.items() if name != "seed"},
        "runs": [job.name for job in training_jobs],
        "parameters": sum(parameter.numel() for parameter in load(first_job.directory).parameters()),
        "images": image_count,
        "values": values_by_metric,
        "printed": plan.get_published_values(variant),
        "warnings": sorted(warnings),
    }


def _extract_metrics(column: str, protocol: str, result: dict[str, Any]) -> dict[str, float | None]:
    if column in NATURAL_SHIFT_TITLES:
        return {column: result["clean_accuracy"]}
    if column == "verdict":
        return {"clean": result["clean_accuracy"], "verdict": result["robust_accuracy"]}
    if protocol == "transfer":
        return {f"{column} transfer": result["transfer_accuracy"]}
    metrics = {f"{column} direct": result["robust_accuracy"]}
    if any(attack["distance"] for attack in result["per_image"]["attacks"]):
        metrics[f"{column} distance"] = result["attacks"][0]["median_distance"]
    return metrics
