"""What an unfinished job needs to resume: tensors and plain values, in a file from which no code can run."""

from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from askvit.errors import InputError, get_first_line
from askvit.storage.serialization import FORMAT_VERSION, require_supported_version, write_atomically


class CorruptFileError(InputError):
    """A file that askvit wrote can no longer be parsed."""


def write_resume_state(path: Path, content: dict[str, Any]) -> None:
    buffer = BytesIO()
    torch.save({"format_version": FORMAT_VERSION} | content, buffer)
    write_atomically(path, buffer.getvalue())


def read_resume_state(path: Path, required_key: str, mmap: bool = False) -> dict[str, Any] | None:
    """Return the content of `path` on the CPU, or None if there is no such file.

    Raises:
        CorruptFileError: If it cannot be parsed, or lacks `required_key`.
        InputError: If its format version is newer than this askvit's.
    """
    if not path.exists():
        return None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # the type of the error depends on where the parser meets the corruption
        raise CorruptFileError(f"{path} is corrupt: {get_first_line(error)}") from error
    if not isinstance(content, dict) or not {"format_version", required_key} <= content.keys():
        raise CorruptFileError(f"{path} is corrupt: it has no {required_key!r}.")
    require_supported_version(path, content["format_version"])
    return content
