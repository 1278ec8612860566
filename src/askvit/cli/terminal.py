"""All terminal output. User-supplied text is never interpreted as markup or control sequences."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from askvit.storage.serialization import ProgressCallback, ignore_progress

# The C0 and C1 controls except tab and line feed, and the bidirectional overrides.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
UNLIMITED_WIDTH = 10_000
SPEED_ESTIMATE_SECONDS = 600


def escape_controls(text: str) -> str:
    """Replace the characters that a terminal would interpret, such as ESC, with backslash escapes."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class TerminalLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _make_console(stderr=True).print(escape_controls(self.format(record)))


@contextmanager
def configure_output(is_main_process: bool) -> Iterator[None]:
    """Show askvit's log messages, and escape the characters that the console's encoding lacks."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("askvit")
    previous_level = logger.level
    handler = TerminalLogHandler()
    logger.setLevel(logging.INFO if is_main_process else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def print_lines(*lines: str) -> None:
    console = _make_console()
    for line in lines:
        console.print(escape_controls(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table without truncating it to the terminal's width, since it is often piped."""
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_controls, row))
    console = _make_console()
    console.width = UNLIMITED_WIDTH
    console.print(table)


@contextmanager
def show_progress(is_enabled: bool = True, keep_history: bool = False) -> Iterator[ProgressCallback]:
    """Yield a callback that displays progress on stderr. Descriptions are displayed, never interpreted.

    A terminal gets a progress bar, and with `keep_history` a permanent line for each new description. Any other
    stream gets only those lines, with the remaining time.
    """
    if not is_enabled:
        yield ignore_progress
        return
    console = _make_console(stderr=True)
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=SPEED_ESTIMATE_SECONDS,
        disable=not console.is_terminal,
    ) as progress_bar:
        task_id = progress_bar.add_task("", total=1)
        (task,) = progress_bar.tasks

        def update_progress(description: str, completed_fraction: float) -> None:
            line = escape_controls(description)
            is_repeated = line == task.description
            if completed_fraction < task.completed:  # a new phase has started
                progress_bar.reset(task_id)
            progress_bar.update(task_id, description=line, completed=completed_fraction)
            if is_repeated or (console.is_terminal and not keep_history):
                return
            if task.time_remaining and not console.is_terminal:
                line += f" ({completed_fraction:.0%}, about {task.time_remaining:.0f} s left)"
            console.print(line)

        yield update_progress


def _make_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
