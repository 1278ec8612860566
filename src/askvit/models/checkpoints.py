"""Reads checkpoint files without running code from them: safetensors, and both formats of `torch.save`."""

import logging
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from askvit.errors import InputError, format_items, get_first_line
from askvit.models.weights import StateDict, is_safetensors

logger = logging.getLogger(__name__)

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
LEGACY_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
# No global of a file is ever imported. One of these also shows that the file was made to run code, so it is refused.
EXECUTING_GLOBALS = ("os.", "posix.", "nt.", "sys.", "subprocess.", "commands.", "builtins.exec", "builtins.eval")
MAX_NESTING_DEPTH = 6


def read_checkpoint(path: Path) -> dict[str, StateDict]:
    """Return each group of named tensors in the file under its dotted key path, which is "" for the top level.

    Raises:
        InputError: If the file is missing or corrupt, would run code, or contains no state dict.
    """
    if not path.is_file():
        raise InputError(f"No weights file at {path}.")
    skipped_globals: set[str] = set()
    try:
        content = _read_content(path, skipped_globals)
    except InputError as error:
        raise InputError(f"{path} {error}") from error
    except Exception as error:  # the type of the error depends on where the parser meets the corruption
        raise InputError(
            f"{path} is truncated, is not a weights file, or holds objects that askvit will not run "
            f"({get_first_line(error)}). Download it again, or save the model's state_dict()."
        ) from error
    entries = dict(_find_entries(content, ()))
    skipped_names = format_items(sorted(skipped_globals))
    if not entries and skipped_globals:
        raise InputError(
            f"{path} holds no state dict, only pickled objects that askvit will not run ({skipped_names}). Save the "
            "model's state_dict()."
        )
    if not entries:
        raise InputError(f"{path} holds no state dict. Save the model's state_dict().")
    if skipped_globals:
        logger.info("Skipped the objects in %s that are not tensors: %s.", path, skipped_names)
    return entries


def _read_content(path: Path, skipped_globals: set[str]) -> Any:
    if is_safetensors(path):
        return safetensors.torch.load_file(path)
    with path.open("rb") as file:
        is_legacy = LEGACY_MAGIC in file.read(32)
        file.seek(0)
        if is_legacy:
            return _read_legacy_content(file, path.stat().st_size, skipped_globals)
        skipped_globals.update(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        file.seek(0)
        with torch.serialization.safe_globals([(_get_stub(name), name) for name in skipped_globals]):
            return torch.load(file, map_location="cpu", weights_only=True)


def _find_entries(content: Any, key_path: tuple[str, ...]) -> Iterator[tuple[str, StateDict]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, dict) or len(key_path) > MAX_NESTING_DEPTH:
        return
    state = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if state:
        yield ".".join(key_path), state
    for key, value in content.items():
        yield from _find_entries(value, (*key_path, str(key)))


class _ObjectStub:
    """Replaces a pickled class or function, such as that of a NumPy scalar, and discards its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _MappingStub:
    """Replaces a subclass of dict, such as defaultdict or EasyDict, and keeps its items."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _get_stub(global_name: str) -> type:
    if global_name.replace("__builtin__", "builtins").startswith(EXECUTING_GLOBALS):
        raise InputError(f"calls {global_name}, which askvit will not run. Do not load it with other tools either.")
    if global_name.lower().endswith(("dict", "cfgnode")):
        return _MappingStub
    return _ObjectStub


def _read_legacy_content(file: BinaryIO, file_size: int, skipped_globals: set[str]) -> Any:
    """Read the format from before PyTorch 1.6, which `torch.load` accepts only with `weights_only=False`.

    The file is five pickles (magic number, version, platform, content, storage keys), then each storage's element
    count and bytes.
    """
    storages: dict[str, Tensor] = {}
    *_, content, storage_keys = [_LegacyUnpickler(file, file_size, storages, skipped_globals).load() for _ in range(5)]
    if sorted(storage_keys) != sorted(storages):
        raise pickle.UnpicklingError("the storage keys do not match the tensors")
    for key in storage_keys:
        storage = storages[key]
        element_count = int.from_bytes(file.read(8), "little")
        storage_bytes = bytearray(file.read(storage.nbytes))
        if element_count != len(storage) or len(storage_bytes) != storage.nbytes:
            raise pickle.UnpicklingError(f"storage {key} is truncated")
        if element_count:
            storage.copy_(torch.frombuffer(storage_bytes, dtype=storage.dtype))
    return content


class _LegacyUnpickler(pickle.Unpickler):
    """Imports nothing. Tensors become views of zero-filled `storages`, and other objects become stubs."""

    def __init__(self, file: BinaryIO, file_size: int, storages: dict[str, Tensor], skipped_globals: set[str]) -> None:
        super().__init__(file, encoding="latin1")
        self.unallocated_bytes = file_size
        self.storages = storages
        self.skipped_globals = skipped_globals

    def find_class(self, module: str, name: str) -> Any:
        global_name = f"{module}.{name}".replace("torch.cuda.", "torch.")
        if global_name in LEGACY_STORAGE_DTYPES:
            return LEGACY_STORAGE_DTYPES[global_name]
        if global_name == "collections.OrderedDict":
            return OrderedDict
        if global_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
        if global_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        self.skipped_globals.add(global_name)
        return _get_stub(global_name)

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> Any:
        if persistent_id[0] == "module":
            return _ObjectStub
        _, dtype, key, _, element_count, storage_view = persistent_id
        if key not in self.storages:
            self.unallocated_bytes -= element_count * dtype.itemsize
            if self.unallocated_bytes < 0:
                raise pickle.UnpicklingError("the tensors are larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        if storage_view is not None:
            raise pickle.UnpicklingError("storage views of PyTorch 0.3 are not supported")
        return self.storages[key]
