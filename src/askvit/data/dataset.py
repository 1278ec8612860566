"""Labelled images that are decoded only when they are read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from askvit.data.decoding import ImageDecodeError, use_draft_mode
from askvit.data.workers import parallel_map
from askvit.errors import InputError, format_items, format_option
from askvit.leakage import Descriptors, compute_descriptors
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.pixels import concat_images, hash_images
from askvit.runtime.preprocess_config import PreprocessConfig, Shape
from askvit.runtime.rng import make_generator
from askvit.storage.serialization import ProgressCallback, ignore_progress

MAX_CLASSES = 100_000
CHUNK_VALUES = 2**22  # the number of pixel values that one task decodes
MAX_CHUNK_SIZE = 512
MIN_PARALLEL_CHUNKS = 4  # less work than this does not repay starting worker processes
SHAPE_SAMPLE_SIZE = 64
DRAFT_MARGIN = 2  # a reduced JPEG keeps this multiple of the resize target, so one under twice that is never reduced


class Source(Protocol):
    @property
    def encoded(self) -> bool:
        """Whether reading means decoding image files, which worker processes can share."""

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        """Yield batches (N, C, H, W), uint8 or floats in [0, 1], of `rows` in order; for a bad image, its error."""

    def get_name(self, row: int) -> str:
        """Return the name by which the user knows the image."""


@dataclass(frozen=True)
class CachedSource:
    """Some rows of `origin`, preprocessed and held in memory."""

    origin: Source
    pixels: Tensor
    pixel_indices: Tensor  # for each row of `origin`, its index in `pixels`
    encoded = False

    def read(self, rows: list[int]) -> Iterator[Tensor]:
        yield self.pixels.index_select(0, self.pixel_indices[rows])

    def get_name(self, row: int) -> str:
        return self.origin.get_name(row)


@dataclass(frozen=True)
class Scan:
    """The result of one pass over N images."""

    data: ImageSet  # the same images, served from memory if they fit
    digests: list[bytes]
    descriptors: Descriptors

    def select(self, indices: Tensor) -> Scan:
        return Scan(self.data[indices], [self.digests[index] for index in indices.tolist()], self.descriptors[indices])


@dataclass(frozen=True)
class _ChunkScan:
    digests: list[bytes]
    descriptors: Descriptors
    pixels: Tensor | None


@dataclass(frozen=True)
class ImageSet:
    title: str
    source: Source
    rows: Tensor  # the row of each image in `source`
    labels: Tensor
    class_names: tuple[str, ...] | None = None
    has_explicit_indices: bool = (
        True  # whether the data states the class numbers, or they only follow from sorting the names
    )
    notes: tuple[str, ...] = ()  # what the user should know about how it was read
    is_preprocessed: bool = False  # whether the files hold a model's inputs, as an example set's do, and not photos

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice | list[int]) -> ImageSet:
        return replace(self, rows=self.rows[index], labels=self.labels[index])

    @property
    def num_classes(self) -> int:
        if self.class_names:
            return len(self.class_names)
        return int(self.labels.max()) + 1

    @property
    def needs_photo_preprocessing(self) -> bool:
        """Whether reading applies `PreprocessConfig.preprocess_photo`, and not the idempotent `__call__`."""
        return self.source.encoded and not self.is_preprocessed

    def get_names(self) -> list[str]:
        return [self.source.get_name(row) for row in self.rows.tolist()]

    def read(self, preprocessing: PreprocessConfig) -> Tensor:
        """Return the preprocessed images (N, *preprocessing.shape), as uint8 unless one has more than 8 bits.

        Raises:
            InputError: If an image cannot be decoded.
        """
        batches, _, errors = self._load_batches(preprocessing)
        _raise_if_unreadable(errors)
        return concat_images(batches)

    def iterate_chunks(self, size: int) -> Iterator[ImageSet]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def sample_shapes(self) -> list[Shape]:
        """Return the shapes of a sample from across the set. Bad images are left for `scan` to name."""
        stride = math.ceil(len(self) / SHAPE_SAMPLE_SIZE)
        errors: list[str] = []
        for images in (self[::stride], self):
            shapes = [(batch.shape[1], batch.shape[2], batch.shape[3]) for batch in images._iterate_decoded(errors)]
            if shapes:
                return shapes
        _raise_if_unreadable(list(dict.fromkeys(errors)))
        return []

    def scan(
        self, preprocessing: PreprocessConfig, max_cache_bytes: int = 0, progress: ProgressCallback = ignore_progress
    ) -> Scan:
        """Decode, hash and describe every image. The pixels are cached if they take at most `max_cache_bytes`.

        Raises:
            InputError: If images cannot be decoded. It names all of them, before the long work starts.
        """
        value_count = math.prod(preprocessing.shape)
        should_cache = len(self) * value_count <= max_cache_bytes
        chunk_size, use_workers = self._plan_chunks(value_count, self._get_min_draft_size(preprocessing))
        starts = range(0, len(self), chunk_size)

        def scan_chunk(start: int) -> _ChunkScan | list[str]:
            return self[start : start + chunk_size]._scan_chunk(preprocessing, should_cache)

        errors: list[str] = []
        image_digests: list[bytes] = []
        descriptor_parts = []
        cache = torch.empty(len(self) * should_cache, *preprocessing.shape, dtype=torch.uint8)
        for start, chunk in zip(starts, parallel_map(scan_chunk, starts, use_workers), strict=True):
            progress("Reading images", min((start + chunk_size) / len(self), 1))
            if isinstance(chunk, list):
                errors += chunk
                continue
            image_digests += chunk.digests
            descriptor_parts.append(chunk.descriptors)
            if chunk.pixels is not None:
                cache = _write_to_cache(cache, start, chunk.pixels)
        _raise_if_unreadable(errors)
        data = self._use_cache(cache) if should_cache else self
        return Scan(data, image_digests, Descriptors.concat(descriptor_parts))

    def drop_unreadable(self) -> ImageSet:
        """Return the set without the images that cannot be decoded, which a note names."""
        if not self.source.encoded:
            return self

        def get_errors(rows: Tensor) -> list[str]:
            with use_draft_mode(min_size=1):
                return [
                    str(image) if isinstance(image, ImageDecodeError) else ""
                    for image in self.source.read(rows.tolist())
                ]

        chunk_size, use_workers = self._plan_chunks(value_count=1, min_draft_size=1)
        chunk_errors = parallel_map(get_errors, self.rows.split(chunk_size), use_workers)
        image_errors = [error for errors in chunk_errors for error in errors]
        errors = [error for error in image_errors if error]
        if not errors:
            return self
        if len(errors) == len(self):
            raise InputError(f"None of the images can be read: {format_items(errors)}.")
        note = f"{len(errors):,} images cannot be read, and were left out: {format_items(errors, len(errors))}."
        is_readable = torch.tensor([not error for error in image_errors])
        return replace(self[is_readable], notes=(*self.notes, note))

    def split_stratified(self, count: int, seed: int) -> tuple[ImageSet, ImageSet]:
        """Return the remaining images, and a stratified sample of `count`."""
        is_sampled = torch.zeros(len(self), dtype=torch.bool).index_fill(0, self.sample_stratified(count, seed), True)
        return self[~is_sampled], self[is_sampled]

    def sample_stratified(self, count: int, seed: int) -> Tensor:
        """Return the sorted indices of a seeded sample in which each class has its proportion."""
        generator = make_generator(seed)
        order = torch.randperm(len(self), generator=generator)
        order = order[self.labels[order].argsort(stable=True)]
        # Evenly spaced picks from images grouped by class give every class its proportion to within one image.
        offset = torch.rand((), generator=generator, dtype=torch.float64)
        count = min(count, len(self))
        return order[((torch.arange(count) + offset) * len(self) / count).long()].sort().values

    def _get_min_draft_size(self, preprocessing: PreprocessConfig) -> int | None:
        if preprocessing.allow_draft and self.needs_photo_preprocessing:
            return DRAFT_MARGIN * max(preprocessing.get_min_source_size())
        return None

    def _plan_chunks(self, value_count: int, min_draft_size: int | None) -> tuple[int, bool]:
        """Return the number of images in a task, and whether to use workers, from the size of the first image."""
        if self.source.encoded:
            with use_draft_mode(min_draft_size):
                value_count = max([value_count, *(image.numel() for image in self[:1]._iterate_decoded([]))])
        chunk_size = min(max(CHUNK_VALUES // value_count, 1), MAX_CHUNK_SIZE)
        return chunk_size, self.source.encoded and len(self) * value_count > MIN_PARALLEL_CHUNKS * CHUNK_VALUES

    def _scan_chunk(self, preprocessing: PreprocessConfig, should_cache: bool) -> _ChunkScan | list[str]:
        """Return the error messages instead if any image cannot be decoded."""
        batches, source_sizes, errors = self._load_batches(preprocessing)
        if errors:
            return errors
        pixels = concat_images(batches)
        descriptors = compute_descriptors(pixels, torch.tensor(source_sizes, dtype=torch.int32))
        return _ChunkScan(hash_images(pixels), descriptors, pixels if should_cache else None)

    def _use_cache(self, pixels: Tensor) -> ImageSet:
        pixel_indices = torch.zeros(int(self.rows.max()) + 1, dtype=torch.long)
        pixel_indices[self.rows] = torch.arange(len(self))
        return replace(self, source=CachedSource(self.source, pixels, pixel_indices))

    def _load_batches(self, preprocessing: PreprocessConfig) -> tuple[list[Tensor], list[Sequence[int]], list[str]]:
        """Return the preprocessed batches, each image's (height, width) as decoded, and the error messages."""
        preprocess = preprocessing.preprocess_photo if self.needs_photo_preprocessing else preprocessing
        batches = []
        source_sizes: list[Sequence[int]] = []
        errors: list[str] = []
        with use_draft_mode(self._get_min_draft_size(preprocessing)):
            for batch in _merge_equal_shapes(self._iterate_decoded(errors)):
                batches.append(preprocess(batch))
                source_sizes += [batch.shape[2:]] * len(batch)
        return batches, source_sizes, errors

    def _iterate_decoded(self, errors: list[str]) -> Iterator[Tensor]:
        """Yield the source's batches, and append the message of each unreadable image to `errors`."""
        for batch in self.source.read(self.rows.tolist()):
            if isinstance(batch, ImageDecodeError):
                errors.append(str(batch))
            else:
                yield batch


