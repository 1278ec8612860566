"""A file lock that prevents two processes from writing to one directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from askvit.errors import InputError, format_option
from askvit.storage.serialization import make_directory

LOCK_FILE = ".lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. The operating system releases the lock if the process dies.

    Raises:
        InputError: If the lock is held already.
    """
    lock = FileLock(make_directory(directory) / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"Another process is working in {directory}. Wait for it, or choose another {format_option('out')}."
        ) from error
    try:
        yield
    finally:
        lock.release()
        (directory / LOCK_FILE).unlink(missing_ok=True)


def is_locked(directory: Path) -> bool:
    if not (directory / LOCK_FILE).exists():
        return False
    try:
        with FileLock(directory / LOCK_FILE, timeout=0):
            return False
    except Timeout:
        return True
