"""The command line. Each command imports its implementation when it runs, so that `--help` does not import torch."""

import os
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError

from askvit import __version__
from askvit.cli import (
    attack,
    audit,
    certify,
    compare,
    demo,
    evaluate,
    explain,
    export,
    models,
    predict,
    study,
    terminal,
    train,
)
from askvit.cli.help import format_train_help
from askvit.cli.parameters import apply_config_file
from askvit.errors import InputError, use_flag_names

INPUT_ERROR_EXIT_CODE = 2
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "train": train.run_train,
    "evaluate": evaluate.run_evaluate,
    "audit": audit.run_audit,
    "certify": certify.run_certify,
    "compare": compare.run_compare,
    "attack": attack.run_attack,
    "predict": predict.run_predict,
    "explain": explain.run_explain,
    "export": export.run_export,
    "study": study.run_study,
    "models": models.list_models,
}

app = App(
    name="askvit",
    help="From labeled images to a hardened classifier and a robustness report.",
    version=__version__,
    result_action="return_value",
    exit_on_error=False,
    print_error=False,
    config=apply_config_file,
)
for index, (name, command) in enumerate(COMMANDS.items()):
    app.command(command, name=name, sort_key=index)
app["train"].help_formatter = format_train_help
app["certify"].help_formatter = certify.format_certify_help


def main(arguments: Sequence[str] | None = None) -> None:
    is_main_process = os.environ.get("RANK", "0") == "0"
    try:
        with use_flag_names(), terminal.configure_output(is_main_process):
            app(arguments)
    except (InputError, CycloptsError, OSError) as error:
        sys.stderr.write(terminal.escape_controls(f"askvit: {error}\n"))
        sys.exit(INPUT_ERROR_EXIT_CODE)
