"""The checkpoint of an unfinished run, and the status of a run directory.

The checkpoint holds the complete resume state and is replaced atomically. Every other file is derived from it and
written after it, so a run that is killed at any moment can resume. A run is finished once its checkpoint is deleted.
"""

import hashlib
from itertools import count
from pathlib import Path
from typing import Any

from askvit.errors import InputError, format_option
from askvit.models import runs
from askvit.options import DATA_OPTIONS
from askvit.storage.locking import is_locked
from askvit.storage.resume_state import CorruptFileError, read_resume_state
from askvit.storage.serialization import RUN_FILE

CHECKPOINT_FILE = "checkpoint.askvit"
TENSOR_KEYS = ("learner", "best", "last", "initial")


def get_default_directory(request: dict[str, Any]) -> Path:
    """Return the first directory named after the hash of `request` that is neither finished nor locked."""
    request_hash = hashlib.sha256(repr(request).encode()).hexdigest()[:8]
    directories = (Path("runs", f"train-{request_hash}-{number}") for number in count(1))
    return next(directory for directory in directories if not is_finished(directory) and not is_locked(directory))


def is_finished(directory: Path) -> bool:
    output_files = (RUN_FILE, runs.BEST_WEIGHTS_FILE, runs.LAST_WEIGHTS_FILE)
    has_outputs = any((directory / name).exists() for name in output_files)
    return has_outputs and not (directory / CHECKPOINT_FILE).exists()


def require_unfinished(directory: Path) -> None:
    if is_finished(directory):
        raise InputError(
            f"{directory} holds a finished run, and runs are never overwritten. Choose another {format_option('out')}."
        )


def read_checkpoint_summary(directory: Path) -> dict[str, Any] | None:
    """Return the checkpoint without its tensors, or None if there is none. This needs no lock."""
    if (checkpoint := _load_checkpoint(directory, mmap=True)) is None:
        return None
    return {key: value for key, value in checkpoint.items() if key not in TENSOR_KEYS}


def read_checkpoint(directory: Path, request: dict[str, Any]) -> dict[str, Any] | None:
    """Return the checkpoint, or None if there is none.

    Raises:
        InputError: If it is corrupt, or was written for another `request`.
    """
    if (checkpoint := _load_checkpoint(directory)) is None:
        return None
    stored_request = checkpoint["request"]
    names = (request.keys() | stored_request.keys()) - set(DATA_OPTIONS)  # the digest of the data covers those
    if changed_names := sorted(name for name in names if request.get(name) != stored_request.get(name)):
        raise InputError(
            f"{directory} holds an unfinished run with other {' and '.join(changed_names)}. Repeat its command to "
            f"resume it, or choose another {format_option('out')}."
        )
    return checkpoint


def _load_checkpoint(directory: Path, mmap: bool = False) -> dict[str, Any] | None:
    try:
        return read_resume_state(directory / CHECKPOINT_FILE, "request", mmap=mmap)
    except CorruptFileError as error:
        raise CorruptFileError(
            f"{str(error).rstrip('.')}. Start from the run's weights with {format_option('model', str(directory))} "
            f"and another {format_option('out')}."
        ) from error
