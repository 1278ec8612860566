"""Resolves the file names in a table to the images of an inventory."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from askvit.data.inventory import Directory, has_image_suffix
from askvit.data.split_names import infer_split

_MAX_SCANNED_NAMESAKES = 8
_MASK_DIRECTORY = re.compile(r"[/\\](trimaps|masks?|segmentations?)[/\\]", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?/")
_URL = re.compile(r"[a-z][a-z0-9]+://|/data/(upload|local-files)/")  # the latter are Label Studio's
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to the name of each uploaded file


class ImageFileIndex:
    """The images under `root`, by name. A table may omit their directories and suffixes."""

    def __init__(self, root: Directory) -> None:
        self.root = root
        self._namesakes_by_parent: dict[str, dict[str, list[str]]] = {}

    @cached_property
    def splits_by_directory(self) -> dict[str, str]:
        """The split of each directory that is, or is inside, a split directory."""
        splits: dict[Path, str] = {}
        for directory in self.root.walk():
            parent_split = splits.get(directory.path)
            for child in directory.image_directories:
                split = directory.child_splits.get(child.name, parent_split)
                if parent_split and len(directory.image_directories) == 1:
                    split = parent_split
                if split:
                    splits[child.path] = split
        return {str(path): split for path, split in splits.items()}

    def get_split(self, image: str) -> str | None:
        """Return the split of the directory that `image` is in, if it has one."""
        return self.splits_by_directory.get(image.rpartition(os.sep)[0])

    def find_images(self, reference: str, table_directory: str, split: str | None = None) -> list[str]:
        """Return every image that `reference`, a cell of a table in `table_directory`, could mean.

        If `split` has a directory of its own, a name without a directory is looked up only there.
        """
        reference = reference.replace("\\", "/")
        is_url = "/" in reference and _URL.match(reference)
        if is_url:
            reference = unquote(reference.rpartition("?d=")[2].partition("?")[0])
        directory, _, name = reference.rpartition("/")
        images = self._images_by_name.get(_normalize_name(name), [])
        if directory and len(images) > _MAX_SCANNED_NAMESAKES and not is_url:
            images = self._group_by_parent(_normalize_name(name)).get(
                _normalize_name(directory.rpartition("/")[2]), images
            )
        if is_url:
            images = images or self._images_by_name.get(_normalize_name(_UPLOAD_PREFIX.sub("", name)), [])
            images = self._filter_by_directory(images, directory) or images
        elif directory:
            exact_path = f"{table_directory}{os.sep}{reference}"
            if exact_path in images:
                return [exact_path]
            if (images or has_image_suffix(name)) and (path := Path(table_directory, reference)).is_file():
                return [self._get_inventory_path(path, images)]
            images = self._filter_by_directory(images, directory) or self._match_moved_images(images, directory)
        elif split in self._splits:
            images = [image for image in images if self.get_split(image) == split]
        if len(images) > 1:
            images = [image for image in images if not _MASK_DIRECTORY.search(image)] or images
            images = [image for image in images if image.startswith(table_directory + os.sep)] or images
            images = [image for image in images if image == f"{table_directory}{os.sep}{name}"] or images
        return images

    @cached_property
    def _splits(self) -> set[str]:
        return set(self.splits_by_directory.values())

    @cached_property
    def _images_by_name(self) -> dict[str, list[str]]:
        images_by_name = defaultdict(list)
        for directory in self.root.walk():
            for image in directory.images:
                name = _normalize_name(image.rpartition(os.sep)[2])
                images_by_name[name].append(image)
                images_by_name[name.rpartition(".")[0]].append(image)
        return images_by_name

    @cached_property
    def _reversed_parts(self) -> dict[str, list[str]]:
        """For each directory, the normalized names from itself up to the root."""
        parts = {}
        for directory in self.root.walk():
            names = directory.path.relative_to(self.root.path).parts
            parts[str(directory.path)] = [_normalize_name(name) for name in reversed(names)]
        return parts

    def _group_by_parent(self, name: str) -> dict[str, list[str]]:
        """Return the images called `name` by their parent's name, since every class may have its own 0.png."""
        if name not in self._namesakes_by_parent:
            groups = self._namesakes_by_parent[name] = defaultdict(list)
            for image in self._images_by_name[name]:
                groups[_normalize_name(image.rsplit(os.sep, 2)[-2])].append(image)
        return self._namesakes_by_parent[name]

    def _filter_by_directory(self, images: list[str], directory: str) -> list[str]:
        """Return the `images` whose path ends like `directory`, which may start further up or further down."""
        expected_parts = [part for part in _normalize_name(directory).split("/")[::-1] if part not in (".", "..")]
        matches = []
        for image in images:
            parts = self._reversed_parts[image.rpartition(os.sep)[0]]
            if parts[: len(expected_parts)] == expected_parts[: len(parts)]:
                matches.append(image)
        return matches

    def _match_moved_images(self, images: list[str], directory: str) -> list[str]:
        """Return the `images` in the parent and split that `directory`, an absolute path on another machine, names."""
        if not _ABSOLUTE_PATH.match(directory):
            return []
        parts = directory.split("/")
        splits = {None, *map(infer_split, parts)}
        return [image for image in self._filter_by_directory(images, parts[-1]) if self.get_split(image) in splits]

    @staticmethod
    def _get_inventory_path(path: Path, namesakes: list[str]) -> str:
        """Return the inventory's spelling of `path`, which may be absolute or contain "..", if it has one."""
        if str(path) in namesakes:
            return str(path)
        absolute_path = os.path.abspath(path)  # noqa: PTH100 (links must not be resolved)
        return next((image for image in namesakes if os.path.abspath(image) == absolute_path), str(path))  # noqa: PTH100


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
