"""Formats the help of `askvit train`."""

from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel
from rich.console import Console, ConsoleOptions

from askvit.options import RECIPE_DEFAULTS


def format_train_help(console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
    """Render `panel` with the default recipe's values as the defaults of the options that it sets."""
    entries = [_add_recipe_default(entry) for entry in panel.entries]
    DefaultFormatter()(console, options, panel.copy(entries=entries))


def _add_recipe_default(entry: HelpEntry) -> HelpEntry:
    for name, value in RECIPE_DEFAULTS.items():
        if f"--{name.replace('_', '-')}" in entry.positive_names:
            return entry.copy(default=str(value))
    return entry
