"""Divides each stage of an evaluation into shards, runs every shard once in one process, and merges the results."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from askvit.attacks import AttackOutput
from askvit.attacks.draws import SCORING_DRAW_COUNT, sample_predictions
from askvit.attacks.predictions import Predictions
from askvit.attacks.stages import Stage, StageKind
from askvit.attacks.state import mask_to_indices
from askvit.classifiers.counting import QueryLimitError
from askvit.evaluation import queries
from askvit.evaluation.checkpoint import EvaluationCheckpoint
from askvit.evaluation.context import EvalShard, EvaluationContext
from askvit.evaluation.result import Result
from askvit.evaluation.shard_result import AttackOutcome, ShardResult
from askvit.evaluation.tasks import AttackTask
from askvit.report.pictures import MAX_PICTURES, Picture, make_picture
from askvit.runtime.distributed import DistributedContext
from askvit.runtime.rng import fork_seeded_rng, make_generator
from askvit.storage.serialization import ProgressCallback
from askvit.threat_models.base import ThreatModel

logger = logging.getLogger(__name__)


@dataclass
class Scheduler:
    """Fills `result`, one stage at a time. Every process must run the same stages, and gets the whole result."""

    context: EvaluationContext
    result: Result
    distributed_context: DistributedContext
    checkpoint: EvaluationCheckpoint | None
    progress: ProgressCallback
    pictures: list[Picture] = field(default_factory=list)  # for the report

    def run_stage(self, stage: Stage, tasks: list[AttackTask], image_indices: Tensor) -> None:
        """Run each of `tasks` on those of `image_indices` that are classified correctly, and merge into `result`.

        An image that one task breaks is still attacked by the others, so that every `AttackResult` is complete.
        `image_indices` are in ascending order.
        """
        logger.debug("Stage %s has %d images in shards of %d.", stage.key, len(image_indices), self.context.shard_size)
        shards = image_indices.split(self.context.shard_size)
        local_results = self._run_local_shards(stage, tasks, shards)
        shard_results = self.distributed_context.all_gather_items(local_results)
        for shard_index, indices in enumerate(shards):
            self._merge_shard(stage, indices, shard_results[shard_index])

    def _run_local_shards(
        self, stage: Stage, tasks: list[AttackTask], shards: tuple[Tensor, ...]
    ) -> dict[int, ShardResult]:
        """Return the results of this process's shards by shard index, from the checkpoint if it has them."""
        local_shard_indices = self.distributed_context.get_local_indices(len(shards))
        shard_results = {}
        earlier_pictures = list(self.pictures)
        for finished_count, shard_index in enumerate(local_shard_indices):
            image_indices = shards[shard_index]
            shard_result = self.checkpoint.read_shard(stage, shard_index, image_indices) if self.checkpoint else None
            if shard_result is None or self._lacks_examples(shard_result):
                shard = self.context.load_shard(image_indices, stage.get_stream_index(shard_index))
                remaining_count = sum(len(shards[index]) for index in local_shard_indices[finished_count:])
                with (
                    fork_seeded_rng(self.context.options.seed + shard.stream_index, self.context.classifier.device),
                    queries.share_queries(self.context, len(shard.indices) / remaining_count),
                ):
                    shard_result = ShardResult(self._predict_clean(shard), outcomes=[], pictures=[])
                    for fraction in self._run_tasks(tasks, shard, shard_result, earlier_pictures):
                        self.progress(stage.description, (finished_count + fraction) / len(local_shard_indices))
                if self.checkpoint:
                    self.checkpoint.write_shard(stage, shard_index, image_indices, shard_result)
                    queries.clear_journal(self.context)
            shard_results[shard_index] = shard_result
            earlier_pictures += shard_result.pictures
        self.progress(stage.description, 1)
        return shard_results

    def _lacks_examples(self, shard_result: ShardResult) -> bool:
        """Return whether this evaluation keeps examples, and the one that stored `shard_result` did not."""
        keeps_examples = self.result.adversarial_images is not None
        return keeps_examples and any(outcome.examples is None for outcome in shard_result.outcomes)

    def _merge_shard(self, stage: Stage, image_indices: Tensor, shard_result: ShardResult) -> None:
        if stage.kind is StageKind.EVALUATION:
            self.result.clean_predictions[image_indices] = shard_result.predictions
            self.result.attacked_predictions[image_indices] = shard_result.predictions
        self.pictures = (self.pictures + shard_result.pictures)[:MAX_PICTURES]
        for outcome in shard_result.outcomes:
            self.result.add_outcome(outcome)

    def _predict_clean(self, shard: EvalShard) -> Predictions:
        """Return the predictions for the clean images, from an earlier stage if it has made them."""
        predictions = self.result.clean_predictions[shard.indices]
        if (predictions.predicted < 0).any():
            return self._predict(shard, shard.images).to_cpu()
        return predictions

    def _predict(self, shard: EvalShard, images: Tensor) -> Predictions:
        """Return the predictions for `images`, which are those of `shard` or their perturbations."""
        classifier = self.context.classifier
        if classifier.is_stochastic:
            ranks = self._draw_ranks[shard.indices].to(classifier.device)
            return sample_predictions(classifier, images, shard.labels, ranks)
        return Predictions.from_logits(classifier.compute_logits(images), shard.labels)

    @cached_property
    def _draw_ranks(self) -> Tensor:
        generator = make_generator(self.context.options.seed, 1, 2)
        return torch.randint(SCORING_DRAW_COUNT, (self.result.image_count,), generator=generator)

    def _score_candidates(self, queue: EvalShard, output: AttackOutput) -> AttackOutput:
        """Return `output` with a prediction for every candidate. On a stochastic model, fresh draws decide success."""
        if not self.context.classifier.is_stochastic:
            is_unbroken = ~output.broken
            # A search need not submit its strongest candidate to the verifier. A label has no margin to report.
            if is_unbroken.any() and not self.context.classifier.returns_labels:
                candidates = output.adversarial_images[is_unbroken]
                with suppress(QueryLimitError):  # the attack has reported it, and these predictions decide nothing
                    output.predictions[is_unbroken] = self._predict(queue.select(is_unbroken), candidates)
            return output
        predictions = self._predict(queue, output.adversarial_images)
        broken = predictions.predicted != queue.labels
        is_successful = broken if queue.targets is None else broken & (predictions.predicted == queue.targets)
        min_distance = output.min_distance.clamp_max(output.threat.eps).where(broken, torch.inf)
        return replace(
            output, predictions=predictions, broken=broken, is_successful=is_successful, min_distance=min_distance
        )

    def _run_tasks(
        self, tasks: list[AttackTask], shard: EvalShard, shard_result: ShardResult, earlier_pictures: list[Picture]
    ) -> Iterator[float]:
        """Append the outcomes and pictures to `shard_result`, and yield the fraction done before each attack.

        An example that is found within one eps counts for every larger eps, where its image is not attacked again.
        """
        is_correct = shard_result.predictions.predicted == shard.labels.cpu()
        run_count = sum(len(task.threat_models) for task in tasks)
        finished_count = 0
        for task in tasks:
            attack_result = self.result.attacks[task.attack_index]
            is_included = is_correct | task.includes_misclassified
            task_shard = shard.select(is_included)
            # Indexing copies this shard's entries, so `result` stays unchanged until the shards are merged.
            is_successful = attack_result.is_successful[task_shard.indices]
            min_distance = attack_result.min_distance[task_shard.indices]
            for threat in task.threat_models:
                yield finished_count / run_count
                finished_count += 1
                is_queued = ~(is_successful & threat.is_feasible(min_distance))
                if not is_queued.any():
                    continue
                queue = task_shard.select(is_queued)
                with queries.share_queries(self.context, 1 / (run_count - finished_count + 1)):
                    output, outcome = self._run_attack(task, queue, threat, is_correct[is_included][is_queued])
                is_successful[is_queued] |= outcome.is_successful
                min_distance[is_queued] = min_distance[is_queued].minimum(outcome.min_distance.float())
                shard_result.outcomes.append(outcome)

                caption = attack_result.attack
                if len(self.result.threat_models) > 1:
                    caption += f" at {threat}"
                existing_pictures = earlier_pictures + shard_result.pictures
                shard_result.pictures.extend(_make_pictures(caption, queue, output, existing_pictures))

    def _run_attack(
        self, task: AttackTask, queue: EvalShard, threat: ThreatModel, is_correct: Tensor
    ) -> tuple[AttackOutput, AttackOutcome]:
        pass_counter = self.context.classifier.pass_counter
        initial_counts = replace(pass_counter)
        start_time = time.perf_counter()
        with queries.reserve_scoring_queries(self.context, len(queue.indices)):
            output = task.run(queue, threat)
        output = self._score_candidates(queue, output)
        if task.includes_misclassified:
            _discard_candidates(output, ~is_correct)
        outcome = AttackOutcome(
            attack_index=task.attack_index,
            image_indices=queue.indices,
            broken=output.broken.cpu(),
            is_successful=output.is_successful.cpu(),
            has_zero_gradient=output.has_zero_gradient.cpu(),
            is_rejected=output.is_rejected.cpu(),
            min_distance=output.min_distance.cpu(),
            distance=output.distance.cpu(),
            predictions=output.predictions.to_cpu(),
            examples=None if self.result.adversarial_images is None else output.adversarial_images.cpu(),
            details={name: values.cpu() for name, values in output.details.items()},
            queries=output.queries.cpu(),
            broken_by=dict(output.broken_by),
            diagnostics=dict(output.diagnostics),
            forward_count=pass_counter.forward - initial_counts.forward,
            backward_count=pass_counter.backward - initial_counts.backward,
            seconds=time.perf_counter() - start_time,
        )
        return output, outcome


