"""One directory for each class, optionally inside or around one for each split."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from askvit.data.dataset import ImageSet
from askvit.data.files import build_labelled_set
from askvit.data.inventory import Directory
from askvit.data.reading import DataOptions, Reading, UnlabelledSplitError
from askvit.data.split_names import ALL, STANDARD_SPLITS, assign_splits, infer_split, is_split_name
from askvit.errors import InputError, format_items, format_option

CLASS_LAYOUT = "class-directories"
SPLIT_LAYOUT = "split-directories"
_CONTAINER_NAME = re.compile(
    r"(all|jpeg|raw)?[ _-]?(images?|imgs?)[ _-]?(part)?[ _-]?\d*|uploads?|data(set)?|jpe?g", re.I
)
_CLASSES_NAMED_LIKE_SPLITS = ("train", "valid")


@dataclass(frozen=True)
class SplitDirectory:
    split: str
    directory: Directory
    classes: dict[str, Directory]  # by class name; not yet validated


def read(root: Directory, options: DataOptions) -> Reading | None:
    if not root.image_count:
        return None
    split_directories = find_split_directories(root, options.layout)
    splits = {}
    image_count = 0
    for item in split_directories:
        splits[item.split] = partial(load_split, item, options.layout)
        if has_classes(item, options.layout):
            image_count += sum(directory.image_count for directory in item.classes.values())
    return Reading("class directories", dict(splits), used_image_count=image_count)


def find_split_directories(directory: Directory, layout: str | None, split: str = ALL) -> list[SplitDirectory]:
    """Return the splits under `directory`, which is in `split`, looking through directories that only wrap others.

    Raises:
        InputError: If a level could be splits or classes, and `layout` does not decide it.
    """
    children = directory.image_directories
    if len(children) == 1 and split != ALL:
        child = children[0]
        is_wrapper = (child.image_directories and not child.images) or infer_split(child.name) == split
        if is_wrapper and not directory.images:
            return find_split_directories(child, layout, split)
        return [SplitDirectory(split, directory, {child.name: child})]

    child_splits = directory.child_splits
    if layout == SPLIT_LAYOUT and split == ALL and len(children) > 1:
        child_splits = assign_splits(child.name for child in children)
    elif layout == CLASS_LAYOUT and not any(child.image_directories for child in children):
        child_splits = {}
    if child_splits:
        prefix = "" if split in (ALL, *STANDARD_SPLITS) else f"{split}/"
        items = [
            item
            for child in children
            for item in find_split_directories(child, layout, prefix + child_splits[child.name])
        ]
        for name, count in Counter(item.split for item in items).items():
            if count > 1:
                paths = [item.directory.path for item in items if item.split == name]
                raise InputError(f"{format_items(paths)} could each be the {name} split. Pass one of them as the data.")
        return items
    if len(children) == 1 and children[0].image_directories:
        return find_split_directories(children[0], layout, split)
    if layout is None and split == ALL and (items := _find_splits_inside_classes(directory)):
        return items
    return [SplitDirectory(split, directory, {child.name: child for child in children})]


def has_classes(item: SplitDirectory, layout: str | None = None) -> bool:
    """Return whether the subdirectories of `item` are unambiguously its classes."""
    try:
        _validate_classes(item, layout)
    except InputError:
        return False
    return True


def count_classes(root: Directory) -> int:
    """Return the largest number of class directories in any split under `root`."""
    return max((len(item.classes) for item in find_split_directories(root, None) if has_classes(item)), default=0)


def get_labels(item: SplitDirectory) -> dict[str, str]:
    """Return the class name of each image of `item`, by path."""
    return {image: name for name, directory in item.classes.items() for image in directory.list_images()}


def load_split(item: SplitDirectory, layout: str | None = None) -> ImageSet:
    _validate_classes(item, layout)
    is_inside_classes = any(
        directory not in item.directory.subdirectories for directory in list(item.classes.values())[:1]
    )
    title = f"{item.directory.path} ({item.split} split)" if is_inside_classes else str(item.directory.path)
    data = build_labelled_set(title, get_labels(item))
    return data[data.labels.argsort(stable=True)]


def _find_splits_inside_classes(directory: Directory) -> list[SplitDirectory]:
    """Return the splits of the layout <class>/<split>/<image>, or nothing if no class contains splits."""
    children = directory.image_directories
    divided_children = [child for child in children if len(child.child_splits) > 1]
    if not divided_children:
        return []
    classes_by_split: dict[str, dict[str, Directory]] = defaultdict(dict)
    for child in children:
        if child.images or not child.child_splits or any(part.image_directories for part in child.image_directories):
            raise InputError(
                f"{divided_children[0].path} contains splits, so it could be a data set or a class of "
                f"{directory.path}. Pass it as the data, or merge its splits with "
                f"{format_option('layout', CLASS_LAYOUT)}."
            )
        for part in child.image_directories:
            classes_by_split[child.child_splits[part.name]][child.name] = part
    return [SplitDirectory(split, directory, classes) for split, classes in classes_by_split.items()]


def _has_classes_in_file_names(directory: Directory, item: SplitDirectory) -> bool:
    """Return whether `directory` and its siblings share their name prefixes, as in cat.0.jpg and dog.0.jpg."""

    def get_prefixes(images: list[str]) -> set[str]:
        return {re.split(r"\d", Path(image).stem, maxsplit=1)[0] for image in images} - {""}

    prefixes = get_prefixes(directory.images)
    if len(prefixes) < 2:
        return False
    return all(get_prefixes(other.images) == prefixes for other in item.classes.values())


def _validate_classes(item: SplitDirectory, layout: str | None) -> None:
    path = item.directory.path
    names = list(item.classes)
    is_decided = layout == CLASS_LAYOUT
    container_names = [name for name in names if _CONTAINER_NAME.fullmatch(name) and not is_decided]
    is_placeholder = item.split != ALL and [name.lower() for name in names] in (
        ["unknown"],
        ["unlabeled"],
        ["unlabelled"],
    )
    if len(container_names) == len(names) or is_placeholder:
        example = item.directory.list_images()[0]
        raise UnlabelledSplitError(
            f"{path} has images, such as {example}, but no class directories and no table that labels them. Put each "
            "class in a directory of its own, or add a CSV file with the header filename,label. If the file names "
            f"start with the class, as in cat.0.jpg, pass {format_option('layout', 'file-names')}."
        )
    if item.directory.images:
        raise InputError(
            f"{path} has images that have no class: {format_items(item.directory.images)}. Move them into a class "
            "directory."
        )
    if is_decided:
        return

    class_hint = f"If {format_items(names)} are the classes, pass {format_option('layout', CLASS_LAYOUT)}."
    if container_names:
        raise InputError(
            f"{path / container_names[0]} could be a class or the directory of all images. In the second case, pass it "
            f"as the data, or name a table with {format_option('table')}. {class_hint}"
        )
    for name, directory in item.classes.items():
        is_nested = bool(directory.image_directories) and item.split == ALL
        is_known_class = name.lower() in _CLASSES_NAMED_LIKE_SPLITS and not is_nested
        if is_known_class and _has_classes_in_file_names(directory, item):
            is_known_class = False
        if is_split_name(name) and not is_known_class and (item.split == ALL or infer_split(name) == "unlabelled"):
            raise InputError(
                f"{path / name} could be a split or a class. If it is a split, pass "
                f"{format_option('layout', SPLIT_LAYOUT)}, or pass it as the data. {class_hint}"
            )
    if len(names) > 1 and item.split == ALL and not any(directory.images for directory in item.classes.values()):
        inner_names = [{child.name for child in directory.image_directories} for directory in item.classes.values()]
        shared_names = sorted(set.intersection(*inner_names))
        if len(shared_names) > 1:
            raise InputError(
                f"Every directory in {path} contains {format_items(shared_names)}, so either level could be the "
                f"classes. {class_hint} If they are splits, pass {format_option('layout', SPLIT_LAYOUT)} and select "
                f"one with {format_option('split')}."
            )
