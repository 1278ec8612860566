"""File names that start with the class, as in cat.0.jpg or great_pyrenees_12.jpg. Used only on request."""

import re
from functools import partial
from pathlib import Path

from askvit.data.files import build_labelled_set
from askvit.data.inventory import Directory
from askvit.data.reading import DataOptions, Reading, Splits, UnlabelledSplitError, defer_error
from askvit.data.sources.class_directories import find_split_directories
from askvit.errors import InputError, format_items

LAYOUT = "file-names"
_CLASS_AND_NUMBER = re.compile(r"(.+?)[ ._-]+\(?\d+\)?|(.*\D)\d+")


def read(root: Directory, options: DataOptions) -> Reading | None:
    if options.layout != LAYOUT or not root.image_count:
        return None
    splits: Splits = {}
    image_count = 0
    for item in find_split_directories(root, LAYOUT):
        path = item.directory.path
        matches = {image: _CLASS_AND_NUMBER.fullmatch(Path(image).stem) for image in item.directory.list_images()}
        labels = {image: match[1] or match[2] for image, match in matches.items() if match}
        if unmatched_images := [image for image in matches if image not in labels]:
            error_type = InputError if labels else UnlabelledSplitError
            message = f"{path} has file names that are not a class and a number: {format_items(unmatched_images)}."
            splits[item.split] = defer_error(error_type(message))
        else:
            splits[item.split] = partial(build_labelled_set, str(path), labels)
            image_count += len(labels)
    return Reading("classes in file names", splits, used_image_count=image_count)
