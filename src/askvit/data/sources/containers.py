"""What the readers of files that contain images have in common."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from askvit.data.dataset import ImageSet
from askvit.data.inventory import Directory
from askvit.data.reading import Reading
from askvit.data.split_names import ALL, infer_split
from askvit.errors import InputError, format_items


def find_container_files(root: Directory, is_container: Callable[[Path], bool]) -> list[Path]:
    """Return the files under `root` for which `is_container` holds.

    Raises:
        InputError: If they are in several directories, other than one for each split.
    """
    files = [file for file in root.list_files() if is_container(file)]
    files = [file for file in files if file.parent == root.path] or files
    directories = dict.fromkeys(file.parent for file in files)
    if len({path.parent if infer_split(path.name) else path for path in directories}) > 1:
        raise InputError(f"{root.path} contains several data sets: {format_items(directories)}. Pass one as the data.")
    return files


def read_one_file_per_split(description: str, files: list[Path], load: Callable[[Path], ImageSet]) -> Reading | None:
    """Return the reading in which each of `files` is the split that its name refers to."""
    files_by_split: dict[str, Path] = {}
    for file in files:
        other = files_by_split.setdefault(infer_split(file.name) or ALL, file)
        if other != file:
            raise InputError(f"{other} and {file} could each be the data. Pass one of them, or remove the other.")
    if not files:
        return None
    return Reading(description, {split: partial(load, file) for split, file in files_by_split.items()}, files)
