"""CUB-200-2011: class directories under images/, and text files that give each image's split by its id."""

from functools import partial
from pathlib import Path

from askvit.data.files import build_labelled_set
from askvit.data.inventory import Directory
from askvit.data.reading import DataOptions, Reading, Splits
from askvit.errors import InputError, format_option, get_first_line

_FILE_NAMES = ("images.txt", "train_test_split.txt", "image_class_labels.txt", "classes.txt")


def read(root: Directory, options: DataOptions) -> Reading | None:
    directories = [item for item in root.walk() if set(_FILE_NAMES) <= {file.name for file in item.files}]
    if len(directories) != 1:
        return None
    path = directories[0].path
    files = [path / name for name in _FILE_NAMES]
    labels: dict[str, dict[str, str]] = {"train": {}, "test": {}}
    try:
        image_paths, training_flags, class_ids, class_names = map(_read_pairs, files)
        for image_id, image_path in image_paths.items():
            split = {"1": "train", "0": "test"}[training_flags[image_id]]
            labels[split][str(path / "images" / image_path)] = class_names[class_ids[image_id]]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"The CUB-200 text files in {path} are corrupt or inconsistent: {get_first_line(error)}. Unpack them "
            f"again, or select another {format_option('layout')}."
        ) from error
    splits: Splits = {
        split: partial(build_labelled_set, f"{path} ({split} split)", labels_by_path)
        for split, labels_by_path in labels.items()
        if labels_by_path
    }
    return Reading("CUB-200", splits, files, len(image_paths))


def _read_pairs(path: Path) -> dict[str, str]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())
