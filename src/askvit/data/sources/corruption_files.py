"""Finds the files of a published corruption set, which holds the same images for each corruption and severity.

CIFAR-10-C is <corruption>.npy, in five blocks of ascending severity, beside labels.npy. ImageNet-C is
<corruption>/<severity>/<class>/<image>. Neither contains the clean images.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from askvit.data.inventory import IGNORED_PREFIXES, has_image_suffix
from askvit.errors import InputError
from askvit.threat_models.corruptions.catalog import MAX_SEVERITY
from askvit.threat_models.corruptions.threat_model import NAMES, Condition

EXTRA_NAMES = ("speckle_noise", "gaussian_blur", "spatter", "saturate")  # published for validation, not for testing
LABELS_FILE = "labels.npy"
SEVERITIES = range(1, MAX_SEVERITY + 1)
_ALL_NAMES = (*NAMES, *EXTRA_NAMES)
_ARCHIVE_NAMES = ("noise", "blur", "weather", "digital", "extra")  # ImageNet-C's downloads
_DOWNLOAD_SUFFIXES = (".tar", ".gz", ".tgz", ".zip", ".txt", ".md")


@dataclass(frozen=True)
class CorruptionFiles:
    """The npy file or the directory of each condition that was found under `root`."""

    root: Path
    paths: dict[Condition, Path]

    @property
    def has_arrays(self) -> bool:
        return next(iter(self.paths.values())).suffix == ".npy"

    @property
    def description(self) -> str:
        return f"corruption set in the layout of {'CIFAR-10-C' if self.has_arrays else 'ImageNet-C'}"

    @property
    def is_severity_directory(self) -> bool:
        """Whether `root` is one directory of classes, which is also an ordinary data set."""
        return not self.has_arrays and self.root in self.paths.values()


def find_corruption_files(path: Path) -> CorruptionFiles | None:
    """Return the published set at `path`, or the part of one that `path` is, without listing its images.

    Raises:
        InputError: If a directory cannot be listed.
    """
    try:
        paths = _find_conditions(path)
    except PermissionError as error:
        raise InputError(f"Cannot list the directory {error.filename}: {error.strerror}.") from error
    return CorruptionFiles(path, paths) if paths else None


def _find_conditions(path: Path) -> dict[Condition, Path]:
    if not path.is_dir():
        return _find_arrays([path])
    named_path = Path(os.path.abspath(path))  # noqa: PTH100  (`resolve` would replace the name of a symbolic link)
    if named_path.parent.name in _ALL_NAMES and named_path.name in map(str, SEVERITIES) and _has_subdirectory(path):
        return {Condition(named_path.parent.name, int(named_path.name)): path}
    if named_path.name in _ALL_NAMES and (paths := _find_severity_directories(named_path.name, path)):
        return paths

    paths = {}
    for parent in (*(path / name for name in _ARCHIVE_NAMES), path):
        for name in _ALL_NAMES:
            paths |= _find_severity_directories(name, parent / name)
    if paths:
        return paths

    paths = _find_arrays([path / f"{name}.npy" for name in _ALL_NAMES])
    has_other_data = any(entry.is_dir() or has_image_suffix(entry.name) for entry in _iterate_entries(path))
    if paths and ((path / LABELS_FILE).is_file() or not has_other_data):
        return paths

    entries = (entry for entry in _iterate_entries(path) if not entry.name.endswith(_DOWNLOAD_SUFFIXES))
    children = [Path(entry) for entry in islice(entries, 2)]
    if len(children) == 1 and children[0].is_dir() and not path.resolve().is_relative_to(children[0].resolve()):
        return _find_conditions(children[0])  # `path` only wraps it, as after unpacking an archive
    return {}


def _find_arrays(files: list[Path]) -> dict[Condition, Path]:
    return {
        Condition(file.stem, severity): file
        for file in files
        if file.suffix == ".npy" and file.stem in _ALL_NAMES and file.is_file()
        for severity in SEVERITIES
    }


def _find_severity_directories(name: str, directory: Path) -> dict[Condition, Path]:
    paths = {Condition(name, severity): directory / str(severity) for severity in SEVERITIES}
    return {condition: path for condition, path in paths.items() if path.is_dir() and _has_subdirectory(path)}


def _has_subdirectory(directory: Path) -> bool:
    return any(entry.is_dir() for entry in _iterate_entries(directory))


def _iterate_entries(directory: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(IGNORED_PREFIXES))
