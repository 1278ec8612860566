"""`askvit.attack`: a reusable set of adversarial examples."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from askvit.attacks import Attack, AttackOutput, Verdict, losses
from askvit.attacks.calling import convert_examples
from askvit.attacks.gradient.ascent import make_cosine_schedule, run_projected_ascent
from askvit.attacks.in_memory import run_complete_attack
from askvit.attacks.registry import AttackSpecs, resolve_attacks
from askvit.attacks.runner import AttackRunner
from askvit.attacks.state import ActiveSet
from askvit.data.examples import CLEAN, ExampleSet, get_attack_directory_name, read_examples, write_images
from askvit.errors import InputError, format_option
from askvit.evaluation.context import EvaluationContext, open_evaluation_context
from askvit.models.loading import ModelSource
from askvit.options import AttackOptions
from askvit.runtime.pixel_conversion import to_uint8
from askvit.storage.locking import LOCK_FILE, lock_directory
from askvit.storage.serialization import EXAMPLES_FILE, ProgressCallback, ignore_progress, write_record
from askvit.threat_models.base import GradientThreatModel
from askvit.threat_models.lp import LpThreatModel, broadcast_per_sample
from askvit.threat_models.registry import make_threat_model

PROGRESS_DESCRIPTION = "Attacking"
STRENGTHENING_STEPS = 10
STRENGTHENING_STEP_SIZE = 0.5  # in multiples of eps


def attack(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str],
    attacks: AttackSpecs | None = None,
    prior: ModelSource | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> ExampleSet:
    """Attack every image without early stopping, and write the adversarial examples to `out` as 8-bit PNG files.

    Each example is verified again after it is quantized.

    Args:
        model: The source model: a module, a run directory, or anything else that `askvit.load` takes.
        data: The images, as for `evaluate`. By default the model's own data, without its training images.
        out: A directory that is empty or does not exist.
        attacks: Names, `Attack` objects or functions. By default "pgd". "verdict" breaks the most images of this model.
        prior: A model with gradients, for the attacks that use a surrogate.
        progress: Called with a description and the fraction done.
        **options: The fields of `AttackOptions`, such as `eps`, `norm` and `limit`.

    Returns:
        The example set in `out`, which `evaluate` and `train` can read.

    Raises:
        InputError: If the model, the data or an option is invalid, if `eps` is below 1/255, or if `out` is in use or
            not empty.
    """
    attack_options = AttackOptions(**options)
    resolved_attacks = resolve_attacks(attacks, "pgd")
    output_directory = Path(out).expanduser()
    with (
        open_evaluation_context(model, data, attack_options, progress) as context,
        context.load_surrogate(prior) as surrogate,
    ):
        threat = make_threat_model(
            attack_options.eps,
            attack_options.norm,
            context.model.metadata.threat,
            threat=attack_options.threat,
            shape=context.preprocessing.shape,
        )
        if not isinstance(threat, LpThreatModel):
            raise InputError(
                f"Example sets hold perturbations of a norm, not {threat}. For its examples, call "
                "askvit.evaluate with keep_examples=True."
            )
        if threat.eps * 255 < 1 - 1e-6:
            raise InputError(
                f"8-bit files cannot hold a perturbation of {threat}. {format_option('eps')} must be at least 1/255."
            )
        channel_count = context.preprocessing.shape[0]
        if channel_count not in (1, 3):
            raise InputError(f"Example sets hold grayscale or RGB images, not {channel_count} channels.")
        runner = context.make_runner(threat, surrogate)
        if Verdict() in resolved_attacks:
            inspection = context.inspect_model(threat, is_attacked=True)
            runner = replace(runner, discrete_steps=inspection.discrete_steps)
        for resolved_attack in resolved_attacks:
            runner.check_compatibility(resolved_attack, targeted=attack_options.target is not None, direct=True)

        with lock_directory(output_directory):
            if any(path.name != LOCK_FILE for path in output_directory.iterdir()):
                raise InputError(f"{out} is not empty. Choose another {format_option('out')}.")
            entries = _write_examples(output_directory, context, runner, resolved_attacks, progress)
            # The manifest is written last, so that a set that has one is complete.
            write_record(output_directory / EXAMPLES_FILE, _make_manifest(context, runner, entries))
    return read_examples(output_directory)


def _write_examples(
    output_directory: Path,
    context: EvaluationContext,
    runner: AttackRunner,
    attacks: list[Attack],
    progress: ProgressCallback,
) -> list[dict[str, Any]]:
    """Write the clean and the adversarial images, and return the manifest's entry for each of `attacks`."""
    entries: list[dict[str, Any]] = [
        {"attack": str(attack), "settings": attack.get_settings(), "adversarial": [], "lost_to_rounding": 0}
        for attack in attacks
    ]
    to_device = context.classifier.to_device
    image_count = len(context.data)
    for shard_index, indices in enumerate(torch.arange(image_count).split(context.shard_size)):
        shard = context.load_shard(indices, shard_index)
        first_index = int(indices[0])
        progress(PROGRESS_DESCRIPTION, first_index / image_count)
        clean_levels = to_uint8(shard.images)
        clean_images = to_device(clean_levels)  # the perturbation is measured from the clean image as it is stored
        write_images(output_directory / CLEAN, clean_levels, first_index)
        for attack_index, (attack, entry) in enumerate(zip(attacks, entries, strict=True)):
            output = run_complete_attack(
                runner, attack, clean_images, shard.labels, shard_index, shard.targets, stop_early=False
            )
            adversarial_levels, is_adversarial = _quantize_examples(runner, attack, output, shard.labels)
            write_images(output_directory / get_attack_directory_name(attack_index), adversarial_levels, first_index)
            entry["adversarial"] += is_adversarial.int().tolist()
            entry["lost_to_rounding"] += int((output.broken & ~is_adversarial).sum())
    progress(PROGRESS_DESCRIPTION, 1)
    return entries


def _quantize_examples(
    runner: AttackRunner, attack: Attack, output: AttackOutput, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the examples of `output` as uint8 (N, C, H, W), and whether each is still adversarial.

    A suite stops at the decision boundary, where rounding would undo many examples, so they are moved beyond it first.
    """
    classifier = runner.reference_model

    def quantize_and_verify(examples: Tensor) -> tuple[Tensor, Tensor]:
        levels = convert_examples(examples, output.images, runner.threat, torch.uint8)
        return levels, runner.verify_examples(classifier.to_device(levels), output.images, labels).broken

    levels, is_adversarial = quantize_and_verify(output.adversarial_images)
    if not attack.is_suite or not classifier.is_differentiable or not isinstance(runner.threat, GradientThreatModel):
        return levels, is_adversarial
    active = ActiveSet(x=output.adversarial_images, clean=output.images)
    schedule = make_cosine_schedule(runner.threat, STRENGTHENING_STEPS, STRENGTHENING_STEP_SIZE)
    run_projected_ascent(active, schedule, lambda _: classifier.compute_gradient(active.x, losses.margin, labels)[1])
    stronger_levels, is_stronger = quantize_and_verify(active.x)
    return stronger_levels.where(broadcast_per_sample(is_stronger), levels), is_adversarial | is_stronger


def _make_manifest(context: EvaluationContext, runner: AttackRunner, entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "threat": runner.threat.to_dict(),
        "source_model": context.model.metadata.name,
        "source_weights": context.model_hash,
        "data": context.data.title,
        "target": context.options.target,
        "seed": context.options.seed,
        "fit": context.preprocessing.to_dict(),
        "class_names": context.data.class_names,
        "labels": context.data.labels.tolist(),
        "names": context.data.get_names(),
        "attacks": entries,
    }
