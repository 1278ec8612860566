"""`askvit attack`."""

from pathlib import Path
from typing import Annotated

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, to_keywords
from askvit.options import AttackOptions
from askvit.storage.serialization import make_output_path


def run_attack(
    model: str,
    /,
    *,
    data: str | None = None,
    attacks: str | None = None,
    out: Path | None = None,
    prior: str | None = None,
    options: Annotated[AttackOptions | None, FLATTEN] = None,
) -> None:
    """Write a reusable set of adversarial examples.

    Args:
        model: The source model: a run directory, timm:NAME, hf:ORG/NAME or file.py:function.
        data: Images in any supported layout, or cifar10, cifar100, mini-imagenet or digits. By default the run's data.
        attacks: Such as pgd (the default) or mdi2fgsm,bim. Each generates one example of every image.
        out: An empty directory for the example set. By default a new one under runs/.
        prior: The surrogate model whose gradients guide prgf.
    """
    output_directory = out or make_output_path("examples")
    with terminal.show_progress() as progress:
        examples = askvit.attack(
            model, data, attacks=attacks, prior=prior, out=output_directory, progress=progress, **to_keywords(options)
        )
    for record in examples.attacks:
        terminal.print_lines(
            f"{record['attack']}: {sum(record['adversarial']):,} of {len(examples.clean):,} stored images are "
            f"adversarial for {model} within {examples.threat}. {record['lost_to_rounding']:,} more were lost to "
            "rounding to 8 bits."
        )
    terminal.print_lines(f"Next: askvit evaluate MODEL --data {output_directory}")
