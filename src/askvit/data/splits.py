"""Resolves the DATA argument to its splits, and selects the one to train on or to score."""

import logging
from dataclasses import asdict, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from askvit.data import arrays, hub
from askvit.data.dataset import ImageSet
from askvit.data.few_shot import pool_disjoint_splits
from askvit.data.layouts import read_path
from askvit.data.reading import DataOptions, Reading, SplitLoader, Splits, UnlabelledSplitError
from askvit.data.split_names import ALL, SPLIT_NAMES
from askvit.errors import InputError, format_items, format_option, require_choice

logger = logging.getLogger(__name__)

HELD_OUT_DIVISOR = 5  # if the data has no test split, one image in this many is held out from training
NAMES = ("digits", *hub.DATASETS)
MAX_LOGGED_CLASSES = 100
MAX_NOTED_CLASSES = 20


def find_splits(data: Any, data_options: dict[str, str] | None = None) -> Splits:
    """Return a loader for each labelled split of `data`. Loading logs what was read, and adds it to the notes."""
    return _resolve_splits(data, data_options)[0]


def load_evaluation_split(data: Any, split: str | None = None, data_options: dict[str, str] | None = None) -> ImageSet:
    """Return `split` of `data`; by default the test split, else the validation split, else the only one."""
    splits, unlabelled_splits = _resolve_splits(data, data_options)
    name = split or _get_test_split(splits)
    if name is None and len(splits) > 1 and set(splits) != {"train", ALL}:
        raise InputError(
            f"{data} has no test or validation split. Select one of {format_items(splits, 30)} with "
            f"{format_option('split')}."
        )
    return splits[_resolve_split_name(name or next(iter(splits)), splits, unlabelled_splits)]()


def load_training_split(
    data: Any, split: str | None = None, data_options: dict[str, str] | None = None
) -> tuple[ImageSet, SplitLoader | None]:
    """Return the images to train on, and the loader of the test split if `data` has another split for that."""
    splits, unlabelled_splits = _resolve_splits(data, data_options)
    if split is None and len(splits) == 1 and "train" not in unlabelled_splits:
        split = next(iter(splits))
    if split is None and "train" not in splits | unlabelled_splits:
        raise InputError(
            f"{data} has no train split. Select one of {format_items(splits, 30)} with {format_option('split')}."
        )
    images = splits.pop(_resolve_split_name(split or "train", splits, unlabelled_splits))()
    test_split = _get_test_split(splits)
    return images, splits[test_split] if test_split else None


def resolve_data_path(data: Any) -> str | None:
    """Return the name or absolute path that finds `data` from any directory, or None for data in memory."""
    if not isinstance(data, str | PathLike):
        return None
    return str(data if _is_dataset_name(data) else Path(data).expanduser().resolve())


def _resolve_splits(data: Any, data_options: dict[str, str] | None) -> tuple[Splits, dict[str, InputError]]:
    """Return the loaders of the labelled splits, and the error of each split that has no labels."""
    if isinstance(data, ImageSet):
        return {ALL: lambda: data}, {}
    options = DataOptions(**data_options or {})
    is_stored = isinstance(data, str | PathLike)
    unlabelled_splits: dict[str, InputError] = {}
    if _is_dataset_name(data):
        reading = Reading("scikit-learn", {ALL: arrays.load_digits}) if data == "digits" else hub.read(data, options)
    elif is_stored:
        path = Path(data).expanduser()
        if not path.exists():
            raise InputError(
                f"No data at {path}. Pass a directory, a table, a parquet or npz file, or a name: "
                f"{format_items(NAMES)}."
            )
        reading, unlabelled_splits = _remove_unlabelled_splits(read_path(path, options))
        reading = replace(reading, splits=pool_disjoint_splits(str(path), reading.splits))
    else:
        reading = Reading("in memory", {ALL: _get_memory_loader(data)})

    for name, value in asdict(options).items():
        is_applicable = reading.has_columns if name.endswith("_column") else is_stored and not _is_dataset_name(data)
        if value and not is_applicable:
            raise InputError(
                f"{format_option(name, value)} does not apply to this data, whose layout is: {reading.description}."
            )
    return {split: partial(_load_split, reading, split, is_stored) for split in reading.splits}, unlabelled_splits


