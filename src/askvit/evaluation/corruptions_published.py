"""Evaluation on a published corruption set, whose images are read and not generated."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from askvit.attacks import Attack, Verdict
from askvit.classifiers import wordnet
from askvit.data.dataset import CHUNK_VALUES, MIN_PARALLEL_CHUNKS
from askvit.data.sources.corruption_files import find_corruption_files
from askvit.data.sources.corruption_sets import CorruptionSet, load_corruption_set
from askvit.data.workers import parallel_map
from askvit.errors import InputError, format_items, format_option
from askvit.options import AttackOptions
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.threat_models.corruptions.catalog import LARGE_SIZE, MAX_SEVERITY
from askvit.threat_models.corruptions.threat_model import Condition, Corruptions
from askvit.threat_models.registry import NOMINAL_SHAPE, make_threat_models

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StoredCorruptions(Corruptions):
    """The threat model of one shard of a published set. An image's seed is its row in the set."""

    corruption_set: CorruptionSet
    preprocessing: PreprocessConfig
    rows: Tensor

    def get_conditions(self) -> list[Condition]:
        return list(self.corruption_set.sources)

    def sample_seeds(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return self.rows.to(clean.device)

    def render_condition(self, condition: Condition, seeds: Tensor, clean: Tensor) -> Tensor:
        return _convert_pixels(self._read_pixels(condition, seeds.cpu()), clean)

    def render_conditions(self, seeds: Tensor, clean: Tensor) -> Iterator[Tensor]:
        """Worker processes decode the next conditions while the model classifies one."""
        conditions = self.get_conditions()
        rows = seeds.cpu()
        value_count = len(conditions) * clean.numel()
        use_workers = self.corruption_set.images.source.encoded and value_count > MIN_PARALLEL_CHUNKS * CHUNK_VALUES
        for pixels in parallel_map(partial(self._read_pixels, rows=rows), conditions, use_workers):
            yield _convert_pixels(pixels, clean)

    def _read_pixels(self, condition: Condition, rows: Tensor) -> Tensor:
        return self.corruption_set.get_images(condition, rows).read(self.preprocessing)


def open_corruption_set(
    data: Any, options: AttackOptions, attacks: list[Attack]
) -> tuple[CorruptionSet | None, AttackOptions]:
    """Return the published set at `data` and `options` with its threat model, or else None and `options`.

    With another threat model it returns None, and reading `data` as an ordinary data set then raises the error.

    Raises:
        InputError: If the set is corrupt or has none of the requested conditions, or an attack is not the verdict.
    """
    if not isinstance(data, str | PathLike) or options.get_data_options():
        return None, options
    files = find_corruption_files(Path(data).expanduser())
    has_threat = options.threat is not None or options.norm is not None
    if files is None or (files.is_severity_directory and not has_threat):
        return None, options
    threat_spec = options.threat if has_threat else Corruptions.norm
    threat_models = make_threat_models(options.eps, options.norm, threat=threat_spec)
    threat = threat_models[-1]
    if not isinstance(threat, Corruptions):
        return None, options

    if any(attack != Verdict() for attack in attacks):
        raise InputError(
            f"{data} holds finished corrupted images. Remove {format_option('attacks')}, "
            f"{format_option('transfer_from')} and {format_option('target')}."
        )
    threat.validate(NOMINAL_SHAPE)
    conditions = [condition for condition in threat.get_conditions() if condition in files.paths]
    if not conditions or conditions[0].severity > threat_models[0].eps:
        raise InputError(
            f"{data} has no images for {threat_models[0]}. It has no clean images, and only: "
            f"{describe_conditions(list(files.paths))}."
        )
    corruption_set = load_corruption_set(files, conditions, options.skip_unreadable)
    images = corruption_set.images
    summary = (
        f"Read {len(images):,} images of {len(images.labels.unique()):,} classes from {images.title}, under each of "
        f"{len(conditions)} combinations of corruption and severity. Layout: {files.description}."
    )
    logger.info("%s", summary)
    corruption_set = replace(corruption_set, images=replace(images, notes=(*images.notes, summary)))
    return corruption_set, replace(options, threat=threat_spec)


def has_alexnet_baseline(corruption_set: CorruptionSet, output_count: int) -> bool:
    """Return whether the set is ImageNet-C, unlike the 64 px Tiny ImageNet-C, and all 1,000 classes compete."""
    images = corruption_set.images
    imagenet_ids = wordnet.get_imagenet_classes().keys()
    if not images.class_names or not set(images.class_names) <= imagenet_ids or output_count < len(imagenet_ids):
        return False
    return min(images[:1].sample_shapes()[0][1:]) >= LARGE_SIZE


def describe_conditions(conditions: list[Condition]) -> str:
    """Return text such as "fog, snow (severity 4, 5)". A corruption that has all severities is only named."""
    severities_by_name: dict[str, list[str]] = {}
    for name, severity in conditions:
        severities_by_name.setdefault(name, []).append(str(severity))
    descriptions = [
        name if len(severities) == MAX_SEVERITY else f"{name} (severity {', '.join(severities)})"
        for name, severities in severities_by_name.items()
    ]
    return format_items(descriptions, len(descriptions))


def _convert_pixels(pixels: Tensor, clean: Tensor) -> Tensor:
    return to_float(pixels.to(clean.device)).to(clean.dtype)
