"""`askvit predict`."""

from pathlib import Path
from typing import Annotated

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, to_keywords
from askvit.options import PredictOptions


def run_predict(
    model: str, /, *images: Path, out: Path | None = None, options: Annotated[PredictOptions | None, FLATTEN] = None
) -> None:
    """Classify image files.

    Args:
        model: A run directory, timm:NAME, hf:ORG/NAME or file.py:function.
        images: Image files, or directories of them.
        out: A CSV file to write instead of printing the table.
    """
    from askvit.inference.predict import make_prediction_table

    predictions = askvit.predict(model, images, out=out, **to_keywords(options))
    table = make_prediction_table(predictions)
    if out:
        terminal.print_lines(f"Wrote {len(table.rows):,} predictions to {out}.")
    else:
        terminal.print_table(table.header, table.rows)