def _merge_equal_shapes(batches: Iterator[Tensor]) -> Iterator[Tensor]:
    """Concatenate consecutive batches of one shape up to about `CHUNK_VALUES`, which makes later steps cheaper."""
    pending: list[Tensor] = []
    for batch in batches:
        if pending and (batch.shape != pending[0].shape or len(pending) * batch.numel() > CHUNK_VALUES):
            yield concat_images(pending)
            pending = []
        pending.append(batch)
    if pending:
        yield concat_images(pending)


def _write_to_cache(cache: Tensor, start: int, pixels: Tensor) -> Tensor:
    """Return `cache` with `pixels` written from `start`. It stays uint8 until an image needs more bits."""
    if pixels.itemsize > cache.itemsize:
        cache = to_float(cache).to(pixels.dtype)
    cache[start : start + len(pixels)] = to_float(pixels) if cache.is_floating_point() else pixels
    return cache


def _raise_if_unreadable(errors: list[str]) -> None:
    if errors:
        raise InputError(
            f"{len(errors)} of the images cannot be read. Repair or remove them, or set "
            f"{format_option('skip_unreadable', True)}: {format_items(errors, len(errors))}."
        )


def make_named_image_set(title: str, source: Source, labels: Sequence[str]) -> ImageSet:
    """Build a set from each image's class name. The classes are in sorted order, by value if all are numbers."""
    names = sorted(set(labels))
    names = sorted(names, key=int) if all(name.isdecimal() for name in names) else names
    numbers = {name: number for number, name in enumerate(names)}
    return make_image_set(
        title, source, torch.tensor([numbers[label] for label in labels]), names, has_explicit_indices=False
    )


def make_image_set(
    title: str, source: Source, labels: Tensor, class_names: Sequence[str] | None, has_explicit_indices: bool = True
) -> ImageSet:
    if not len(labels):
        raise InputError(f"{title} holds no images.")
    min_label = int(labels.min())
    max_label = int(labels.max())
    if min_label < 0 or max_label >= (len(class_names) if class_names else MAX_CLASSES):
        allowed = f"0 to {(len(class_names) if class_names else MAX_CLASSES) - 1:,}"
        raise InputError(
            f"The labels of {title} run from {min_label} to {max_label}, but must be class numbers from {allowed}."
        )
    names = tuple(class_names) if class_names else None
    return ImageSet(title, source, torch.arange(len(labels)), labels.long(), names, has_explicit_indices)
