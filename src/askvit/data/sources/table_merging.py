"""Merges what several tables and class directories say about labels and splits, and refuses contradictions."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from askvit.data.files import build_labelled_set
from askvit.data.image_index import ImageFileIndex
from askvit.data.inventory import Directory
from askvit.data.labels import normalize_spelling
from askvit.data.reading import DataOptions, Reading, Splits, UnlabelledSplitError, defer_error
from askvit.data.sources import class_directories
from askvit.data.split_names import ALL, infer_split, is_split_name
from askvit.data.tables import LabelTable
from askvit.errors import InputError, format_items, format_option

UNASSIGNED = "unassigned"  # the split of labelled images that a complete set of splits leaves out


def format_table_hint() -> str:
    """Return a sentence that names the options which select or ignore tables."""
    layout_option = format_option("layout", class_directories.CLASS_LAYOUT)
    return f"Select tables with {format_option('table')}, or ignore all of them with {layout_option}."


@dataclass
class _Group:
    """The images that one table puts into one split."""

    table: LabelTable
    labels: dict[str, str | None] = field(default_factory=dict)  # by path, in row order


class DirectoryLabels:
    """The labels that the class directories would give without any table."""

    def __init__(self, root: Directory) -> None:
        self.root = root

    @cached_property
    def split_directories(self) -> list[class_directories.SplitDirectory]:
        try:
            items = class_directories.find_split_directories(self.root, None)
        except InputError:  # the directories give no labels, so only tables can
            return []
        return [item for item in items if class_directories.has_classes(item)]

    @cached_property
    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        for item in self.split_directories:
            labels |= class_directories.get_labels(item)
        return labels

    @cached_property
    def class_names(self) -> set[str]:
        return {name for item in self.split_directories for name in item.classes}


def merge_tables(
    label_tables: list[LabelTable],
    list_tables: list[LabelTable],
    index: ImageFileIndex,
    directories: DirectoryLabels,
    options: DataOptions,
    is_requested: bool,
) -> Reading:
    """Return the reading in which `label_tables` give labels and perhaps splits, and `list_tables` only splits."""
    splits: Splits = {}
    groups: dict[str, list[_Group]] = defaultdict(list)
    descriptions = []
    is_only_split_table = sum(bool(table.named_split) for table in (*label_tables, *list_tables)) == 1
    for table in label_tables:
        try:
            table_groups = _group_rows(table, table.labels, is_only_split_table)
        except InputError as error:
            if not table.named_split or table.row_splits or len(label_tables) == 1:
                raise
            splits[table.named_split] = defer_error(error)
            continue
        descriptions.append(table.describe(with_labels=True))
        for split, group in table_groups.items():
            groups[split].append(group)
    labels = _merge_labels([group for split_groups in groups.values() for group in split_groups])
    _check_class_directories(labels, label_tables)
    if not label_tables:
        labels = directories.labels

    labelled_splits = {*groups, *splits}
    for table in list_tables:
        if table.named_split in labelled_splits and not table.row_splits:
            continue
        if not any(image in labels for images in table.matches for image in images):
            continue  # the unlabelled test split of a competition
        descriptions.append(table.describe(with_labels=False))
        for split, group in _group_rows(table, [labels.get(image) for image in table.images], False).items():
            groups[split].append(group)

    labels_by_split = {split: _merge_groups(split, items) for split, items in groups.items() if split != ALL}
    if ALL in groups:
        _merge_groups(ALL, groups[ALL])
    assigned_images = {image for split_labels in labels_by_split.values() for image in split_labels}
    used_image_count = len(assigned_images)
    if not options.table:
        for item in directories.split_directories:
            if item.split == ALL or item.split in (*labels_by_split, *splits):
                continue
            images = class_directories.get_labels(item)
            if assigned_images.isdisjoint(images) and (not label_tables or labels.keys().isdisjoint(images)):
                splits[item.split] = partial(class_directories.load_split, item)
                assigned_images.update(images)
                used_image_count += len(images)
                descriptions.append(f"class directories in {item.directory.path}")
    if unassigned_labels := {image: label for image, label in labels.items() if image not in assigned_images}:
        split = _name_remaining_split([*labels_by_split, *splits], unassigned_labels)
        labels_by_split[split] = dict(unassigned_labels)
        used_image_count += len(unassigned_labels)
    if label_tables and not is_requested:
        _check_unlisted_images(labels, label_tables, directories)

    for split, split_labels in labels_by_split.items():
        table = (groups.get(split) or groups.get(ALL) or next(iter(groups.values())))[0].table
        is_whole_table = len(split_labels) == len(set(table.images))
        title = str(table.path) if is_whole_table else f"{table.path} ({split} split)"
        if any(split_labels.values()):
            splits[split] = partial(build_labelled_set, title, _require_labels(split_labels, groups.get(split, [])))
        else:
            splits[split] = defer_error(
                UnlabelledSplitError(f"Every label in {title} is empty, -1 or another NA value.")
            )
            used_image_count -= len(split_labels)
    used_files = [table.path for table in (*label_tables, *list_tables)]
    return Reading(format_items(descriptions), splits, used_files, used_image_count, has_columns=True)


def _group_rows(table: LabelTable, labels: list[str | None], prefer_directories: bool) -> dict[str, _Group]:
    """Group the rows of `table` by split: that of its column, else of its name, else of each image's directory.

    With `prefer_directories`, images that lie in several splits' directories overrule the table's name.
    """
    splits = table.row_splits
    if splits is None:
        splits = _get_directory_splits(table, labels)
        if table.named_split and not (prefer_directories and len(set(splits) - {ALL}) > 1):
            splits = [table.named_split] * len(labels)
    groups: dict[str, _Group] = defaultdict(lambda: _Group(table))
    for image, label, split, line in zip(table.images, labels, splits, table.table.line_numbers, strict=True):
        if groups[split].labels.setdefault(image, label) != label:
            raise InputError(f"{table.path} gives {image} two labels, the second in line {line}. Keep one.")
    for split, group in groups.items():
        if split == ALL or any(group.labels.values()):
            _require_labels(group.labels, [group])
    return groups


def _get_directory_splits(table: LabelTable, labels: list[str | None]) -> list[str]:
    """Return the split of each row's directory. A lone test/ or train/ is a split if it has several classes."""
    splits = [table.index.get_split(image) or ALL for image in table.images]
    root_length = len(str(table.index.root.path))
    parents = [image[root_length:].rpartition(os.sep)[0] for image in table.images]
    named_splits = {
        parent: next((infer_split(part) for part in Path(parent).parts if is_split_name(part)), None)
        for parent in set(parents)
    }
    if set(splits) != {ALL} or not any(named_splits.values()):
        return splits
    split_labels = {label for parent, label in zip(parents, labels, strict=True) if named_splits[parent]}
    return [named_splits[parent] or ALL for parent in parents] if len(split_labels) > 1 else splits


