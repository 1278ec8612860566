"""The one exception for a user's mistake, and the checks that raise it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any

import msgspec

_is_command_line = ContextVar("is_command_line", default=False)


class InputError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Make `format_option` spell options as the command line does."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def format_option(name: str, value: Any = None) -> str:
    """Spell the option `name` for a message: `--image-size 32` on the command line, `image_size=32` in Python.

    Without a `value`, that is `--image-size` or `image_size`.
    """
    if not _is_command_line.get():
        return name if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    return f"--{flag}" if value is None or value is True else f"--{flag} {value}"


def require_choice(what: str, value: Any, choices: Collection[Any]) -> None:
    if value in choices:
        return
    names = [str(choice) for choice in choices]
    close = get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise InputError(f"Unknown {what} {value!r}.{hint} Choose from: {format_items(names, max_count=30) or 'none'}.")


def require_type(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to `annotation`, which may carry `msgspec.Meta` bounds. Text is never parsed."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}. {error}.") from error


def require_positive(**values: float | None) -> None:
    """None stands for a default and passes."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | float) and 0 < value < float("inf")):
            raise InputError(f"{format_option(name)} must be a number above 0, not {value!r}.")


def require_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        hint = f" Did you mean {value / 100:g}?" if 1 < value <= 100 else ""
        raise InputError(f"{format_option(name)} must be a fraction from 0 to 1, not {value:g}.{hint}")


def require_package(name: str, purpose: str, packages: str | None = None) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"{purpose} cannot do without {name}. Install it: pip install {packages or name}") from error


def format_items(items: Collection[Any], max_count: int = 5) -> str:
    shown = ", ".join(str(item) for item in list(items)[:max_count])
    return shown if len(items) <= max_count else f"{shown} and {len(items) - max_count:,} more"


def get_first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
