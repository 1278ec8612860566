"""`askvit demo`."""

from pathlib import Path
from typing import Any

import askvit
from askvit.cli import terminal
from askvit.storage.serialization import REPORT_FILE, make_output_path

EPS = 0.15  # between two and three of the 17 gray levels of the digits data set
TEST_IMAGE_COUNT = 120
SWITCHES = {"widths": 32, "depths": 1, "heads": 2}  # one block is enough for 8 x 8 pixels
RECIPES: dict[str, dict[str, Any]] = {
    "plain": {"eps": 0, "epochs": 3, "switches": SWITCHES},
    "hardened": {"eps": EPS, "epochs": 5, "attack_steps": 2, "switches": SWITCHES},
}


def run_demo(*, out: Path | None = None) -> None:
    """Train a plain and a hardened ASK-ViT on handwritten digits, attack both, and write the report.

    Args:
        out: The directory for both runs and the report. By default a new one under runs/.
    """
    from askvit.report.evaluation import write_report

    output_directory = (out or make_output_path("demo")).expanduser()
    for name, recipe in RECIPES.items():
        run_directory = output_directory / name
        terminal.print_lines(f"Training the {name} model.")
        with terminal.show_progress() as progress:
            model = askvit.train("ask_vit_nano", "digits", out=run_directory, progress=progress, **recipe)
            result = askvit.evaluate(model, eps=EPS, first=TEST_IMAGE_COUNT, out=run_directory, progress=progress)
        terminal.print_lines(
            f"The {name} model: {result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust at "
            f"{result.threat}, on {result.image_count} held-out images."
        )
    write_report(output_directory, [output_directory / name for name in RECIPES])
    terminal.print_lines(f"Report: {output_directory / REPORT_FILE}")
