"""Finds the one reading that accounts for a file or directory."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from askvit.data.dataset import ImageSet
from askvit.data.examples import is_example_set
from askvit.data.inventory import Directory, check_links, scan_directory
from askvit.data.pickles import load_mini_imagenet_cache
from askvit.data.reading import DataOptions, Reading, SplitLoader
from askvit.data.sources import class_directories, file_names, idx, label_tables, npz, parquet_files
from askvit.data.sources.corruption_files import CorruptionFiles, find_corruption_files
from askvit.data.split_names import ALL
from askvit.data.table_files import TABLE_SUFFIXES
from askvit.errors import InputError, format_items, format_option, require_choice

# Both tables map a layout's name to its module in `askvit.data.sources`.
# Files that contain the images. At most one of these may fit, and then no layout of image files.
CONTAINER_LAYOUTS: dict[str, str] = {
    "cifar": "cifar",
    "mini-imagenet-cache": "mini_imagenet_cache",
    "idx": "idx",
    "npz": "npz",
    "parquet": "parquet_files",
}
# Each of these accounts for all that the later ones would read, or raises an InputError.
IMAGE_FILE_LAYOUTS: dict[str, str] = {
    "cub": "cub",
    label_tables.LAYOUT: "label_tables",
    class_directories.CLASS_LAYOUT: "class_directories",
    class_directories.SPLIT_LAYOUT: "class_directories",
    file_names.LAYOUT: "file_names",
}
_DATA_SUFFIXES = {*TABLE_SUFFIXES, ".npz", ".mat"} - {".txt"}


def read_path(path: Path, options: DataOptions) -> Reading:
    """Return the reading of the file or directory at `path`.

    Raises:
        InputError: If no reading fits, or several do and `options` do not decide between them, or `path` is a published
            corruption set.
    """
    if options.layout:
        require_choice("layout", options.layout, _get_layouts())
    corruption_files = find_corruption_files(path)
    if corruption_files and not (corruption_files.is_severity_directory or options.layout or options.table):
        raise InputError(_describe_corruption_files(corruption_files))
    if path.is_file():
        return _read_file(path, options)
    if is_example_set(path):
        raise InputError(
            f"{path} is an example set. Pass it to evaluate as {format_option('data')}, or to train as "
            f"{format_option('examples')}."
        )
    root = _scan_root(path)
    check_links(root, _DATA_SUFFIXES)
    layout = options.layout or (label_tables.LAYOUT if options.table else None)
    try:
        reading = _read_layout(layout, root, options) if layout else _detect_reading(root, options)
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if reading is None:
        contents = f"no data in the layout {layout}" if layout else "no images"
        files = f" It contains {format_items([file.name for file in root.list_files()])}." if root.list_files() else ""
        raise InputError(
            f"{path} holds {contents}.{files} Put each class's images in a directory of its own, or list them in a "
            "CSV file with the header filename,label. Unpack archives first."
        )
    if corruption_files and corruption_files.is_severity_directory:
        reading = _mark_as_corrupted(reading, corruption_files)
    return _note_unused_files(reading, root)


def _describe_corruption_files(files: CorruptionFiles) -> str:
    message = (
        f"{files.root} is a {files.description}, and not an ordinary data set. Only evaluate reads it, with no "
        f"other threat model than {format_option('threat', 'corruptions')}."
    )
    if files.has_arrays:
        return message
    return f"{message} For other uses, pass one directory of classes, such as {next(iter(files.paths.values()))}."


def _mark_as_corrupted(reading: Reading, files: CorruptionFiles) -> Reading:
    """Return the `reading` of one corruption at one severity, with a note, and without a second resize and crop."""
    ((name, severity),) = files.paths
    note = f"The images are corrupted already, by {name} at severity {severity}, and count as the clean images."
    splits = {split: partial(_load_preprocessed, load) for split, load in reading.splits.items()}
    return replace(reading, splits=dict(splits), notes=(*reading.notes, note))


def _load_preprocessed(load: SplitLoader) -> ImageSet:
    return replace(load(), is_preprocessed=True)


def _get_layouts() -> dict[str, str]:
    return CONTAINER_LAYOUTS | IMAGE_FILE_LAYOUTS


def _read_layout(layout: str, root: Directory, options: DataOptions) -> Reading | None:
    module = import_module(f"askvit.data.sources.{_get_layouts()[layout]}")
    return module.read(root, options)


def _scan_root(path: Path) -> Directory:
    """Scan `path`. Images are keyed by their directory's path as text, which "." would be dropped from."""
    return scan_directory(path if path.parts else path.absolute())


def _read_file(path: Path, options: DataOptions) -> Reading:
    suffix = path.suffix.lower()
    if suffix == ".parquet" and parquet_files.contains_images(path):
        return Reading("parquet file", parquet_files.read_files(str(path), [path], ALL, options), has_columns=True)
    if suffix in TABLE_SUFFIXES:
        root = _scan_root(path.parent)
        reading = label_tables.read(root, replace(options, table=path.name))
        if reading is None:
            raise InputError(
                f"{path} has neither labels nor splits. Select a column with {format_option('label_column')}."
            )
        return reading
    if suffix == ".npz":
        return npz.read_file(path, options)
    if suffix == ".pkl":
        return Reading("mini-ImageNet cache file", {ALL: partial(load_mini_imagenet_cache, path)})
    if idx.IMAGE_FILE_NAME.search(path.name):
        return Reading("IDX file", {ALL: partial(idx.load_idx, path)})
    raise InputError(
        f"{path} is not a data set. Pass a directory, a table, or a parquet or npz file; unpack an archive."
    )


def _detect_reading(root: Directory, options: DataOptions) -> Reading | None:
    readings = {name: reading for name in CONTAINER_LAYOUTS if (reading := _read_layout(name, root, options))}
    for name in IMAGE_FILE_LAYOUTS:
        if reading := _read_layout(name, root, options):
            has_classes = name != class_directories.CLASS_LAYOUT or class_directories.count_classes(root) > 1
            if has_classes or not readings:  # a few figures beside a container are not a second data set
                readings[name] = reading
            break
    if len(readings) > 1:
        choices = " or ".join(format_option("layout", name) for name in readings)
        descriptions = " and as ".join(reading.description for reading in readings.values())
        raise InputError(f"{root.path} can be read as {descriptions}. Select one with {choices}.")
    return next(iter(readings.values()), None)


def _note_unused_files(reading: Reading, root: Directory) -> Reading:
    notes = []
    if (unused_count := root.image_count - reading.used_image_count) > 0:
        notes.append(f"Image files without a label or a split, which are not used: {unused_count:,}.")
    used_files = set(reading.used_files)
    unused_files = [
        file.relative_to(root.path)
        for file in root.list_files()
        if file.suffix.lower() in _DATA_SUFFIXES and file not in used_files
    ]
    if unused_files:
        notes.append(f"Other files that are not used: {format_items(unused_files)}.")
    return replace(reading, notes=(*reading.notes, *notes))
