"""Attack tasks: the function that fills each `AttackResult`, and the threat models at which it runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from askvit.attacks import Attack, AttackOutput
from askvit.attacks.runner import AttackRunner
from askvit.classifiers.module import ModuleClassifier
from askvit.data.examples import ExampleSet
from askvit.errors import InputError, format_option
from askvit.evaluation.context import EvalShard, EvaluationContext
from askvit.evaluation.result import AttackResult, Result
from askvit.threat_models.base import ThreatModel


@dataclass(frozen=True)
class AttackTask:
    attack_index: int  # into `Result.attacks`
    run: Callable[[EvalShard, ThreatModel], AttackOutput]  # gets only correctly classified images
    threat_models: list[ThreatModel]  # in ascending order of eps
    includes_misclassified: bool = False  # if so, `run` gets all images, and of the misclassified only `details` count


def run_direct_attack(runner: AttackRunner, attack: Attack, shard: EvalShard, threat: ThreatModel) -> AttackOutput:
    runner = replace(runner, threat=threat)
    return runner.run(attack, shard.images, shard.labels, shard.stream_index, shard.targets)


def run_transfer_attack(
    runner: AttackRunner, source_model: ModuleClassifier, attack: Attack, shard: EvalShard, threat: ThreatModel
) -> AttackOutput:
    """Run every step of `attack` on `source_model`, and verify the last iterate on the model of `runner`."""
    runner = replace(runner, threat=threat)
    source_runner = replace(runner, reference_model=source_model)
    output = source_runner.run(attack, shard.images, shard.labels, shard.stream_index, shard.targets, stop_early=False)
    return runner.verify_examples(output.adversarial_images, shard.images, shard.labels, shard.targets)


def add_attack_task(
    result: Result, runner: AttackRunner, attack: Attack, source_model: ModuleClassifier | None
) -> AttackTask:
    """Append an empty `AttackResult` for `attack` to `result`, and return the task that fills it.

    The attack is transferred from `source_model`, unless that is None.

    Raises:
        InputError: If `attack` does not support the model, the threat model or the target.
    """
    is_targeted = result.target is not None
    is_direct = source_model is None
    if source_model is None:
        runner.check_compatibility(attack, is_targeted, is_direct)
        run_attack = partial(run_direct_attack, runner, attack)
    else:
        replace(runner, reference_model=source_model).check_compatibility(attack, is_targeted, is_direct)
        run_attack = partial(run_transfer_attack, runner, source_model, attack)

    threat_models = [threat for threat in result.threat_models if threat.eps]
    if is_direct and attack.ignores_eps:  # its distances decide every smaller eps
        threat_models = [result.threat]
    has_distances = is_direct and attack.is_minimum_norm
    attack_index = len(result.attacks)
    result.attacks.append(
        AttackResult.create_empty(str(attack), attack.get_settings(), result.image_count, has_distances)
    )
    return AttackTask(attack_index, run_attack, threat_models)


def add_example_tasks(
    result: Result, runner: AttackRunner, context: EvaluationContext, examples: ExampleSet
) -> list[AttackTask]:
    """Append an empty `AttackResult` for each attack of `examples`, and return the tasks that verify its files.

    Raises:
        InputError: If `result` has another threat model than `examples`.
    """
    if result.threat_models != [examples.threat]:
        raise InputError(
            f"{examples.directory} was made at {examples.threat}, not {result.threat}. "
            f"Remove {format_option('eps')} and {format_option('norm')}."
        )

    def verify_stored_examples(attack_index: int, shard: EvalShard, threat: ThreatModel) -> AttackOutput:
        stored_images = examples.get_adversarial_images(attack_index, context.data[shard.indices])
        adversarial_images = context.classifier.to_device(stored_images.read(context.preprocessing))
        return runner.verify_examples(adversarial_images, shard.images, shard.labels)

    tasks = []
    for attack_index, entry in enumerate(examples.attacks):
        result.attacks.append(
            AttackResult.create_empty(entry["attack"], entry["settings"], result.image_count, has_distances=False)
        )
        tasks.append(AttackTask(attack_index, partial(verify_stored_examples, attack_index), result.threat_models))
    return tasks
