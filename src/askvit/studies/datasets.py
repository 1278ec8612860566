"""The datasets that a study runs on."""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from askvit.data.splits import HELD_OUT_DIVISOR, load_evaluation_split, load_training_split, resolve_data_path
from askvit.errors import InputError, format_option
from askvit.pipeline.class_mapping import map_labels, select_shared_classes
from askvit.runtime.pixels import hash_dataset
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.storage.serialization import make_directory, open_record, write_record
from askvit.threat_models.lp import Linf, LpThreatModel

MAX_NATIVE_IMAGE_SIZE = 84  # below the paper scale
CIFAR_IMAGE_SIZE = 32
DATASET_HASH_FILE = "data.json"


@dataclass(frozen=True)
class DatasetStats:
    native_image_size: int
    num_classes: int
    training_image_count: int
    test_image_count: int


# Hard-coded, so that planning needs no download.
HUB_DATASET_STATS = {
    "cifar10": DatasetStats(32, 10, 50_000, 10_000),
    "cifar100": DatasetStats(32, 100, 50_000, 10_000),
    "mini-imagenet": DatasetStats(84, 100, 50_000, 5_000),
}
# The hub's mini-ImageNet has photos of varying size. The papers start from 84 px and upsample from there.
HUB_DATASET_VARIANTS = {"mini-imagenet": "mini-imagenet-84"}


@dataclass(frozen=True)
class StudyDataset:
    location: str  # a dataset name or a path
    stats: DatasetStats
    requested_image_size: int | None = None

    @property
    def image_size(self) -> int:
        return self.requested_image_size or self.stats.native_image_size

    @property
    def label(self) -> str:
        """The dataset's name in directory names and tables."""
        names_by_variant = {variant: name for name, variant in HUB_DATASET_VARIANTS.items()}
        name = names_by_variant.get(self.location, Path(self.location).name)
        label = re.sub(r"[^\w.-]+", "-", name)
        if self.image_size != self.stats.native_image_size:
            label += f"-{self.image_size}px"
        return label

    @property
    def default_threat_model(self) -> LpThreatModel:
        """CIFAR's standard epsilon for images of up to its size, and ImageNet's for larger images."""
        if self.stats.native_image_size <= CIFAR_IMAGE_SIZE:
            return Linf(8 / 255)
        return Linf(4 / 255)


def describe_dataset(data: str, image_size: int | None) -> StudyDataset:
    """Return the description of `data`, a dataset name or a path. A hub dataset is not downloaded."""
    location = str(resolve_data_path(data))
    if location in HUB_DATASET_STATS:
        return StudyDataset(HUB_DATASET_VARIANTS.get(location, location), HUB_DATASET_STATS[location], image_size)

    training_set, load_test_set = load_training_split(location)
    median_short_edge = int(median(min(shape[1:]) for shape in training_set.sample_shapes()))
    native_image_size = min(median_short_edge, MAX_NATIVE_IMAGE_SIZE)
    training_image_count = len(training_set)
    if load_test_set:
        test_image_count = len(load_test_set())
    else:
        test_image_count = len(training_set) // HELD_OUT_DIVISOR
        training_image_count -= test_image_count
    stats = DatasetStats(native_image_size, training_set.num_classes, training_image_count, test_image_count)
    return StudyDataset(location, stats, image_size)


def require_shared_classes(dataset: StudyDataset, natural_shift_path: str) -> None:
    """Fail before any training if ImageNet-A or ImageNet-R has no class in common with `dataset`."""
    training_set, _ = load_training_split(dataset.location)
    shared_set = select_shared_classes(load_evaluation_split(natural_shift_path), training_set.class_names)
    map_labels(shared_set, training_set.class_names, training_set.num_classes)


def validate_directory(directory: Path, dataset: StudyDataset) -> None:
    """Bind `directory` to the content of `dataset`, since jobs are reused by their settings alone.

    Raises:
        InputError: If `directory` is already bound to different images or labels.
    """
    hashes = _hash_splits(dataset)
    hash_path = make_directory(directory) / DATASET_HASH_FILE
    if hash_path.exists():
        with open_record(hash_path) as record:
            if record["digests"] != hashes:
                raise InputError(
                    f"{directory} contains runs on different images than those in {dataset.location}. "
                    f"Set {format_option('out')} to another directory."
                )
    write_record(hash_path, {"digests": hashes})


def _hash_splits(dataset: StudyDataset) -> list[str]:
    training_set, load_test_set = load_training_split(dataset.location)
    splits = [training_set]
    if load_test_set:
        splits.append(load_test_set())
    channel_count = max(shape[0] for shape in training_set.sample_shapes())
    preprocessing = PreprocessConfig((channel_count, dataset.image_size, dataset.image_size), allow_draft=False)
    return [hash_dataset(split.scan(preprocessing).digests, split.labels) for split in splits if split]
