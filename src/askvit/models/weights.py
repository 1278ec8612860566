"""State dicts, and the files in which askvit stores them."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from askvit.errors import InputError, get_first_line
from askvit.storage.serialization import write_atomically

type StateDict = dict[str, Tensor]


def is_safetensors(path: Path) -> bool:
    """Decided by content, since links and copies have any name: the JSON header starts after its 8-byte length."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_state(path: Path) -> StateDict:
    """Return the tensors of a safetensors file."""
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, truncated or corrupt: {get_first_line(error)}.") from error


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata in the header of a safetensors file. A file in another format has none."""
    if not is_safetensors(path):
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def copy_state(network: nn.Module) -> StateDict:
    return {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in network.state_dict().items()
    }


def write_state(path: Path, state: StateDict, metadata: dict[str, str] | None = None) -> None:
    write_atomically(path, safetensors.torch.save(state, metadata))


def hash_weights(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if isinstance(value, Tensor) and not value.is_quantized:
            digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]
