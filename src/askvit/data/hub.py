"""The named data sets, from the Hugging Face hub."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub

from askvit.data.dataset import ImageSet
from askvit.data.reading import DataOptions, Reading, Splits
from askvit.data.resizing import ResizedSource
from askvit.data.sources.parquet_files import load_parquet
from askvit.errors import InputError, format_option, get_first_line
from askvit.runtime.preprocess_config import PreprocessConfig


@dataclass(frozen=True)
class HubDataset:
    repository: str
    splits: tuple[str, ...]
    image_size: int | None = None  # if set, images are resized and center-cropped to it as they are read


DATASETS = {
    "cifar10": HubDataset("uoft-cs/cifar10", ("train", "test")),
    "cifar100": HubDataset("uoft-cs/cifar100", ("train", "test")),
    "mini-imagenet": HubDataset("timm/mini-imagenet", ("train", "validation", "test")),
    "mini-imagenet-84": HubDataset("timm/mini-imagenet", ("train", "validation", "test"), image_size=84),
}


def read(name: str, options: DataOptions) -> Reading:
    splits: Splits = {split: partial(download_split, name, split, options) for split in DATASETS[name].splits}
    return Reading(f"parquet files of {DATASETS[name].repository}", splits, has_columns=True)


def download_split(name: str, split: str, options: DataOptions) -> ImageSet:
    """Return `split` of the data set `name`. The hub's client shows progress, and serves its cache when offline."""
    dataset = DATASETS[name]
    pattern = f"*/{split}-*.parquet"
    try:
        root = huggingface_hub.snapshot_download(dataset.repository, repo_type="dataset", allow_patterns=pattern)
        shards = sorted(Path(root).glob(pattern))
        if not shards or len(shards) != int(re.findall(r"-of-(\d+)", shards[0].name)[0]):
            raise FileNotFoundError("the cache holds only a part of it")
    except Exception as error:  # the hub and its HTTP client each raise their own
        raise InputError(
            f"Cannot download {name} from {dataset.repository}: {get_first_line(error).rstrip('.')}. If you have a "
            f"copy, in any layout, pass its directory as {format_option('data')}."
        ) from error
    data = load_parquet(f"{name} ({split} split)", shards, options)
    if dataset.image_size is None:
        return data
    return replace(
        data, source=ResizedSource(data.source, PreprocessConfig((3, dataset.image_size, dataset.image_size)))
    )
