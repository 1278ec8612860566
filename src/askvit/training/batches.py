"""The training batches.

A batch depends only on the seed and the step, so a run can resume at any step, and all processes together get exactly
the batch that a single process would.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, count, pairwise

import torch
from torch import Tensor

from askvit.classifiers.module import ModuleClassifier
from askvit.data.dataset import ImageSet
from askvit.data.workers import parallel_map
from askvit.runtime.distributed import DistributedContext
from askvit.runtime.pixels import concat_images
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.runtime.rng import make_generator
from askvit.threat_models.lp import LpThreatModel
from askvit.training.balancing import sample_balanced_indices

# The independent random streams of a run.
BATCH_STREAM = 1
SHUFFLE_STREAM = 2
DROPOUT_STREAM = 3


@dataclass(frozen=True)
class TrainBatch:
    """This process's slice of a global batch. Random values are sampled for the global batch and then sliced."""

    images: Tensor  # (N, C, H, W)
    labels: Tensor  # (N,)
    is_original: Tensor  # (N,), False for stored adversarial examples, which are neither augmented nor attacked
    global_size: int
    local_slice: slice
    generator: torch.Generator

    def sample_uniform(self, *shape: int) -> Tensor:
        """Return (N, *shape) values that are uniform in [0, 1)."""
        samples = torch.rand(self.global_size, *shape, generator=self.generator, device=self.images.device)
        return samples[self.local_slice]

    def sample_normal(self, *shape: int) -> Tensor:
        """Return (N, *shape) standard normal values."""
        samples = torch.randn(self.global_size, *shape, generator=self.generator, device=self.images.device)
        return samples[self.local_slice]

    def sample_perturbation(self, threat: LpThreatModel) -> Tensor:
        """Return random perturbations (N, C, H, W) within `threat`."""
        template = self.images[:1].expand(self.global_size, -1, -1, -1)
        return threat.sample_perturbation(template, self.generator)[self.local_slice]

    def get_global_indices(self) -> Tensor:
        """Return (N,) the index of each image in the global batch."""
        return torch.arange(self.global_size, device=self.images.device)[self.local_slice]


def iterate_batches(
    image_sets: Sequence[ImageSet],
    preprocessing: PreprocessConfig,
    classifier: ModuleClassifier,
    distributed: DistributedContext,
    batch_size: int,
    seed: int,
    first_step: int,
    balance: bool = False,
) -> Iterator[TrainBatch]:
    """Yield this process's slices of full batches of `batch_size`, indefinitely, starting at `first_step`.

    The first of `image_sets` holds the training images, and the others hold stored adversarial examples. With
    `balance`, an epoch has as many images as without, divided equally among the classes.
    """
    device = classifier.device
    local_slice = slice(distributed.rank, None, distributed.world_size)
    labels = torch.cat([image_set.labels for image_set in image_sets])
    is_encoded = any(image_set.source.encoded for image_set in image_sets)
    steps_per_epoch = len(labels) // batch_size
    read_images: Callable[[Tensor], Tensor] = partial(_read_images, image_sets, preprocessing)
    if not is_encoded and _fits_on_device(device, len(labels) * math.prod(preprocessing.shape)):
        read_images = read_images(torch.arange(len(labels))).to(device).__getitem__
        labels = labels.to(device)

    @lru_cache(1)
    def get_epoch_indices(epoch: int) -> Tensor:
        generator = make_generator(seed, SHUFFLE_STREAM, epoch)
        if balance:
            return sample_balanced_indices(labels.cpu(), len(labels), generator).to(labels.device)
        return torch.randperm(len(labels), generator=generator).to(labels.device)

    def load_batch(step: int) -> tuple[Tensor, Tensor, Tensor]:
        epoch, batch_index = divmod(step, steps_per_epoch)
        start = batch_index * batch_size
        indices = get_epoch_indices(epoch)[start : start + batch_size][local_slice]
        return read_images(indices), labels[indices], indices < len(image_sets[0])

    loaded_batches = parallel_map(load_batch, count(first_step), use_workers=is_encoded)
    for step, (images, batch_labels, is_original) in enumerate(loaded_batches, first_step):
        yield TrainBatch(
            images=classifier.to_device(images),
            labels=batch_labels.to(device),
            is_original=is_original.to(device),
            global_size=batch_size,
            local_slice=local_slice,
            generator=make_generator(seed, BATCH_STREAM, step, device=device),
        )


def _fits_on_device(device: torch.device, value_count: int) -> bool:
    """Return whether `device` is a GPU, and `value_count` floats take at most a tenth of its free memory."""
    return device.type == "cuda" and 4 * value_count <= torch.cuda.mem_get_info(device)[0] / 10


def _read_images(image_sets: Sequence[ImageSet], preprocessing: PreprocessConfig, indices: Tensor) -> Tensor:
    """Return the images at `indices` of the concatenated `image_sets`."""
    sorted_indices, inverse_indices = indices.unique(return_inverse=True)  # files and tables are read fastest in order
    bounds = pairwise([0, *accumulate(map(len, image_sets))])
    subsets = [
        image_set[sorted_indices[(sorted_indices >= start) & (sorted_indices < end)] - start]
        for image_set, (start, end) in zip(image_sets, bounds, strict=True)
    ]
    images = concat_images([subset.read(preprocessing) for subset in subsets if len(subset)])
    return images.index_select(0, inverse_indices)
