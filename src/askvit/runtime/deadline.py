"""A cooperative timeout, which is checked before each batch that a model runs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


class DeadlineExceeded(BaseException):
    """Like `asyncio.CancelledError`, it is no `Exception`, so that no fallback for a model's errors handles it."""


@contextmanager
def set_deadline(deadline: float) -> Iterator[None]:
    """Make `check_deadline` raise once `time.monotonic()` is past `deadline`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    if time.monotonic() > _deadline.get():
        raise DeadlineExceeded
