"""Versioned files, written atomically. docs/formats.md describes them."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from askvit.errors import InputError, format_option

FORMAT_VERSION = 1
RUN_FILE = "run.json"
RESULT_FILE = "result.json"
EXAMPLES_FILE = "examples.json"
REPORT_FILE = "report.html"
TRAINING_REPORT_FILE = "training.html"

type StrPath = str | os.PathLike[str]
# Long jobs call this with a description for display and the completed fraction, from 0 to 1.
type ProgressCallback = Callable[[str, float], None]


def ignore_progress(description: str, completed_fraction: float) -> None:
    """The default `ProgressCallback`."""


def make_output_path(name: str) -> Path:
    """Return a new path under runs/. Its random suffix distinguishes jobs that start in the same second."""
    return Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def make_directory(path: StrPath) -> Path:
    directory = Path(path).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another {format_option('out')}.") from error
    return directory


def require_new_path(path: Path) -> None:
    if path.exists():
        raise InputError(
            f"{path} exists already, and is not overwritten. Remove it, or choose another {format_option('out')}."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, flush it to disk, and rename it to `path`."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_record(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | record, indent=1, allow_nan=False)
    write_atomically(path, text.encode())


def require_supported_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version={version}, but this askvit reads up to {FORMAT_VERSION}. Upgrade askvit."
        )


@contextmanager
def open_record(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the JSON record at `path`.

    Raises:
        InputError: If it cannot be read, or if the `with` block fails on a missing or malformed field.
    """
    try:
        record = json.loads(path.read_bytes())
        require_supported_version(path, record["format_version"])
        yield record
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by askvit: {error!r}.") from error
