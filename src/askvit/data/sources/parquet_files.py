"""Parquet files in the Hugging Face layout: a column of encoded images and a column of labels."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from askvit.data.arrays import build_image_set
from askvit.data.columns import (
    LABEL_COLUMNS,
    find_label_columns,
    get_column_name,
    read_split_column,
    select_label_column,
)
from askvit.data.dataset import ImageSet
from askvit.data.inventory import Directory
from askvit.data.labels import parse_labels
from askvit.data.parquet import Parquet, translate_parquet_errors
from askvit.data.reading import DataOptions, Reading, Splits, UnlabelledSplitError
from askvit.data.split_names import ALL, assign_splits, infer_split
from askvit.data.table_files import format_cell
from askvit.errors import InputError, format_items, format_option

_SHARD_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


def read(root: Directory, options: DataOptions) -> Reading | None:
    files = [file for file in root.list_files() if file.suffix.lower() == ".parquet"]
    if root.image_count:  # parquet files without images are then tables about the image files
        files = [file for file in files if contains_images(file)]
    if not files:
        return None
    files_by_name = defaultdict(list)
    for file in sorted(files):
        files_by_name[_get_split_name(file.relative_to(root.path))].append(file)
    split_names = assign_splits(files_by_name)
    if len(files_by_name) == 1 and not infer_split(*files_by_name):
        split_names = dict.fromkeys(files_by_name, ALL)

    splits: Splits = {}
    for name, paths in files_by_name.items():
        directories = dict.fromkeys(path.parent for path in paths)
        if len(directories) > 1:
            raise InputError(
                f"{root.path} contains several data sets: {format_items(directories)}. Pass one as the data."
            )
        file_splits = read_files(str(root.path), paths, split_names[name], options)
        if repeated_splits := splits.keys() & file_splits.keys():
            raise InputError(
                f"Several parquet files in {root.path} define the {min(repeated_splits)} split. Pass one as the data, "
                f"or ignore their split columns with {format_option('split_column', 'none')}."
            )
        splits |= file_splits
    return Reading("parquet files", splits, files, has_columns=True)


def contains_images(path: Path) -> bool:
    with translate_parquet_errors(path):
        return any(_is_image_type(field.type) for field in pq.read_schema(path))


def read_files(title: str, paths: list[Path], split: str, options: DataOptions) -> Splits:
    """Return the splits that a column of `paths` defines, or else all their rows as `split`."""
    columns: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        with translate_parquet_errors(path), pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            label_names = {*find_label_columns(schema.names), options.label_column}
            names = [field.name for field in schema if not _is_image_type(field.type) and not field.type.num_fields]
            table = file.read([name for name in names if name not in label_names])
        for name in table.column_names:
            values = table.column(name).to_pylist()
            class_names = _get_class_names(schema, name)
            columns[name] += [
                class_names[value] if class_names and value in range(len(class_names)) else format_cell(value)
                for value in values
            ]
    split_column = read_split_column(columns, options.split_column, paths[0])
    if split_column is None or (split != ALL and len(set(split_column[1])) == 1):
        split_title = title if split == ALL else f"{title} ({split} split)"
        return {split: partial(load_parquet, split_title, paths, options)}
    rows_by_split = defaultdict(list)
    for row, name in enumerate(split_column[1]):
        rows_by_split[name].append(row)
    return {
        name: partial(load_parquet, f"{title} ({name} split)", paths, options, rows)
        for name, rows in rows_by_split.items()
    }


def load_parquet(title: str, paths: list[Path], options: DataOptions, rows: list[int] | None = None) -> ImageSet:
    """Return the images in `paths`, or only those in `rows` of their concatenation."""
    schemas = []
    for path in paths:
        with translate_parquet_errors(path):
            schemas.append(pq.read_schema(path))
    schema = schemas[0]
    image_column = _select_image_column(schema, paths[0], options)
    candidates = find_label_columns(schema.names)
    if options.label_column:
        candidates = [get_column_name(schema.names, options.label_column, "label_column", paths[0])]
    if not candidates:
        raise UnlabelledSplitError(
            f"{paths[0]} has no column named {', '.join(LABEL_COLUMNS)}. Select one of "
            f"{format_items(schema.names, 30)} with {format_option('label_column')}."
        )

    values: dict[str, list] = defaultdict(list)
    for path, other in zip(paths, schemas, strict=True):
        has_same_classes = all(_get_class_names(other, name) == _get_class_names(schema, name) for name in candidates)
        if not has_same_classes or not {image_column, *candidates} <= set(other.names):
            raise InputError(
                f"{path} and {paths[0]} differ in their columns or classes. Keep one data set in each directory."
            )
        with translate_parquet_errors(path), pq.ParquetFile(path) as file:
            for name, column in file.read(candidates).to_pydict().items():
                values[name] += column
    if rows is not None:
        values = {name: [column[row] for row in rows] for name, column in values.items()}
    cells = {name: list(map(format_cell, column)) for name, column in values.items()}
    label_column = select_label_column(cells, candidates, paths[0])

    missing_count = parse_labels(cells[label_column]).count(None)
    if missing_count == len(cells[label_column]) > 0:
        raise UnlabelledSplitError(f"Every label in {title} is null or -1.")
    if missing_count:
        raise InputError(f"{missing_count:,} rows of {title} have no label in {label_column!r}. Label or remove them.")
    if any(isinstance(value, list) and len(value) != 1 for value in values[label_column]):
        raise InputError(f"The column {label_column!r} of {title} has several labels in a row. Each image needs one.")
    class_names = _get_class_names(schema, label_column)
    data = build_image_set(title, Parquet(paths, image_column), values[label_column], class_names)
    return data if rows is None else replace(data, rows=torch.tensor(rows))


def _get_split_name(relative_path: Path) -> str:
    """Return the split that a shard is named after, or else the one that the nearest part of its path refers to."""
    shard = _SHARD_NAME.fullmatch(relative_path.stem)
    if shard and infer_split(shard[1]):
        return shard[1]
    splits = [split for part in relative_path.parts if (split := infer_split(part))]
    if splits:
        return splits[-1]
    return shard[1] if shard else ALL


def _select_image_column(schema: pa.Schema, path: Path, options: DataOptions) -> str:
    names = [field.name for field in schema if _is_image_type(field.type)]
    if options.file_column:
        return get_column_name(names, options.file_column, "file_column", path)
    if not names:
        raise InputError(f"{path} has no column of encoded images. Its columns are: {format_items(schema.names, 30)}.")
    if len(names) > 1:
        raise InputError(
            f"{path} has several columns of images: {format_items(names)}. Select one with "
            f"{format_option('file_column')}."
        )
    return str(names[0])


def _get_class_names(schema: pa.Schema, column: str) -> list[str] | None:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column)
    return feature.get("names") if isinstance(feature, dict) else None


def _is_image_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))
