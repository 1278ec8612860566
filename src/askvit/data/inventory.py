"""Lists a directory tree once, so that every reader sees the same files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from askvit.data.split_names import assign_splits, infer_split, is_split_name
from askvit.errors import InputError, format_items

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"}
IMAGE_SUFFIXES |= {".jxl", ".dcm"}  # listed so that they are reported as unreadable, not skipped
IGNORED_PREFIXES = (".", "~$", "__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")


@dataclass(eq=False)
class Directory:
    """A directory's entries, each list in order of name."""

    path: Path
    images: list[str] = field(default_factory=list)  # a Path takes several times the time and memory
    files: list[Path] = field(default_factory=list)  # all but images
    subdirectories: list[Directory] = field(default_factory=list)
    broken_links: list[Path] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def image_count(self) -> int:
        """The number of images at any depth."""
        return len(self.images) + sum(child.image_count for child in self.subdirectories)

    @cached_property
    def image_directories(self) -> list[Directory]:
        """The subdirectories that contain images at any depth."""
        return [child for child in self.subdirectories if child.image_count]

    @cached_property
    def child_splits(self) -> dict[str, str]:
        """The split of each of `image_directories` by name, if they are splits and not classes; otherwise empty.

        One name does not decide it: CIFAR-100 has the class "train", and ImageNet "bullet_train" and "test_tube".
        """
        children = self.image_directories
        candidates = [child for child in children if infer_split(child.name)]
        convincing = [child for child in candidates if is_split_name(child.name) or not child.images]
        if 2 * len(candidates) >= len(children) and _count_splits(candidates) > 1:
            convincing = candidates
        if _count_splits(convincing) > 1 or len(convincing) == len(children):
            return assign_splits(child.name for child in children)
        return {}

    def walk(self) -> Iterator[Directory]:
        """Yield this directory and all below it, parents first."""
        yield self
        for child in self.subdirectories:
            yield from child.walk()

    def list_images(self) -> list[str]:
        """Return the images at any depth, depth first in order of name."""
        if not self.image_directories:
            return self.images
        entries = {image.rpartition(os.sep)[2]: [image] for image in self.images}
        entries |= {child.name: child.list_images() for child in self.image_directories}
        return [image for name in sorted(entries) for image in entries[name]]

    def list_files(self) -> list[Path]:
        """Return the files at any depth that are not images."""
        return [file for directory in self.walk() for file in directory.files]


def scan_directory(path: Path) -> Directory:
    """List the tree under `path`, without hidden files and those that editors and archivers leave behind.

    Raises:
        InputError: If a directory cannot be listed, or a symbolic link forms a cycle.
    """
    try:
        with os.scandir(path) as iterator:
            entries = {entry.name: entry for entry in iterator if not entry.name.startswith(IGNORED_PREFIXES)}
    except OSError as error:
        raise InputError(f"Cannot list the directory {path}: {error.strerror}.") from error
    directory = Directory(path)
    for name in sorted(entries):
        entry = entries[name]
        if entry.is_dir():
            if entry.is_symlink() and path.resolve().is_relative_to(Path(entry).resolve()):
                raise InputError(f"{entry.path} is a link to a directory that contains it. Remove the link.")
            directory.subdirectories.append(scan_directory(path / name))
        elif has_image_suffix(name):
            directory.images.append(entry.path)
        elif entry.is_file():
            directory.files.append(path / name)
        elif entry.is_symlink():
            directory.broken_links.append(path / name)
    return directory


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def check_links(root: Directory, data_suffixes: set[str]) -> None:
    """Refuse broken symbolic links that may have been a class, a split or a file with one of `data_suffixes`."""
    links = [
        link
        for directory in root.walk()
        if directory is root or directory.image_count
        for link in directory.broken_links
        if link.suffix.lower() in data_suffixes or not re.fullmatch(r"\.[a-z]{1,4}", link.suffix)
    ]
    if links:
        descriptions = [f"{link} -> {link.readlink()}" for link in links]
        raise InputError(f"{root.path} has broken symbolic links: {format_items(descriptions)}. Repair or remove them.")


def _count_splits(directories: list[Directory]) -> int:
    return len({infer_split(directory.name) for directory in directories})
