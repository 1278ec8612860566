"""`askvit export`."""

from pathlib import Path
from typing import Annotated

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, to_keywords
from askvit.options import ThreatOptions


def run_export(
    model: str,
    /,
    *,
    out: Path = Path("model.onnx"),
    data: str | None = None,
    options: Annotated[ThreatOptions | None, FLATTEN] = None,
) -> None:
    """Export a model as one file that takes pixels in 0..1, and verify it against the original.

    Args:
        model: A run directory, timm:NAME, hf:ORG/NAME or file.py:function.
        out: The output file: .onnx, or .pt2 for torch.export.
        data: The images to verify it on. By default the run's data, or random images if there is none.
    """
    result = askvit.export(model, data, out=out, **to_keywords(options))
    source = f"images from {result.data}" if result.data else "random images"
    terminal.print_lines(
        f"Wrote {result.path}. On {result.image_count} {source}, clean and attacked at {result.threat}, its logits are "
        f"within {result.max_logit_difference:.1e} of the original's, and {result.matching_prediction_count} of "
        f"{2 * result.image_count} predictions agree."
    )
