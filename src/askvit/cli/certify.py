"""`askvit certify`."""

from pathlib import Path
from typing import Annotated

from cyclopts.help import DefaultFormatter, HelpPanel
from rich.console import Console, ConsoleOptions

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, to_keywords
from askvit.options import CertifyOptions
from askvit.storage.serialization import make_output_path

INAPPLICABLE_FLAGS = {"--norm", "--threat", "--target", "--eot-samples", "--precision"}  # inherited from `evaluate`


def run_certify(
    model: str,
    /,
    *,
    data: str | None = None,
    out: Path | None = None,
    options: Annotated[CertifyOptions | None, FLATTEN] = None,
) -> None:
    """Prove a lower bound on the L2 robust accuracy of a model's smoothed classifier.

    The smoothed classifier returns the class that the model predicts most often under Gaussian noise, and
    `askvit predict --smoothed` runs it. Train the model with --objective gaussian first. The same command with the
    same --out resumes. Under torchrun, the images are split across the processes.

    Args:
        model: The base model, as for `askvit evaluate`.
        data: Images in any supported layout, or a data set's name. By default the run's data.
        out: The directory for certificate.json and certificate.html. By default a new one under runs/.
    """
    from askvit.report.certification import CERTIFICATE_REPORT_FILE, summarize_certification
    from askvit.runtime.distributed import init_distributed

    distributed = init_distributed()
    output_directory = distributed.broadcast_object((out or make_output_path("certify")).expanduser())
    keywords = to_keywords(options)
    with terminal.show_progress(is_enabled=distributed.is_main_process) as progress:
        result = askvit.certify(model, data, out=output_directory, sharded=True, progress=progress, **keywords)
    if not distributed.is_main_process:
        return

    terminal.print_lines(*(f"Warning: {warning}" for warning in result.warnings))
    terminal.print_lines(*summarize_certification(result.to_dict()), *result.notes)
    terminal.print_lines(f"Report: {output_directory / CERTIFICATE_REPORT_FILE}")


def format_certify_help(console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
    """Render `panel` without `INAPPLICABLE_FLAGS`."""
    entries = [entry for entry in panel.entries if INAPPLICABLE_FLAGS.isdisjoint(entry.positive_names)]
    DefaultFormatter()(console, options, panel.copy(entries=entries))