def _require_labels(labels: dict[str, str | None], groups: list[_Group]) -> dict[str, str]:
    """Return `labels`, which `groups` gave, or raise an InputError with the line of the first missing one."""
    unlabelled_images = [image for image, label in labels.items() if label is None]
    if not unlabelled_images:
        return {image: label for image, label in labels.items() if label}
    table = next(group.table for group in groups if unlabelled_images[0] in group.labels)
    row = table.images.index(unlabelled_images[0])
    cells = [column[row] for column in table.columns.values()]
    raise InputError(
        f"Line {table.table.line_numbers[row]} of {table.path} has no label: {format_items(cells, 8)[:200]}. Label or "
        f"remove such rows ({len(unlabelled_images):,} in all). Empty cells, -1, NA and #N/A count as missing, so "
        "rename a class that is called so."
    )


def _merge_labels(groups: list[_Group]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for group in groups:
        for image, label in group.labels.items():
            if label is not None and labels.setdefault(image, label) != label:
                other = next(other for other in groups if other.labels.get(image) == labels[image])
                raise InputError(
                    f"{image} has two labels: {labels[image]!r} in {other.table.path} and {label!r} in "
                    f"{group.table.path}. Correct one, or select one table with {format_option('table')}."
                )
    return labels


def _merge_groups(split: str, groups: list[_Group]) -> dict[str, str | None]:
    """Return the union of `groups`, which must repeat each other or describe separate directories."""
    labels = dict(groups[0].labels)
    directories = {groups[0].table.path.parent}
    for group in groups[1:]:
        if group.labels.keys() == labels.keys():
            continue
        directory = group.table.path.parent
        is_separate = directory not in directories and all(
            image.startswith(f"{directory}{os.sep}") for image in group.labels
        )
        if not (is_separate or group.table.options.table) or not labels.keys().isdisjoint(group.labels):
            subject = "the data" if split == ALL else f"the {split} split"
            raise InputError(
                f"{groups[0].table.path} and {group.table.path} list different images, and could each be {subject}. "
                f"Select tables with {format_option('table')}."
            )
        directories.add(directory)
        labels |= group.labels
    return labels


def _name_remaining_split(splits: list[str], labels: dict[str, str]) -> str:
    """Return the split of the labelled images that are in none of `splits`."""
    if not splits:
        return ALL
    if "train" not in splits:
        return "train"
    if len(splits) > 1:
        return UNASSIGNED
    raise InputError(
        f"{len(labels):,} labelled images are not in the train split, and no other split is defined: "
        f"{format_items(labels)}. Put them in a table or directory named test or val. {format_table_hint()}"
    )


def _check_class_directories(labels: dict[str, str], tables: list[LabelTable]) -> None:
    """Refuse a label that contradicts the name of its image's directory."""
    keys = {label: normalize_spelling(label) for label in set(labels.values())}
    class_keys = set(keys.values())
    pairs = {(image.rpartition(os.sep)[0], label): image for image, label in labels.items()}
    for (directory, label), image in pairs.items():
        name = directory.rpartition(os.sep)[2]
        is_class = normalize_spelling(name) in class_keys and not name.isdecimal()
        is_root = directory == str(tables[0].index.root.path)
        is_container = is_root or (is_split_name(name) and directory in tables[0].index.splits_by_directory)
        if is_class and not is_container and normalize_spelling(name) != keys[label]:
            table = next(table for table in tables if [image] in table.matches or table is tables[-1])
            raise InputError(
                f"{table.path} labels {image} as {label}, but it is in another class's directory. Correct one, or "
                f"ignore the table with {format_option('layout', class_directories.CLASS_LAYOUT)}."
            )


def _check_unlisted_images(labels: dict[str, str], tables: list[LabelTable], directories: DirectoryLabels) -> None:
    """Refuse tables without splits that list only a part of the images in class directories."""
    if len(directories.class_names) < 2 or any(table.named_split or table.row_splits for table in tables):
        return
    for item in directories.split_directories:
        directory_labels = class_directories.get_labels(item)
        listed_images = [image for image in directory_labels if image in labels]
        if len(listed_images) == len(directory_labels) or (not listed_images and item.split != ALL):
            continue
        pairs = {(directory_labels[image], labels[image]) for image in listed_images}
        if len(pairs) == len({name for name, _ in pairs}):
            raise InputError(
                f"{tables[0].path} lists {len(listed_images):,} of the {len(directory_labels):,} images in the class "
                f"directories of {item.directory.path}, so either could be the data. {format_table_hint()}"
            )
