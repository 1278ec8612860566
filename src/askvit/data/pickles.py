"""CIFAR's Python batches and mini-ImageNet's cache files. Both are pickles, read by a restricted unpickler."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from askvit.data.arrays import check_unpacked_size, from_arrays
from askvit.data.dataset import ImageSet
from askvit.errors import InputError, get_first_line

ALLOWED_DTYPE_CODES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")


def load_cifar_batches(title: str, batch_paths: list[Path], metadata_path: Path) -> ImageSet:
    """Return the images in `batch_paths`, with the class names in `metadata_path`. CIFAR-100 has fine labels."""
    with _open_pickle(metadata_path) as content:
        class_names = [str(name) for name in content.get("fine_label_names") or content["label_names"]]
    image_batches = []
    label_batches = []
    for path in batch_paths:
        with _open_pickle(path) as content:
            image_batches.append(_to_array(content["data"]).reshape(-1, 3, 32, 32))
            label_key = "fine_labels" if "fine_labels" in content else "labels"
            label_batches.append(_to_array(content[label_key]))
    return from_arrays(title, np.concatenate(image_batches), np.concatenate(label_batches), class_names)


def load_mini_imagenet_cache(path: Path) -> ImageSet:
    with _open_pickle(path) as content:
        images = _to_array(content["image_data"])
        labels_by_index: dict[int, str] = {}
        for class_name, indices in content["class_dict"].items():
            labels_by_index |= dict.fromkeys(_to_array(indices).tolist(), str(class_name))
        labels = [labels_by_index[index] for index in range(len(images))]
    return from_arrays(str(path), images, labels)


class _DataType:
    """Replaces numpy.dtype."""

    def __init__(self, code: str, *flags: Any) -> None:
        if code not in ALLOWED_DTYPE_CODES:
            raise pickle.UnpicklingError(f"it contains an array of the unsupported dtype {code!r}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = ">" if state[1] == ">" else "<"
        self.code = byte_order + self.code[-2:]


class _Array:
    """Replaces numpy.ndarray, whose constructors can be made to read arbitrary memory."""

    def __init__(self, *arguments: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran_order, content = state[-4:]
        self.values = _from_buffer(content, dtype, shape, "F" if is_fortran_order else "C")


def _from_buffer(content: Any, dtype: _DataType, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if isinstance(content, str):  # Python 2 pickled bytes as text
        content = content.encode("latin1")
    return np.frombuffer(content, str(dtype.code)).reshape(shape, order=order)


def _to_array(value: Any) -> np.ndarray:
    if isinstance(value, list) and not all(type(item) is int for item in value):
        raise TypeError("it contains a list with items that are not integers")
    if isinstance(value, _Array):
        return value.values
    return np.asarray(value)


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only the globals that plain arrays, lists and dicts need, and each to a replacement."""

    def find_class(self, module: str, name: str) -> Any:
        replacements: dict[str, Any] = {
            "numpy.dtype": _DataType,
            "numpy.ndarray": None,
            "numpy._reconstruct": _Array,
            "numpy._frombuffer": lambda *arguments: _from_buffer(*arguments),
            "numpy.scalar": lambda dtype, content: _from_buffer(content, dtype, (), "C").item(),
            "_codecs.encode": lambda text, encoding: text.encode("latin1"),
            "collections.OrderedDict": lambda: {},
            "collections.defaultdict": lambda factory: {},
            "builtins.list": None,
            "__builtin__.list": None,
        }
        package = module.partition(".")[0]
        key = f"{package}.{name}"
        if key not in replacements:
            raise pickle.UnpicklingError(f"it imports {module}.{name}, and askvit runs no code from a data file")
        return replacements[key]


@contextmanager
def _open_pickle(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the dict in the pickle at `path`, with text keys. Any error in the block is raised as an InputError."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Unpack the data set again.")
    check_unpacked_size(path, path.stat().st_size)
    try:
        with path.open("rb") as file:
            content = _RestrictedUnpickler(file, encoding="latin1").load()
        yield {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # the type of the error depends on where the parser meets the corruption
        raise InputError(f"{path} is not a whole pickle of plain arrays: {get_first_line(error)}.") from error
