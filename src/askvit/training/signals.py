"""Defers SIGINT and SIGTERM until the run is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_DEFERRED_INTERRUPTS = 2  # one Ctrl-C reaches a process twice: from the terminal, and from torchrun


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list of the signals received so far, and raise the first of them when the block exits.

    A third SIGINT raises KeyboardInterrupt immediately. Ignored signals stay ignored.
    """
    received_signals: list[int] = []
    original_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                original_handlers[number] = handler

    def record_signal(number: int, frame: object) -> None:
        received_signals.append(number)
        if received_signals.count(signal.SIGINT) > MAX_DEFERRED_INTERRUPTS:
            raise KeyboardInterrupt

    for number in original_handlers:
        signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)
    if received_signals:
        signal.raise_signal(received_signals[0])
