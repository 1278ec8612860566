"""Chooses the images that fit into an audit's time.

A robust image takes far longer than a broken one, so a sample that ended at a timeout would depend on its own
outcome. Instead, a pilot run on an independent draw measures the time, and the sample size is fixed before the sample
is attacked. The pilot's outcomes are discarded.
"""

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.classifiers.module import ModuleClassifier
from askvit.data.dataset import ImageSet
from askvit.runtime.deadline import DeadlineExceeded, set_deadline
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.runtime.rng import make_generator

LIMITS = (50, 100, 200, 500, 1_000, 2_000, 5_000, 10_000)  # few, so that most audits of a data set read the same images
READ_TIMING_IMAGE_COUNT = 8
MAX_TIMED_BATCH_SIZE = 32

# Fractions of the seconds that one threat model has.
PILOT_FRACTION = 0.2
PILOT_TIMEOUT_FRACTION = 0.5
# On a fast model, one image measures the overhead of a step and not the throughput. So the first pilot run is larger.
MAX_FIRST_PILOT_COUNT = 32
MIN_PILOT_GROWTH = 2  # of the image count, from one pilot run to the next
MAX_PILOT_GROWTH = 4
SUFFICIENT_PILOT_COUNT = 16  # correctly classified images, whose mean time is a usable estimate
TIMEOUT_USAGE = 0.85  # the fraction of its timeout that a sample may take at the pessimistic estimate
TIMEOUT_FACTOR = 2  # a pilot run that timed out is assumed to have been half finished


@dataclass(frozen=True)
class PilotTiming:
    seconds: float = 0.0
    image_count: int = 0
    correct_count: int = 0  # the images that were attacked

    @property
    def seconds_per_image(self) -> float:
        return self.seconds / self.image_count

    def add_run(self, seconds: float, image_count: int, correct_count: int) -> PilotTiming:
        return PilotTiming(self.seconds + seconds, self.image_count + image_count, self.correct_count + correct_count)

    def get_sample_size(self, seconds: float, timeout_seconds: float, max_count: int) -> int:
        """Return the number of images that take `seconds` on average, and probably less than `timeout_seconds`."""
        relative_error = 1 / math.sqrt(max(self.correct_count, 1))  # of the mean of exponentially distributed times
        planned_seconds = max(min(seconds, TIMEOUT_USAGE * timeout_seconds / (1 + relative_error)), 0)
        if planned_seconds >= max_count * self.seconds_per_image:
            return max_count
        return int(planned_seconds / self.seconds_per_image)


def choose_limit(images: ImageSet, preprocessing: PreprocessConfig, seconds: float) -> int | None:
    """Return the number of `images` that can be read within `seconds`, or None if all can."""
    if len(images) <= LIMITS[0]:
        return None
    images[:1].read(preprocessing)  # the first read imports the decoder
    start_time = time.monotonic()
    images[1 : 1 + READ_TIMING_IMAGE_COUNT].read(preprocessing)
    seconds_per_image = (time.monotonic() - start_time) / READ_TIMING_IMAGE_COUNT
    if len(images) <= LIMITS[-1] and len(images) * seconds_per_image <= seconds:
        return None
    return max((limit for limit in LIMITS if limit * seconds_per_image <= seconds), default=LIMITS[0])


def measure_forward_seconds(classifier: ModuleClassifier, sample: Tensor) -> float:
    """Return the time of a forward pass, for one image of a batch of copies of `sample` (N, C, H, W)."""
    image_count = min(classifier.batch_size, MAX_TIMED_BATCH_SIZE)
    images = sample[torch.arange(image_count) % len(sample)]
    start_time = time.monotonic()
    classifier.compute_logits(images).cpu()
    return (time.monotonic() - start_time) / image_count


def sample_images(labels: Tensor, count: int, seed: int, stream_name: str) -> Tensor:
    """Return the sorted indices of a stratified sample. It contains every smaller sample of the same stream.

    So two audits share images for a paired test, although their sample sizes differ.
    """
    generator = make_generator(seed, zlib.crc32(stream_name.encode()))
    order = torch.randperm(len(labels), generator=generator)
    order = order[labels[order].argsort(stable=True)]
    sorted_labels = labels[order]
    class_counts = labels.bincount()
    class_starts = class_counts.cumsum(0) - class_counts
    offsets = torch.rand(len(class_counts), generator=generator)
    # The images of each class get evenly spaced positions in [0, 1), so every prefix has the classes' proportions.
    ranks = torch.arange(len(labels)) - class_starts[sorted_labels]
    positions = (ranks + offsets[sorted_labels]) / class_counts[sorted_labels]
    return order[positions.argsort(stable=True)[:count]].sort().values


def run_pilot(
    evaluate_sample: Callable[[int], int], max_count: int, seconds: float, guessed_seconds_per_image: float
) -> PilotTiming:
    """Time evaluations of a growing size, for about `PILOT_FRACTION` of `seconds`.

    Args:
        evaluate_sample: Evaluates this many new images, and returns how many of them are classified correctly.
        max_count: The number of images in the data.
        seconds: The time that the threat model has, this pilot included.
        guessed_seconds_per_image: Decides the size of the first run.
    """
    start_time = time.monotonic()
    timing = PilotTiming()
    affordable_count = int(PILOT_FRACTION * seconds / guessed_seconds_per_image)
    count = min(max(affordable_count, 1), MAX_FIRST_PILOT_COUNT, max_count)
    while True:
        run_start_time = time.monotonic()
        try:
            with set_deadline(start_time + PILOT_TIMEOUT_FRACTION * seconds):
                correct_count = evaluate_sample(count)
        except DeadlineExceeded:
            return timing.add_run(TIMEOUT_FACTOR * (time.monotonic() - run_start_time), count, 0)
        if correct_count >= SUFFICIENT_PILOT_COUNT:  # the smaller runs mostly measure the overhead of the steps
            timing = PilotTiming()
        timing = timing.add_run(time.monotonic() - run_start_time, count, correct_count)

        elapsed_seconds = time.monotonic() - start_time
        sample_seconds = seconds - elapsed_seconds
        has_enough_images = timing.correct_count >= min(SUFFICIENT_PILOT_COUNT, max_count / MAX_PILOT_GROWTH)
        if has_enough_images and timing.get_sample_size(sample_seconds, sample_seconds, max_count) == max_count:
            return timing
        remaining_seconds = PILOT_FRACTION * seconds - elapsed_seconds
        next_count = timing.get_sample_size(remaining_seconds, math.inf, min(MAX_PILOT_GROWTH * count, max_count))
        if not timing.correct_count and count < max_count:  # no image was attacked, so the time says nothing
            next_count = max(next_count, min(MIN_PILOT_GROWTH * count, max_count))
        elif next_count < MIN_PILOT_GROWTH * count:
            return timing
        count = next_count