def _discard_candidates(output: AttackOutput, mask: Tensor) -> None:
    """Record the images where `mask` (N,) is true as not attacked."""
    output.broken[mask] = False
    output.is_successful[mask] = False
    output.min_distance[mask] = torch.inf
    output.predictions.margin[mask] = torch.inf


def _make_pictures(
    caption: str, queue: EvalShard, output: AttackOutput, existing_pictures: list[Picture]
) -> list[Picture]:
    """Return pictures of evenly spaced broken images that have none yet, up to `MAX_PICTURES` in total."""
    pictured_indices = torch.tensor([picture["image"] for picture in existing_pictures], dtype=torch.long)
    is_candidate = output.broken.cpu() & ~torch.isin(queue.indices, pictured_indices)
    rows = mask_to_indices(is_candidate)
    stride = max(len(rows) // MAX_PICTURES, 1)
    free_count = max(MAX_PICTURES - len(existing_pictures), 0)
    pictures = []
    for row in rows[::stride][:free_count].tolist():
        predicted = int(output.predictions.predicted[row])
        index = int(queue.indices[row])
        picture = make_picture(index, caption, queue.images[row], output.adversarial_images[row], predicted)
        pictures.append(picture | {"confidence": float(output.predictions.confidence[row].nan_to_num())})
    return pictures
