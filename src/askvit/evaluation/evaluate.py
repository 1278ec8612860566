"""`askvit.evaluate`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from askvit.attacks import Attack, AutoAttack, Verdict
from askvit.attacks.predictions import Predictions
from askvit.attacks.registry import AttackSpecs, resolve_attacks
from askvit.attacks.stages import Stage, StageKind
from askvit.data.examples import ExampleSet, is_example_set, read_examples
from askvit.errors import InputError, format_option
from askvit.evaluation import queries
from askvit.evaluation.black_box import discard_label_scores, starts_from_surrogate
from askvit.evaluation.checkpoint import EvaluationCheckpoint, make_checkpoint
from askvit.evaluation.context import EvaluationContext, open_evaluation_context
from askvit.evaluation.corruptions import adapt_to_corruptions, add_corruption_result
from askvit.evaluation.corruptions_published import open_corruption_set
from askvit.evaluation.diagnostics import get_chance_warning, get_notes, get_warnings
from askvit.evaluation.masking import ScheduledMaskingTest
from askvit.evaluation.result import Result
from askvit.evaluation.scheduler import Scheduler
from askvit.evaluation.tasks import add_attack_task, add_example_tasks
from askvit.models.loading import ModelSource, get_model_name
from askvit.options import AttackOptions
from askvit.runtime.distributed import DistributedContext, init_distributed
from askvit.runtime.pixel_conversion import to_float
from askvit.storage.locking import lock_directory
from askvit.storage.serialization import ProgressCallback, ignore_progress
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import make_threat_models

FULL_SUITES = (Verdict(), AutoAttack())  # only these give a reliable result; their subclasses do not


def evaluate(
    model: ModelSource,
    data: Any = None,
    *,
    attacks: AttackSpecs | None = None,
    transfer_from: ModelSource | None = None,
    prior: ModelSource | None = None,
    max_queries: int | None = None,
    out: str | PathLike[str] | None = None,
    keep_examples: bool = False,
    sharded: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Result:
    """Measure the accuracy of `model` on `data`, clean and under attack.

    Args:
        model: A module, a run directory, a function that returns scores or labels, or anything else that
            `askvit.load` takes.
        data: A path, the name of a data set, a pair of images and labels, a torch dataset, or an example set. By
            default the data that the model was trained on, without its training images.
        attacks: Names, `Attack` objects or functions. By default "verdict", or "pgd" with `transfer_from` or `target`.
        transfer_from: The model to make the examples on. The result then has a `transfer_accuracy`, and no
            `robust_accuracy`. For a function without gradients, the examples start a direct search instead.
        prior: A model with gradients, for the attacks that use a surrogate.
        max_queries: For a function, the number of images that it may be called on in total.
        out: The directory for result.json and report.html. An interrupted evaluation resumes from it.
        keep_examples: Keep the examples in memory, as the result's `adversarial_images`.
        sharded: Share the images among the processes of `torchrun`, which must all make this call.
        progress: Called with a description and the fraction done.
        **options: The fields of `AttackOptions`, such as `eps`, `norm` and `limit`. A list as `eps` gives a curve.

    Returns:
        The accuracies, the outcome for each image, and whether the measurement is reliable.

    Raises:
        InputError: If the model, the data or an option is invalid, or if `out` is in use or holds another evaluation.
    """
    attack_options = AttackOptions(**options)
    distributed_context = init_distributed() if sharded else DistributedContext()
    is_targeted = attack_options.target is not None
    examples = read_examples(data) if is_example_set(data) else None
    if examples and (attacks or transfer_from or is_targeted):
        raise InputError(
            f"{data} holds finished examples. Remove {format_option('attacks')}, {format_option('transfer_from')} and "
            f"{format_option('target')}."
        )
    default_attack = "pgd" if transfer_from is not None or is_targeted else "verdict"
    resolved_attacks = resolve_attacks(attacks, default_attack)
    corruption_set, attack_options = open_corruption_set(data, attack_options, resolved_attacks)
    if attack_options.eps is not None:  # an invalid eps is reported before any image is read
        make_threat_models(attack_options.eps, attack_options.norm, threat=attack_options.threat)
    query_counter = queries.make_query_counter(max_queries, out, distributed_context)

    with (
        open_evaluation_context(
            model, data, attack_options, progress, examples, query_counter, corruption_set=corruption_set
        ) as context,
        queries.open_resume_directory(context, out, distributed_context) as directory,
    ):
        threat_models = context.make_threat_models(examples.threat if examples else None)
        direct_attacks: list[Attack] = resolved_attacks if attacks else [Verdict()]
        if transfer_from is not None and starts_from_surrogate(context, direct_attacks, threat_models[-1]):
            context.notes.append(f"The search started from examples made on {get_model_name(transfer_from)}.")
            resolved_attacks = direct_attacks
            prior = transfer_from
            transfer_from = None
        return evaluate_context(
            context,
            threat_models,
            resolved_attacks,
            examples=examples,
            transfer_from=transfer_from,
            prior=prior,
            out=directory,
            writes_result=out is not None,
            keep_examples=keep_examples,
            distributed_context=distributed_context,
            progress=progress,
        )


def evaluate_context(
    context: EvaluationContext,
    threat_models: list[ThreatModel],
    attacks: list[Attack],
    *,
    examples: ExampleSet | None = None,
    transfer_from: ModelSource | None = None,
    prior: ModelSource | None = None,
    out: str | PathLike[str] | None = None,
    writes_result: bool = True,
    keep_examples: bool = False,
    distributed_context: DistributedContext | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Result:
    """Evaluate a model and images that are loaded already. `evaluate` describes the arguments."""
    distributed_context = distributed_context or DistributedContext()
    with context.load_surrogate(prior) as surrogate, context.load_surrogate(transfer_from) as source_model:
        threat = threat_models[-1]
        if examples or not threat.eps:
            attacks = []
        direct_attacks = attacks if source_model is None else []
        inspection = context.inspect_model(threat, is_attacked=bool(direct_attacks))
        runner = replace(context.make_runner(threat, surrogate), discrete_steps=inspection.discrete_steps)

        result = _make_empty_result(context, threat_models)
        result.discrete_steps = list(inspection.discrete_steps)
        if keep_examples:
            clean_images = to_float(context.data.read(context.preprocessing))
            result.adversarial_images = clean_images.to("cpu", context.classifier.dtype, copy=True)
        if examples:
            result.transfer_from = examples.source_model
            tasks = add_example_tasks(result, runner, context, examples)
        else:
            if transfer_from is not None:
                result.transfer_from = get_model_name(transfer_from)
            tasks = [add_attack_task(result, runner, attack, source_model) for attack in attacks]
            tasks = [adapt_to_corruptions(task, result, context) for task in tasks]

        checkpoint = None
        if out is not None:
            checkpoint = make_checkpoint(Path(out).expanduser(), context, result, [surrogate, source_model])
        with lock_output_directory(checkpoint, distributed_context):
            scheduler = Scheduler(context, result, distributed_context, checkpoint, progress)
            with queries.record_queries(context, result, checkpoint, distributed_context):
                scheduler.run_stage(Stage(StageKind.EVALUATION), tasks, torch.arange(result.image_count))
                # No longer search makes the result reliable if the model is at chance or depends on its batch.
                if not get_chance_warning(result) and not inspection.is_batch_dependent:
                    for task, attack in zip(tasks, direct_attacks, strict=False):
                        if type(attack) is Verdict:
                            ScheduledMaskingTest.create(scheduler, runner, task).run()

            discard_label_scores(context, result, scheduler.pictures)
            result.warnings = get_warnings(context, result, inspection)
            result.notes += get_notes(context, result)
            add_corruption_result(result, context)
            has_full_suite = any(attack in FULL_SUITES for attack in direct_attacks)
            result.reliable = has_full_suite and not result.warnings
            if checkpoint and writes_result and distributed_context.is_main_process:
                record = result.to_dict() | {"data_path": context.data_path, "inputs": context.inputs}
                record["fit"] = context.preprocessing.to_dict()
                checkpoint.write_result(record, scheduler.pictures)
    return result


def _make_empty_result(context: EvaluationContext, threat_models: list[ThreatModel]) -> Result:
    data = context.data
    target = context.options.target
    return Result(
        model=context.model.metadata.name,
        data=data.title,
        threat_models=threat_models,
        transfer_from=None,
        target=None if target is None else str(target),
        class_names=list(data.class_names or map(str, range(context.classifier.num_classes))),
        rows=data.rows,
        names=data.get_names(),
        digests=[digest.hex() for digest in context.digests],
        copy_groups=context.copy_groups,
        labels=data.labels,
        clean_predictions=Predictions.create_unknown(data.labels),
        attacked_predictions=Predictions.create_unknown(data.labels),
        attacks=[],
        notes=[*context.model.metadata.notes, *context.notes],
        model_hash=context.model_hash,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


@contextmanager
def lock_output_directory(
    checkpoint: EvaluationCheckpoint | None, distributed_context: DistributedContext
) -> Iterator[None]:
    """Lock and validate the directory of `checkpoint`, if there is one, in the main process. The others wait."""
    with ExitStack() as stack:
        if checkpoint:
            if distributed_context.is_main_process:
                stack.enter_context(lock_directory(checkpoint.directory))
                checkpoint.validate_directory()
            distributed_context.all_reduce_sum(0)  # a barrier: no process writes before the directory is validated
        yield
