"""mini-ImageNet's cache files, one pickle for each split."""

import re

from askvit.data.inventory import Directory
from askvit.data.pickles import load_mini_imagenet_cache
from askvit.data.reading import DataOptions, Reading
from askvit.data.sources.containers import find_container_files, read_one_file_per_split

_FILE_NAME = re.compile(r"mini.?imagenet.*\.pkl", re.IGNORECASE)


def read(root: Directory, options: DataOptions) -> Reading | None:
    files = find_container_files(root, lambda file: bool(_FILE_NAME.fullmatch(file.name)))
    return read_one_file_per_split("mini-ImageNet cache files", files, load_mini_imagenet_cache)
