"""Selects the images to score, without those that the model was trained on."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from askvit.data.dataset import ImageSet, Scan
from askvit.data.split_names import SPLIT_NAMES
from askvit.data.splits import find_splits
from askvit.errors import InputError, format_option
from askvit.models.metadata import ModelMetadata
from askvit.options import AttackOptions
from askvit.pipeline.setup import drop_unreadable_images
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.storage.serialization import ProgressCallback

MIN_PREFIX_SIZE = 256
MAX_MISSING_FRACTION = 0.01  # of the held-out image count: this many training images may go unrecognized

TRAIN_SPLIT_WARNING = "These images are from the training split, so the metrics say little about new images."
EXACT_HASHES_NOTE = (
    "This run is from askvit 0.4.2, which stored exact hashes only. Re-encoded or resized copies of its training "
    "images are not recognized."
)


@dataclass(frozen=True)
class Selection:
    scan: Scan  # of the images to score
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ImageSelector:
    metadata: ModelMetadata
    preprocessing: PreprocessConfig
    options: AttackOptions
    max_cache_bytes: int  # see `ImageSet.scan`
    progress: ProgressCallback
    run_data_options: dict[str, str] | None  # how to read `metadata.data`, if the images are from there

    def select_images(self, images: ImageSet) -> Selection:
        """Apply `options.limit` or `options.first` to those of `images` that are not training images or their copies.

        With `options.split="train"`, training images are scored instead.

        Raises:
            InputError: If every image is a training image.
        """
        if SPLIT_NAMES.get((self.options.split or "").lower()) == "train":
            return Selection(self._select_training_images(images), warnings=[TRAIN_SPLIT_WARNING])
        if not self.metadata.training_image_hashes:
            return Selection(self._scan_images(images[self._apply_limit(images)]))

        scan = None
        if self.options.limit:  # if that sample holds no training image, the other images need not be read
            scan = self._scan_images(images[self._apply_limit(images)])
            is_training_image = self._match_training_images(scan)
        if scan is None or is_training_image.any():
            scan, is_training_image = self._scan_prefix(images, counts_training_images=False)
        if is_training_image.all():
            raise InputError(
                f"The model was trained on all of {images.title}. Use other data, or score its training images with "
                f"{format_option('split', 'train')}."
            )
        scored_scan = self._select_subset(scan, ~is_training_image)
        training_digests = scan.select(is_training_image.nonzero()[:, 0]).digests
        return Selection(
            scored_scan, self._get_notes(training_digests), self._get_warnings(scored_scan, training_digests)
        )

    def _select_training_images(self, images: ImageSet) -> Scan:
        """Select the training images of a run's own data, without those it held out. Other data is kept whole."""
        if self.metadata.training_image_hashes:
            scan, is_training_image = self._scan_prefix(images, counts_training_images=True)
            is_run_data = self.run_data_options is not None or is_training_image.float().mean() >= 0.5
            if is_run_data and is_training_image.any():
                return self._select_subset(scan, is_training_image)
        return self._scan_images(images[self._apply_limit(images)])

    def _scan_prefix(self, images: ImageSet, counts_training_images: bool) -> tuple[Scan, Tensor]:
        """Return the scan of enough leading images for `options.first`, and (N,) whether each is a training image.

        With `counts_training_images`, the training images count toward `options.first`, and otherwise the others.
        """
        required_count = self.options.first or len(images)
        prefix_size = max(required_count, MIN_PREFIX_SIZE)
        while True:
            scan = self._scan_images(images[:prefix_size])
            is_training_image = self._match_training_images(scan)
            if prefix_size >= len(images) or (is_training_image == counts_training_images).sum() >= required_count:
                return scan, is_training_image
            prefix_size *= 2

    def _select_subset(self, scan: Scan, mask: Tensor) -> Scan:
        indices = mask.nonzero()[:, 0]
        subset = scan.select(indices[self._apply_limit(scan.data[indices])])
        if subset.data.source.encoded and 2 * len(subset.data) < len(scan.data):
            return self._scan_images(subset.data)  # it may fit in memory where the whole set did not
        return subset

    def _apply_limit(self, images: ImageSet) -> Tensor:
        if self.options.limit:
            return images.sample_stratified(self.options.limit, self.options.seed)
        return torch.arange(len(images))[: self.options.first]

    def _scan_images(self, images: ImageSet) -> Scan:
        return images.scan(self.preprocessing, self.max_cache_bytes, self.progress)

    def _match_training_images(self, scan: Scan) -> Tensor:
        return self.metadata.training_image_hashes.match_images(scan.digests, scan.descriptors.spectra)

    def _get_notes(self, training_digests: list[bytes]) -> list[str]:
        index = self.metadata.training_image_hashes
        notes = []
        if training_digests:
            notes.append(f"{len(training_digests):,} images that were used in training were left out.")
        if index.digests and (near_copy_count := sum(digest not in index.digests for digest in training_digests)):
            notes.append(f"{near_copy_count:,} of those were recognized by similarity, and not by an exact hash.")
        if not index.image_count:
            notes.append(EXACT_HASHES_NOTE)
        return notes

    def _get_warnings(self, scored_scan: Scan, training_digests: list[bytes]) -> list[str]:
        """Warn if the run's own data has changed so that training images may be scored without being recognized."""
        index = self.metadata.training_image_hashes
        if self.run_data_options is None or index.held_out_digests.issuperset(scored_scan.digests):
            return []
        if not index.image_count:
            required_count = 1
        elif index.held_out_digests:
            required_count = index.image_count - int(MAX_MISSING_FRACTION * len(index.held_out_digests))
        else:  # its test images were never mixed with its training images
            return []
        recognized_count = self._count_recognized_images(set(training_digests), required_count)
        if recognized_count >= required_count:
            return []
        recognized = "None of the model's training images"
        if recognized_count:
            recognized = f"Only {recognized_count:,} of the model's {index.image_count:,} training images"
        return [
            f"{recognized} were recognized in {self.metadata.data}, the data that it was trained on. If the files were "
            "edited or converted, training images may have been scored. Restore them, or set "
            f"{format_option('data')} to other images."
        ]

    def _count_recognized_images(self, training_digests: set[bytes], required_count: int) -> int:
        """Add the training images in every split of the run's data to `training_digests`, until there are enough."""
        if len(training_digests) >= required_count:
            return len(training_digests)
        splits = find_splits(self.metadata.data, self.run_data_options)
        for name in sorted(splits, key=lambda name: name != "train"):
            for chunk in splits[name]().iterate_chunks(MIN_PREFIX_SIZE):
                scan = drop_unreadable_images(chunk, self.options).scan(self.preprocessing)
                indices = self._match_training_images(scan).nonzero()[:, 0]
                training_digests.update(scan.select(indices).digests)
                if len(training_digests) >= required_count:
                    return len(training_digests)
        return len(training_digests)
