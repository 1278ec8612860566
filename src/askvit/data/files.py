"""Sets of image files."""

from collections.abc import Mapping
from pathlib import Path

import torch

from askvit.data.dataset import ImageSet, make_image_set, make_named_image_set
from askvit.data.decoding import FileSource
from askvit.data.inventory import scan_directory
from askvit.data.labels import check_spellings
from askvit.errors import InputError, format_items


def build_labelled_set(title: str, labels_by_path: Mapping[str, str]) -> ImageSet:
    """Return the image files in the order of `labels_by_path`, whose values are class names."""
    labels = list(labels_by_path.values())
    check_spellings(labels, title)
    return make_named_image_set(title, FileSource(list(labels_by_path)), labels)


def list_unlabelled_images(paths: list[Path]) -> ImageSet:
    """Return the images at `paths`, which are files or directories, with placeholder labels."""
    if missing_paths := [path for path in paths if not path.exists()]:
        raise InputError(f"No such file or directory: {format_items(missing_paths)}.")
    files = []
    for path in paths:
        files += scan_directory(path).list_images() if path.is_dir() else [str(path)]
    return make_image_set(format_items(paths) or "The list", FileSource(files), torch.zeros(len(files)), None)
