"""Opens a published corruption set, whose images are read only when they are scored."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from askvit.data.arrays import as_images, build_image_set
from askvit.data.dataset import ImageSet, Source, make_named_image_set
from askvit.data.decoding import ImageDecodeError, decode_image
from askvit.data.inventory import scan_directory
from askvit.data.sources.corruption_files import EXTRA_NAMES, LABELS_FILE, CorruptionFiles
from askvit.errors import InputError, format_items, format_option, get_first_line
from askvit.threat_models.corruptions.catalog import MAX_SEVERITY
from askvit.threat_models.corruptions.threat_model import Condition

_LEAST_DESTRUCTIVE_NAMES = ("pixelate", "jpeg_compression")  # copies of training images are recognized under these


@dataclass(frozen=True)
class ArraySource:
    """A `Source` that reads its rows from a memory-mapped array."""

    array: np.ndarray
    path: Path
    encoded = False

    def read(self, rows: list[int]) -> Iterator[Tensor]:
        yield as_images(self.array[rows], str(self.path))

    def get_name(self, row: int) -> str:
        return f"row {row}"


@dataclass(frozen=True)
class DirectorySource:
    """A `Source` of image files. The sources of all conditions share one list of relative paths."""

    directory: Path
    relative_paths: list[str]
    encoded = True

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        paths = (self.directory / self.relative_paths[row] for row in rows)
        return (decode_image(path, str(path)) for path in paths)

    def get_name(self, row: int) -> str:
        return self.relative_paths[row]


@dataclass(frozen=True)
class CorruptionSet:
    """The loaded conditions of a published set.

    Attributes:
        images: Under the mildest condition. They stand in for the clean images in sampling and in finding copies.
        sources: The same rows under each condition.
        extra_names: Those of `EXTRA_NAMES` that the set has.
    """

    images: ImageSet
    sources: dict[Condition, Source]
    extra_names: list[str]

    def get_images(self, condition: Condition, rows: Tensor) -> ImageSet:
        """Return the source's `rows` under `condition`, with placeholder labels."""
        return replace(self.images, source=self.sources[condition], rows=rows, labels=rows.new_zeros(len(rows)))


def load_corruption_set(
    files: CorruptionFiles, conditions: Sequence[Condition], skip_unreadable: bool
) -> CorruptionSet:
    """Open `conditions`, all of which are in `files`. No image is decoded unless `skip_unreadable` is set.

    Raises:
        InputError: If a file is truncated, or the conditions do not have the same images.
    """
    paths = {condition: files.paths[condition] for condition in conditions}
    mildest = min(paths, key=lambda condition: (condition.severity, condition.name not in _LEAST_DESTRUCTIVE_NAMES))
    if files.has_arrays:
        labels, sources = _open_arrays(paths)
        images = build_image_set(str(files.root), sources[mildest], labels, None)
    else:
        relative_paths = _list_relative_paths(paths, skip_unreadable)
        sources = {condition: DirectorySource(path, relative_paths) for condition, path in paths.items()}
        class_names = [path.partition(os.sep)[0] for path in relative_paths]
        images = make_named_image_set(str(files.root), sources[mildest], class_names)
    if skip_unreadable:
        for source in sources.values():
            images = replace(images, source=source).drop_unreadable()
    extra_names = [name for name in EXTRA_NAMES if any(condition.name == name for condition in files.paths)]
    return CorruptionSet(replace(images, source=sources[mildest], is_preprocessed=True), sources, extra_names)


def _open_arrays(paths: dict[Condition, Path]) -> tuple[np.ndarray, dict[Condition, Source]]:
    """Return the labels of one severity, and the source of each condition."""
    arrays = {path: _map_array(path) for path in dict.fromkeys(paths.values())}
    first_path, first_array = next(iter(arrays.items()))
    for path, array in arrays.items():
        if array.ndim not in (3, 4) or len(array) % MAX_SEVERITY:
            raise InputError(f"{path} has shape {array.shape}; expected ({MAX_SEVERITY} * N, H, W, C).")
        if array.shape != first_array.shape:
            raise InputError(f"{path} has shape {array.shape}, but {first_path} has shape {first_array.shape}.")

    image_count = len(first_array) // MAX_SEVERITY
    labels_path = first_path.with_name(LABELS_FILE)
    all_labels = np.atleast_1d(np.array(_map_array(labels_path)))
    labels = all_labels[:image_count]
    is_repeated = np.array_equal(all_labels, np.concatenate([labels] * MAX_SEVERITY))
    if len(labels) < image_count or not (is_repeated or len(all_labels) == image_count):
        raise InputError(
            f"{first_path} has {image_count:,} images at each of {MAX_SEVERITY} severities, so {labels_path} must hold "
            f"{image_count:,} labels, once or repeated for each severity. Its {len(all_labels):,} labels do not."
        )
    return labels, {
        condition: ArraySource(np.split(arrays[path], MAX_SEVERITY)[condition.severity - 1], path)
        for condition, path in paths.items()
    }


def _map_array(path: Path) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{path} is missing, truncated or not a plain array ({get_first_line(error)}). Download it again."
        ) from error
    return array


def _list_relative_paths(directories: dict[Condition, Path], allows_missing: bool) -> list[str]:
    """Return the sorted <class>/<image> of every image in any of `directories`, which are listed one at a time.

    Raises:
        InputError: If a directory lacks one of them, unless `allows_missing`.
    """
    relative_paths: set[str] = set()
    image_counts = {}
    for directory in directories.values():
        class_directories = scan_directory(directory).image_directories
        image_counts[directory] = sum(child.image_count for child in class_directories)
        for child in class_directories:
            prefix_length = len(str(child.path)) - len(child.name)
            relative_paths.update(image[prefix_length:] for image in child.list_images())
    incomplete = [f"{path} has {count:,}" for path, count in image_counts.items() if count < len(relative_paths)]
    if incomplete and not allows_missing:
        raise InputError(
            f"Every corruption and severity must have the same {len(relative_paths):,} images, but "
            f"{format_items(incomplete)}. Unpack the archive again, omit the corruption with "
            f"{format_option('threat', 'corruptions:exclude=NAME')}, or score the images that all have with "
            f"{format_option('skip_unreadable', True)}."
        )
    return sorted(relative_paths)
