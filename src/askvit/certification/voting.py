"""Counts a base classifier's predictions under Gaussian noise."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import torch
from torch import Tensor

from askvit.classifiers.counting import PassCounter
from askvit.classifiers.eot import is_stochastic
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.outputs import predict_labels
from askvit.runtime.rng import make_generator

logger = logging.getLogger(__name__)

# Noise is drawn in blocks whose size depends on the image shape alone, so that the batch size changes no draw.
MAX_BLOCK_SIZE = 1024
MAX_BLOCK_VALUES = 2**23
PROBE_COPY_COUNT = 4


@dataclass(frozen=True)
class NoisyImages:
    """Images, each with a random stream of its own, so that its votes do not depend on the other images."""

    images: Tensor  # (N, C, H, W)
    generators: Sequence[torch.Generator]
    sigma: float

    def __len__(self) -> int:
        return len(self.images)

    def select(self, rows: Tensor) -> NoisyImages:
        """Return the images at `rows` (K,), which continue the same streams."""
        return NoisyImages(self.images[rows], [self.generators[row] for row in rows.tolist()], self.sigma)

    def sample_noise(self, row: int, sample_count: int) -> Tensor:
        """Return noise (sample_count, C, H, W) for one image."""
        noise = self.images.new_empty(sample_count, *self.images.shape[1:])
        return noise.normal_(0, self.sigma, generator=self.generators[row])


def make_probe_images(sample_images: Tensor, sigma: float) -> Tensor:
    """Return noisy copies of `sample_images`. Their labels show effects that are too small to change a clean one's."""
    images = sample_images.repeat(PROBE_COPY_COUNT, 1, 1, 1)
    return images + sigma * torch.randn(images.shape, generator=make_generator(0)).to(images)


def make_voting_classifier(classifier: ModuleClassifier, sample_images: Tensor, sigma: float) -> ModuleClassifier:
    """Return a variant of `classifier`, in full precision as given, whose predictions are independent votes.

    A stochastic model votes with single draws. It gets one call for each, since a random crop or resize is often
    drawn once for a whole batch, which would correlate the votes.
    """
    single_draw_classifier = replace(classifier, eot_samples=1)
    if not classifier.is_stochastic:
        images = make_probe_images(sample_images, sigma)
        compute_logits = replace(classifier, pass_counter=PassCounter()).compute_logits
        if not is_stochastic(compute_logits, images, compute_logits(images)):
            return single_draw_classifier
    logger.info("The model is stochastic, so it runs with batch_size=1, which keeps its votes independent.")
    return replace(single_draw_classifier, batch_size=1)


def iterate_votes(
    classifier: ModuleClassifier, noisy_images: NoisyImages, sample_count: int
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Draw `sample_count` votes for each image. The noisy images are neither clipped nor rounded.

    Yields:
        For each block of votes: the image's row, the noise (M, C, H, W), and the classes (M,), with -1 for NaN logits.
    """
    images = noisy_images.images
    block_size = max(min(sample_count, MAX_BLOCK_SIZE, MAX_BLOCK_VALUES // images.shape[1:].numel()), 1)
    blocks = (
        (row, noisy_images.sample_noise(row, min(block_size, sample_count - start)))
        for row in range(len(images))
        for start in range(0, sample_count, block_size)
    )
    for group in batched(blocks, max(classifier.batch_size // block_size, 1), strict=False):
        logits = classifier.compute_logits(torch.cat([images[row] + noise for row, noise in group]))
        block_labels = predict_labels(logits).split([len(noise) for _, noise in group])
        for (row, noise), labels in zip(group, block_labels, strict=True):
            yield row, noise, labels


def count_votes(classifier: ModuleClassifier, noisy_images: NoisyImages, sample_count: int) -> Tensor:
    """Return the counts (N, num_classes) of `sample_count` new votes, on the CPU. NaN logits vote for no class."""
    votes = torch.zeros(len(noisy_images), 1 + classifier.num_classes, dtype=torch.long, device=classifier.device)
    for row, _, labels in iterate_votes(classifier, noisy_images, sample_count):
        votes[row].index_add_(0, labels + 1, torch.ones_like(labels))
    return votes[:, 1:].cpu()
