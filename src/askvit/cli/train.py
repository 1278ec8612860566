"""`askvit train`."""

from pathlib import Path
from typing import Annotated, Any

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, RepeatedFlag, to_keywords
from askvit.options import TrainOptions, parse_settings
from askvit.storage.serialization import RUN_FILE, TRAINING_REPORT_FILE, open_record


def run_train(
    *,
    data: str | None = None,
    model: str | None = None,
    out: Path | None = None,
    config: Path | None = None,
    switch: RepeatedFlag = None,
    options: Annotated[TrainOptions | None, FLATTEN] = None,
) -> None:
    """Train a model adversarially, and write a run directory.

    The same command resumes an interrupted run. Under torchrun, each batch is split across the processes (DDP).

    Args:
        data: Images in any supported layout, or cifar10, cifar100, mini-imagenet or digits.
        model: A name from `askvit models` (ask_vit_nano by default), a run directory, timm:NAME, hf:ORG/NAME or
            file.py:function.
        out: The run directory. By default a new one under runs/.
        config: A TOML file of these options. Flags override it.
        switch: An architecture option as name=value, such as mixer=se or depths=5,16,0. May be repeated.
    """
    from askvit.runtime.distributed import init_distributed

    is_main_process = init_distributed().is_main_process
    switches = parse_settings(switch or [])
    keywords: dict[str, Any] = {"out": out, "config": config, "switches": switches} | to_keywords(options)
    with terminal.show_progress(is_enabled=is_main_process, keep_history=True) as progress:
        metadata = askvit.train(model, data, progress=progress, **keywords).metadata
    if not is_main_process:
        return

    _print_run_summary(Path(metadata.name))
    next_command = "certify" if metadata.sigma else "evaluate"
    if metadata.architecture:
        terminal.print_lines(f"Next: askvit {next_command} {metadata.name}")
    else:
        terminal.print_lines(f"Next: askvit {next_command} {model} --weights {metadata.name}")


def _print_run_summary(run_directory: Path) -> None:
    from askvit.report.training import describe_validation

    with open_record(run_directory / RUN_FILE) as run:
        best_validation = describe_validation(run["history"][run["best"]], bool(run["config"]["eps"]))
        terminal.print_lines(f"Kept the best weights. {best_validation}.", *run["notes"])
        held_out_count = run["images"]["held_out"]
    if held_out_count:
        terminal.print_lines(
            f"The data has no test split, so {held_out_count:,} images were held out for `askvit evaluate`."
        )
    terminal.print_lines(f"Curves: {run_directory / TRAINING_REPORT_FILE}")
