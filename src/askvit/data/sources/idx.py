"""IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from askvit.data.arrays import check_unpacked_size, from_arrays
from askvit.data.dataset import ImageSet
from askvit.data.inventory import Directory
from askvit.data.reading import DataOptions, Reading
from askvit.data.sources.containers import find_container_files, read_one_file_per_split
from askvit.errors import InputError

IMAGE_FILE_NAME = re.compile(r"images([-.])idx3-ubyte(\.gz)?$", re.IGNORECASE)


def read(root: Directory, options: DataOptions) -> Reading | None:
    files = find_container_files(root, lambda file: bool(IMAGE_FILE_NAME.search(file.name)))
    files = [file for file in files if file.suffix != ".gz" or file.with_suffix("") not in files]
    return read_one_file_per_split("IDX files", files, load_idx)


def load_idx(image_path: Path) -> ImageSet:
    label_name = IMAGE_FILE_NAME.sub(r"labels\1idx1-ubyte", image_path.name).lower()
    label_paths = [path for path in image_path.parent.iterdir() if path.name.lower().removesuffix(".gz") == label_name]
    if not label_paths:
        raise InputError(f"{image_path} has no labels. Put {label_name} beside it.")
    return from_arrays(str(image_path), _read_array(image_path, 3), _read_array(label_paths[0], 1))


def _read_array(path: Path, dimension_count: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic_number, *shape = np.frombuffer(file.read(4 + 4 * dimension_count), ">u4").tolist()
            if magic_number != 0x800 + dimension_count:
                raise ValueError(f"unexpected magic number {magic_number:#x}")
            check_unpacked_size(path, math.prod(shape))
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file of 8-bit values. Download it again.") from error
