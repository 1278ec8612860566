"""`askvit explain`."""

from pathlib import Path
from typing import Annotated

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, RepeatedFlag, to_keywords
from askvit.options import ThreatOptions
from askvit.storage.serialization import make_output_path


def run_explain(
    model: str,
    image: Path,
    /,
    *,
    also: RepeatedFlag = None,
    views: str | None = None,
    block: int = -1,
    attack: str | None = None,
    adversarial: Path | None = None,
    out: Path | None = None,
    options: Annotated[ThreatOptions | None, FLATTEN] = None,
) -> None:
    """Plot a model's attention and feature maps for a clean image and its adversarial example.

    Args:
        model: A run directory, timm:NAME, hf:ORG/NAME or file.py:function.
        image: An image file.
        also: Another model for the same figure. May be repeated.
        views: Any of attention, features, cam, block, branches and projection. By default all that the model supports.
        block: The block that the attention, block and projection views show: from 1, or -1 for the last.
        attack: The attack that generates the example on each model: by default pgd under a norm, and otherwise verdict.
            --eps 0 omits the example.
        adversarial: An image file to show as the example instead of attacking.
        out: A .png, .pdf or .svg file. By default a new one under runs/.
    """
    output_path = out or make_output_path("explain").with_suffix(".png")
    explanations = askvit.explain(
        [model, *(also or [])],
        image,
        out=output_path,
        views=views,
        block=block,
        attack=attack,
        adversarial=adversarial,
        **to_keywords(options),
    )
    for explanation in explanations:
        captions = ". ".join(row.caption for row in explanation.get_rows())
        terminal.print_lines(f"{explanation.model}. {captions}.")
    terminal.print_lines(f"Figure: {output_path}")
