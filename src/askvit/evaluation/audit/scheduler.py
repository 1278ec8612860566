"""Divides an audit's time among its threat models, and runs their evaluations."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from askvit.attacks import Verdict
from askvit.evaluation.audit.checkpoint import AuditCheckpoint
from askvit.evaluation.audit.sampling import PilotTiming, measure_forward_seconds, run_pilot, sample_images
from askvit.evaluation.audit.threats import AuditedThreat
from askvit.evaluation.context import EvaluationContext
from askvit.evaluation.evaluate import evaluate_context
from askvit.evaluation.result import Result
from askvit.report.records import CLEAN
from askvit.runtime.deadline import DeadlineExceeded, check_deadline, set_deadline
from askvit.storage.serialization import ProgressCallback

logger = logging.getLogger(__name__)

RESERVED_FRACTION = 0.5  # of the later evaluations' time, which an evaluation that overruns its own cannot take
TYPICAL_FORWARD_COUNT = 400  # the cost of attacking one image, in forward passes


@dataclass(frozen=True)
class AuditScheduler:
    context: EvaluationContext
    checkpoint: AuditCheckpoint
    start_time: float  # this and `deadline` are values of `time.monotonic`
    deadline: float
    progress: ProgressCallback

    def run(self, threats: Sequence[AuditedThreat]) -> None:
        """Run the unfinished evaluations of `threats`. Each gets an equal part of the time that remains.

        The fastest run first, so that the time which they leave goes to the slower ones.
        """
        checkpoint = self.checkpoint
        queue = [threat for threat in threats if not (threat.unsupported_reason or checkpoint.is_finished(threat.name))]
        resumed_threats = [threat for threat in queue if checkpoint.get_sample_size(threat.name)]
        new_threats = [threat for threat in queue if not checkpoint.get_sample_size(threat.name)]
        for index, threat in enumerate(resumed_threats):
            self._run_evaluation(threat, len(queue) - index)

        if new_threats and new_threats[0].name == CLEAN:  # even the shortest audit has a clean accuracy
            self._run_new_threats(new_threats[:1], len(new_threats))
            del new_threats[0]
        self._run_new_threats(new_threats, len(new_threats))

    def _run_new_threats(self, threats: Sequence[AuditedThreat], remaining_count: int) -> None:
        """Plan and run `threats`, which are the first of the `remaining_count` evaluations."""
        self._warm_up(threats)
        image_count = len(self.context.data)
        timings: dict[str, PilotTiming] = {}
        for threat in threats:
            seconds = self._get_remaining_seconds() / remaining_count
            if seconds <= 0:
                return
            evaluate_sample = partial(self._evaluate_pilot_sample, threat)
            forward_count = 1 if threat.name == CLEAN else TYPICAL_FORWARD_COUNT
            guessed_seconds = forward_count * self._forward_seconds
            timings[threat.name] = run_pilot(evaluate_sample, image_count, seconds, guessed_seconds)
            logger.debug("The pilot of %s: %s", threat.name, timings[threat.name])

        for index, threat in enumerate(sorted(threats, key=lambda threat: timings[threat.name].seconds_per_image)):
            seconds = self._get_remaining_seconds() / (remaining_count - index)
            timeout_seconds = self._get_timeout_seconds(remaining_count - index)
            if sample_size := timings[threat.name].get_sample_size(seconds, timeout_seconds, image_count):
                self.checkpoint.write_sample_size(threat.name, sample_size)
                self._run_evaluation(threat, remaining_count - index)

    def _warm_up(self, threats: Sequence[AuditedThreat]) -> None:
        """Inspect and optimize the model, so that no pilot counts that as its time for each image."""
        context = self.context
        labels = context.data.labels[: len(context.sample)].to(context.classifier.device)
        with suppress(DeadlineExceeded), set_deadline(self.deadline):
            for threat in threats:
                check_deadline()
                is_attacked = threat.name != CLEAN
                context.inspect_model(threat.threat, is_attacked)
                if is_attacked:
                    context.make_runner(threat.threat, None).make_state(Verdict(), context.sample, labels, 0)

    def _evaluate_pilot_sample(self, threat: AuditedThreat, image_count: int) -> int:
        stream_name = f"pilot of {image_count} for {threat.threat.norm}"
        result = self._evaluate_sample(threat, image_count, stream_name, f"Timing {threat.name}", None)
        return int(result.clean.sum())

    def _run_evaluation(self, threat: AuditedThreat, remaining_count: int) -> None:
        """Evaluate the stored sample of `threat`, which is the first of the `remaining_count` evaluations."""
        image_count = self.checkpoint.get_sample_size(threat.name)
        description = f"Evaluating {threat.name} on {image_count:,} images"
        try:
            with set_deadline(time.monotonic() + self._get_timeout_seconds(remaining_count)):
                output_directory = self.checkpoint.directory / threat.name
                self._evaluate_sample(threat, image_count, threat.name, description, output_directory)
        except DeadlineExceeded:
            logger.info("%s timed out. The same command resumes it.", description)

    def _evaluate_sample(
        self, threat: AuditedThreat, image_count: int, stream_name: str, description: str, output_directory: Path | None
    ) -> Result:
        def report_progress(stage_description: str, stage_fraction: float) -> None:
            elapsed_fraction = (time.monotonic() - self.start_time) / (self.deadline - self.start_time)
            self.progress(description, min(elapsed_fraction, 1))

        check_deadline()
        indices = sample_images(self.context.data.labels, image_count, self.context.options.seed, stream_name)
        sample_context = self.context.select_images(indices)
        return evaluate_context(
            sample_context, threat.threat_models, [Verdict()], out=output_directory, progress=report_progress
        )

    @cached_property
    def _forward_seconds(self) -> float:
        return measure_forward_seconds(self.context.classifier, self.context.sample)

    def _get_timeout_seconds(self, remaining_count: int) -> float:
        """Return the timeout of the first of the `remaining_count` evaluations."""
        later_fraction = (remaining_count - 1) / remaining_count
        return self._get_remaining_seconds() * (1 - RESERVED_FRACTION * later_fraction)

    def _get_remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()
