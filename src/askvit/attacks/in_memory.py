"""Runs an attack on one shard outside an evaluation, with the masking test if it is the verdict."""

import logging
import time
from dataclasses import astuple, dataclass

from torch import Tensor

from askvit.attacks.base import Attack
from askvit.attacks.output import AttackOutput
from askvit.attacks.predictions import Predictions
from askvit.attacks.runner import AttackRunner
from askvit.attacks.stages import Stage, StageKind
from askvit.attacks.state import mask_to_indices
from askvit.attacks.suites import masking
from askvit.attacks.suites.verdict import Verdict
from askvit.threat_models.base import ThreatModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _InMemoryMaskingTest(masking.MaskingTest):
    """Updates the images, the success flags and the diagnostics of `output`."""

    output: AttackOutput
    labels: Tensor
    shard_index: int
    seconds_per_pass: float

    def get_seconds_per_pass(self) -> float:
        return self.seconds_per_pass

    def get_robust_indices(self, threat: ThreatModel, has_gradient: bool) -> Tensor:
        return mask_to_indices(~self.output.broken & (self.output.has_zero_gradient != has_gradient)).cpu()

    def run_attack(self, kind: StageKind, attack: Attack, indices: Tensor, threat_index: int | None) -> None:
        output = self.output
        indices = indices.to(self.labels.device)
        labels = self.labels[indices]
        stream_index = Stage(kind).get_stream_index(self.shard_index)
        stage_output = self.runner.run(attack, output.images[indices], labels, stream_index)
        new_margins = self._compute_margins(stage_output.adversarial_images, labels)
        has_lower_margin = new_margins < self._compute_margins(output.adversarial_images[indices], labels)
        is_stronger = stage_output.broken | has_lower_margin
        output.adversarial_images[indices[is_stronger]] = stage_output.adversarial_images[is_stronger]
        output.broken[indices] = stage_output.broken
        output.is_successful[indices] = stage_output.is_successful
        self.diagnostics.update(stage_output.diagnostics)

    def _compute_margins(self, images: Tensor, labels: Tensor) -> Tensor:
        return Predictions.from_logits(self.runner.reference_model.compute_logits(images), labels).margin


def run_complete_attack(
    runner: AttackRunner,
    attack: Attack,
    images: Tensor,
    labels: Tensor,
    shard_index: int,
    targets: Tensor | None,
    stop_early: bool,
) -> AttackOutput:
    """Run `attack` as `runner.run` does. A suite always stops early, and the verdict continues with its checks."""
    pass_counter = runner.reference_model.pass_counter
    initial_pass_count = sum(astuple(pass_counter))
    start_time = time.perf_counter()
    output = runner.run(attack, images, labels, shard_index, targets, stop_early or attack.is_suite)
    if type(attack) is not Verdict or not runner.threat.eps:
        return output

    pass_count = max(sum(astuple(pass_counter)) - initial_pass_count, 1)
    seconds_per_pass = (time.perf_counter() - start_time) / pass_count
    diagnostics = output.diagnostics
    _InMemoryMaskingTest(runner, [runner.threat], diagnostics, output, labels, shard_index, seconds_per_pass).run()
    has_blocking_step = any(not step.is_bypassed for step in runner.discrete_steps)
    if masking.is_masked(diagnostics) or diagnostics[masking.WITHOUT_GRADIENT] or has_blocking_step:
        logger.warning(
            "The model's gradients are masked or missing, so an attack made for this model may break more images. "
            "askvit.evaluate names the cause."
        )
    return output