def _get_memory_loader(data: Any) -> SplitLoader:
    if isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape"):
        return partial(arrays.from_arrays, "the given arrays", *data)
    if hasattr(data, "__getitem__") and not isinstance(data, IterableDataset | dict) and not hasattr(data, "shape"):
        return partial(arrays.load_dataset, data)
    if isinstance(data, DataLoader):
        return partial(arrays.load_batches, data)
    if isinstance(data, IterableDataset):
        return partial(arrays.load_batches, DataLoader(data, batch_size=256))
    raise InputError(f"Data must be a path, (images, labels), a Dataset or a DataLoader, not a {type(data).__name__}.")


def _remove_unlabelled_splits(reading: Reading) -> tuple[Reading, dict[str, InputError]]:
    """Return `reading` without its unlabelled splits, and their errors. The train split is loaded only on use."""
    splits: Splits = {name: cache(load) for name, load in reading.splits.items()}
    errors: dict[str, InputError] = {}
    for name, load in splits.items():
        if name == "train" or len(splits) == 1:
            continue
        try:
            load()
        except UnlabelledSplitError as error:
            errors[name] = error
        except InputError as error:
            logger.debug("The %s split cannot be read, which stops only jobs that use it: %s", name, error)
    if len(errors) == len(splits):
        raise next(iter(errors.values()))
    notes = [f"The {name} split has no labels, and is not used." for name in errors]
    labelled_splits = {name: load for name, load in splits.items() if name not in errors}
    return replace(reading, splits=labelled_splits, notes=(*reading.notes, *notes)), errors


def _load_split(reading: Reading, split: str, is_stored: bool) -> ImageSet:
    data = reading.splits[split]()
    logger.info("%s", _summarize_split(data, reading, split, MAX_LOGGED_CLASSES))
    if not is_stored:
        return data
    return replace(data, notes=(*data.notes, _summarize_split(data, reading, split, MAX_NOTED_CLASSES)))


def _summarize_split(data: ImageSet, reading: Reading, split: str, max_classes: int) -> str:
    """Return the layout, the splits, and the image count of each class, or of ten if there are over `max_classes`."""
    counts = {label: count for label, count in enumerate(data.labels.bincount().tolist()) if count}
    classes = [
        f"{data.class_names[label] if data.class_names else label} ({count:,})" for label, count in counts.items()
    ]
    class_summary = format_items(classes, max_classes)
    if len(classes) > max_classes:
        class_summary = (
            f"{format_items(classes, 10)}, each with {min(counts.values()):,} to {max(counts.values()):,} images"
        )
    sentences = [f"Read {len(data):,} images from {data.title}.", f"Layout: {reading.description}."]
    if list(reading.splits) != [ALL]:
        sentences.append(f"Split: {split}, of {format_items(reading.splits, 10)}.")
    sentences.append(f"{len(classes):,} {'class' if len(classes) == 1 else 'classes'}: {class_summary}.")
    return " ".join([*sentences, *reading.notes])


def _is_dataset_name(data: Any) -> bool:
    """Return whether `data` names a built-in data set. An existing path takes precedence."""
    return isinstance(data, str) and data in NAMES and not Path(data).exists()


def _resolve_split_name(split: str, splits: Splits, unlabelled_splits: dict[str, InputError]) -> str:
    name = split if split in splits else SPLIT_NAMES.get(split.lower(), split)
    if name in unlabelled_splits:
        raise InputError(
            f"{unlabelled_splits[name]} Select one of {format_items(splits)} with {format_option('split')}."
        )
    if len(splits) == 1 and (name == ALL or (name == "train" and ALL in splits)):
        return next(iter(splits))
    require_choice("split", name, splits)
    return name


def _get_test_split(splits: Splits) -> str | None:
    return next((name for name in ("test", "validation") if name in splits), None)
