"""Turns the arguments of `askvit.study` into a plan for each study and dataset."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from askvit.errors import InputError, format_option, require_choice
from askvit.options import StudyOptions
from askvit.runtime.device import resolve_device
from askvit.storage.serialization import StrPath
from askvit.studies import STUDIES
from askvit.studies.datasets import StudyDataset, describe_dataset
from askvit.studies.declaration import NATURAL_SHIFT_TITLES, Study
from askvit.studies.jobs import Job
from askvit.studies.plan import Plan
from askvit.studies.scales import SCALES, Scale
from askvit.threat_models.registry import make_threat_model

type Names = str | Sequence[str]
type DataLocations = StrPath | Sequence[StrPath] | None

EPS_TOLERANCE = 1e-6  # in 8-bit levels


def make_plans(names: Names, data: DataLocations = None, *, out: StrPath, **options: Any) -> list[Plan]:
    """Validate the arguments of `askvit.study` and return its plans, without writing anything."""
    settings = StudyOptions(**options)
    studies = _resolve_studies(names)
    if settings.rows:
        studies = _select_variants(studies, settings.rows)
    scale = _resolve_scale(settings)
    resolve_device(settings.device)
    if make_threat_model(settings.eps).eps * 255 < 1 - EPS_TOLERANCE:
        raise InputError(
            f"{format_option('eps', settings.eps)} is below 1/255, the minimum for a study, which stores its "
            "adversarial examples as 8-bit files."
        )

    output_directory = Path(out).expanduser()
    natural_shift_paths = _resolve_natural_shift_paths(settings)
    requests = [(study, location) for study in studies for location in _get_locations(study, data, settings.scale)]
    datasets = _describe_datasets({location for _, location in requests}, settings.image_size)
    plans = []
    for study, location in requests:
        dataset = datasets[location]
        threat = make_threat_model(settings.eps, default=dataset.default_threat_model)
        plans.append(Plan(study, dataset, settings.scale, scale, threat, natural_shift_paths, output_directory))
    return plans


def collect_jobs(plans: Sequence[Plan]) -> list[Job]:
    """Return the distinct jobs of `plans`, each after its dependencies."""
    jobs_by_directory = {job.directory: job for plan in plans for job in plan.iterate_jobs()}
    return list(jobs_by_directory.values())


def _resolve_studies(names: Names) -> list[Study]:
    if isinstance(names, str):
        names = names.split(",")
    names = [name.strip().lower() for name in names]
    for name in names or [""]:
        require_choice("study", name, [*STUDIES, "all"])
    return [study for name, study in STUDIES.items() if name in names or "all" in names]


def _select_variants(studies: list[Study], rows: Names) -> list[Study]:
    """Return `studies` reduced to the variants that `rows` selects. A study with none is dropped."""
    if isinstance(rows, str):
        rows = [rows]
    selectors = {row.strip().lower() for row in rows}
    valid_selectors = {selector for study in studies for variant in study.variants for selector in variant.selectors}
    for selector in selectors:
        require_choice("row", selector, sorted(valid_selectors))
    reduced_studies = [study.select_variants(selectors) for study in studies]
    return [study for study in reduced_studies if study.variants]


def _resolve_scale(settings: StudyOptions) -> Scale:
    """Return the scale named in `settings`, with the overrides in `settings`."""
    require_choice("scale", settings.scale, SCALES)
    scale = SCALES[settings.scale]
    training_options = dict(scale.training_options)
    if settings.epochs:
        training_options["epochs"] = float(settings.epochs)  # 6 and 6.0 must have the same hash
    if settings.batch_size:
        training_options["batch_size"] = settings.batch_size
    expensive_limits = [limit for limit in (settings.limit, scale.expensive_image_limit) if limit]
    return replace(
        scale,
        seed_count=settings.seeds or scale.seed_count,
        training_options=training_options,
        image_limit=settings.limit or scale.image_limit,
        expensive_image_limit=min(expensive_limits, default=None),
    )


def _resolve_natural_shift_paths(settings: StudyOptions) -> dict[str, str]:
    paths = {}
    for column in NATURAL_SHIFT_TITLES:
        if path := getattr(settings, column):
            paths[column] = str(Path(path).expanduser().resolve())
    return paths


def _get_locations(study: Study, data: DataLocations, scale_name: str) -> list[str]:
    """Return the datasets to run `study` on: `data`, or else the study's own, or else the scale's."""
    if isinstance(data, str | PathLike):
        return [str(data)]
    if data:
        return [str(location) for location in data]
    if study.datasets and scale_name != "smoke":
        return list(study.datasets)
    return [SCALES[scale_name].dataset]


def _describe_datasets(locations: set[str], image_size: int | None) -> dict[str, StudyDataset]:
    datasets = {}
    locations_by_label: dict[str, str] = {}
    for location in sorted(locations):
        dataset = describe_dataset(location, image_size)
        if dataset.label in locations_by_label:
            raise InputError(
                f"The datasets {locations_by_label[dataset.label]} and {location} have the same name, "
                f"{dataset.label}, and would share an output directory. Rename one."
            )
        locations_by_label[dataset.label] = location
        datasets[location] = dataset
    return datasets
