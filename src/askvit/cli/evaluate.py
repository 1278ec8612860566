"""`askvit evaluate`."""

import sys
from pathlib import Path
from typing import Annotated

import askvit
from askvit.cli import terminal
from askvit.cli.parameters import FLATTEN, to_keywords
from askvit.errors import require_fraction
from askvit.options import AttackOptions
from askvit.report.gates import Requirement, check_requirement, describe_gate, write_gates
from askvit.report.summary import summarize_result
from askvit.storage.serialization import REPORT_FILE, make_output_path

FAILED_GATE_EXIT_CODE = 1


def run_evaluate(
    model: str,
    /,
    *,
    data: str | None = None,
    attacks: str | None = None,
    out: Path | None = None,
    require_robust: float | None = None,
    require_class_robust: float | None = None,
    transfer_from: str | None = None,
    prior: str | None = None,
    max_queries: int | None = None,
    options: Annotated[AttackOptions | None, FLATTEN] = None,
) -> None:
    """Measure clean and robust accuracy, and write a report.

    Several epsilons, as in --eps 2/255,4/255,8/255, give a robustness curve. The same command with the same --out
    resumes. Under torchrun, the images are split across the processes.

    Args:
        model: A run directory, a registered name, timm:NAME, hf:ORG/NAME or file.py:function.
        data: Images in any supported layout, a data set's name, or an example set. By default the run's data.
        attacks: Such as autoattack, or pgd:steps=50,square. By default verdict; pgd with --transfer-from or --target.
        out: The directory for result.json and report.html. By default a new one under runs/.
        require_robust: Exit with status 1 unless the result is reliable and the lower bound of its 95% confidence
            interval is at least this fraction, such as 0.6.
        require_class_robust: The same requirement for every class.
        transfer_from: Generate the adversarial examples on this other model. For a function without gradients, they
            start a direct search.
        prior: The surrogate model whose gradients guide prgf.
        max_queries: For a function, the number of images that it may be called on in total.
    """
    from askvit.report.evaluation import write_report
    from askvit.runtime.distributed import init_distributed

    require_fraction("require_robust", require_robust or 0)
    require_fraction("require_class_robust", require_class_robust or 0)
    distributed = init_distributed()
    output_directory = distributed.broadcast_object((out or make_output_path("evaluate")).expanduser())
    with terminal.show_progress(is_enabled=distributed.is_main_process) as progress:
        result = askvit.evaluate(
            model,
            data,
            attacks=attacks,
            transfer_from=transfer_from,
            prior=prior,
            max_queries=max_queries,
            out=output_directory,
            sharded=True,
            progress=progress,
            **to_keywords(options),
        )
    if not distributed.is_main_process:
        return

    record = result.to_dict()
    name = record["threat"]["norm"]
    requirements = [
        Requirement(name, min_accuracy, is_per_class)
        for min_accuracy, is_per_class in ((require_robust, False), (require_class_robust, True))
        if min_accuracy is not None
    ]
    gates = [check_requirement(requirement, record["threat"], record) for requirement in requirements]
    if gates:
        write_gates(output_directory, gates)
        write_report(output_directory, [output_directory])

    terminal.print_lines(*(f"Warning: {warning}" for warning in record["warnings"]))
    terminal.print_lines(*summarize_result(record), *record["notes"], f"Report: {output_directory / REPORT_FILE}")
    terminal.print_lines(*map(describe_gate, gates))
    if not all(gate["passed"] for gate in gates):
        sys.exit(FAILED_GATE_EXIT_CODE)
