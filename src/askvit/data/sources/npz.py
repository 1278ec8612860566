"""NumPy archives: one file for each split, or one file with all splits."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from askvit.data.arrays import check_unpacked_size, from_arrays
from askvit.data.columns import SPLIT_COLUMNS, read_split_column
from askvit.data.dataset import ImageSet
from askvit.data.inventory import Directory
from askvit.data.reading import DataOptions, Reading, Splits
from askvit.data.sources.containers import find_container_files, read_one_file_per_split
from askvit.data.split_names import ALL, infer_split, is_split_name, split_words
from askvit.errors import InputError, format_items

_ARRAY_KINDS = {"images": "images", "x": "images", "labels": "labels", "y": "labels"}


def read(root: Directory, options: DataOptions) -> Reading | None:
    files = find_container_files(root, lambda file: file.suffix.lower() == ".npz" and is_split_name(file.stem))
    return read_one_file_per_split("npz files", files, _load_whole_file)


def read_file(path: Path, options: DataOptions) -> Reading:
    """Read `images` and `labels`, with an optional array `split`, or pairs such as `x_train` and `y_train`."""
    with _open_archive(path) as archive:
        keys = list(archive.files)
        columns = {key: archive[key].astype(str).ravel().tolist() for key in keys if key.lower() in SPLIT_COLUMNS}
    keys_by_split: dict[str, dict[str, str]] = {}
    for key in keys:
        split = infer_split(key) or ALL
        words = [word for word in split_words(key) if not infer_split(word)]
        if len(words) == 1 and words[0] in _ARRAY_KINDS and (split != ALL or key.lower() in ("images", "labels")):
            keys_by_split.setdefault(split, {})[_ARRAY_KINDS[words[0]]] = key
    keys_by_split = {split: pair for split, pair in keys_by_split.items() if len(pair) == 2}
    if not keys_by_split:
        raise InputError(f"{path} must hold the arrays 'images' and 'labels', but holds: {format_items(keys)}.")
    if len(keys_by_split) > 1 and "train" not in keys_by_split and ALL in keys_by_split:
        keys_by_split["train"] = keys_by_split.pop(ALL)

    splits: Splits = {}
    split_column = read_split_column(columns, options.split_column, path)
    if split_column and ALL in keys_by_split:
        row_splits = np.array(split_column[1])
        for split in dict.fromkeys(split_column[1]):
            splits[split] = partial(_load_arrays, path, split, keys_by_split[ALL], row_splits == split)
    else:
        splits = {split: partial(_load_arrays, path, split, pair) for split, pair in keys_by_split.items()}
    return Reading("npz file", splits, [path], has_columns=bool(columns))


def _load_whole_file(path: Path) -> ImageSet:
    splits = read_file(path, DataOptions()).splits
    if len(splits) > 1:
        raise InputError(f"{path} contains the splits {format_items(splits)}. Pass the file itself as the data.")
    return next(iter(splits.values()))()


def _load_arrays(path: Path, split: str, keys: dict[str, str], mask: np.ndarray | None = None) -> ImageSet:
    with _open_archive(path) as archive:
        images = archive[keys["images"]]
        labels = archive[keys["labels"]]
        name_keys = [key for key in archive.files if key.lower() == "class_names"]
        class_names = archive[name_keys[0]].astype(str).tolist() if name_keys else None
    if mask is not None:
        if not len(mask) == len(images) == len(labels):
            raise InputError(f"{path} has {len(images):,} images, {len(labels):,} labels and {len(mask):,} splits.")
        images = images[mask]
        labels = labels[mask]
    return from_arrays(str(path) if split == ALL else f"{path} ({split} split)", images, labels, class_names)


@contextmanager
def _open_archive(path: Path) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            check_unpacked_size(path, sum(member.file_size for member in archive.zip.infolist()))
            yield archive
    except InputError:
        raise
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole npz file of plain arrays. Save it again with numpy.savez.") from error
