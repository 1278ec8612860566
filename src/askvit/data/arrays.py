"""Images that are already numbers: tensors, torch Datasets and DataLoaders, scikit-learn's digits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset
from torchvision.datasets import DatasetFolder

from askvit.data.dataset import ImageSet, Source, make_image_set, make_named_image_set
from askvit.data.decoding import picture_pixels
from askvit.data.labels import check_spellings, parse_labels
from askvit.data.reading import UnlabelledSplitError
from askvit.errors import InputError, get_first_line
from askvit.runtime.pixels import concat_images, validate_pixel_range

MAX_BYTES = 16 * 2**30


@dataclass(frozen=True)
class TensorSource:
    images: Tensor
    encoded = False

    def read(self, rows: list[int]) -> Iterator[Tensor]:
        size = max(2**20 // self.images[0].numel(), 1)
        return (self.images[rows[start : start + size]] for start in range(0, len(rows), size))

    def get_name(self, row: int) -> str:
        return f"row {row}"


@dataclass(frozen=True)
class DatasetSource:
    """A torch Dataset of (image, label) pairs."""

    dataset: Any
    encoded = False  # its code may not be safe to fork

    def read(self, rows: list[int]) -> Iterator[Tensor]:
        return (_to_image_batch(self.dataset[row][0]) for row in rows)

    def get_name(self, row: int) -> str:
        return f"row {row}"


def as_images(values: Any, title: str) -> Tensor:
    """Return `values` as (N, C, H, W), from that shape, (N, H, W, C) or (N, H, W)."""
    images = _to_tensor(values, f"images of {title}")
    images = images[:, None] if images.ndim == 3 else images
    if images.ndim != 4 or not images.numel():
        raise InputError(f"The images of {title} have shape {tuple(images.shape)}; expected (N, C, H, W), not empty.")
    _, first, middle, last = images.shape
    if first not in (1, 3) and (last in (1, 3) or last < first == middle):
        images = images.permute(0, 3, 1, 2)
    return validate_pixel_range(images / 65535 if images.dtype == torch.uint16 else images, title)


def from_arrays(title: str, images: Any, labels: Any, class_names: Sequence[str] | None = None) -> ImageSet:
    images = as_images(images, title)
    data = build_image_set(title, TensorSource(images), labels, class_names)
    if len(data) != len(images):
        raise InputError(f"{title} has {len(images):,} images but {len(data):,} labels.")
    return data


def build_image_set(title: str, source: Source, labels: Any, class_names: Sequence[str] | None) -> ImageSet:
    """Return the images of `source` with `labels`, which hold one class index or class name for each image.

    Raises:
        UnlabelledSplitError: If every label is -1.
    """
    if not isinstance(labels, Tensor) and np.asarray(labels).dtype.kind in "US":
        names = np.asarray(labels).astype(str).ravel().tolist()
        if None in (parsed_names := parse_labels(names)):
            error_type = InputError if any(parsed_names) else UnlabelledSplitError
            row = parsed_names.index(None)
            raise error_type(f"Row {row} of {title} has no label, but {names[row]!r}. Label or remove such rows.")
        check_spellings(names, title)
        return make_named_image_set(title, source, names)
    indices = _to_tensor(labels, f"labels of {title}")
    if indices.shape[1:] == (1,):
        indices = indices[:, 0]
    if indices.ndim != 1 or (indices.double() != indices.long()).any():
        raise InputError(f"The labels of {title} must be one whole number per image. For one-hot rows, take argmax.")
    if len(indices) and (indices.long() == -1).all():
        raise UnlabelledSplitError(f"Every label in {title} is -1, which marks an unlabelled image.")
    return make_image_set(title, source, indices.long(), class_names)


def check_unpacked_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{path} unpacks to more than {MAX_BYTES >> 30} GiB. Use class directories or parquet.")


def load_dataset(dataset: Any) -> ImageSet:
    labels = [_unpack_item(dataset[row])[1] for row in range(len(dataset))]
    data = build_image_set("the Dataset", DatasetSource(dataset), np.asarray(labels), None)
    return _attach_class_names(data, dataset, is_in_order=True)


def load_batches(batches: Iterable[Any]) -> ImageSet:
    """Read `batches` once, since a DataLoader may shuffle, and keep the images in that order."""
    pairs = [(as_images(images, "the DataLoader"), labels) for images, labels in map(_unpack_item, batches)]
    if len({images.shape[1:] for images, _ in pairs}) != 1:
        raise InputError("The DataLoader must give at least one batch, and images of one size.")
    labels = np.concatenate([labels for _, labels in pairs])
    data = from_arrays("the DataLoader", concat_images([images for images, _ in pairs]), labels)
    return _attach_class_names(data, getattr(batches, "dataset", None), is_in_order=False)


def load_digits() -> ImageSet:
    images, labels = _read_digits()
    return from_arrays("digits", images.copy(), labels.copy(), [str(digit) for digit in range(10)])


@cache
def _read_digits() -> tuple[np.ndarray, np.ndarray]:
    """Return the images (1797, 8, 8) in [0, 1] and their labels. Parsing them dominates a small evaluation."""
    from sklearn import datasets  # takes a second to import

    bunch = datasets.load_digits()
    return (bunch.images / 16).astype(np.float32), bunch.target


def _attach_class_names(data: ImageSet, dataset: Any, is_in_order: bool) -> ImageSet:
    """Return `data` with the `classes` of a torchvision data set, unless its labels no longer index them.

    `is_in_order` says whether `data` has the rows of `dataset` in their order.
    """
    rows = np.arange(len(data))
    while isinstance(dataset, Subset):
        if is_in_order:
            rows = np.asarray(dataset.indices)[rows]
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if data.class_names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return data
    transform = getattr(dataset, "target_transform", None)
    if is_in_order and isinstance(dataset, DatasetFolder) and len(dataset.targets) == len(dataset):
        is_remapped = np.asarray(dataset.targets)[rows].tolist() != data.labels.tolist()
    else:
        is_remapped = False
    if transform is not None and not is_remapped:
        targets = np.unique(getattr(dataset, "targets", range(len(names)))).tolist()
        is_remapped = any(transform(target) != target for target in targets)
    if is_remapped:
        return data
    indices = getattr(dataset, "class_to_idx", {})
    if sorted(indices.get(name, -1) for name in names) == list(range(len(names))):
        names = sorted(names, key=indices.__getitem__)
    return make_image_set(
        data.title, data.source, data.labels, names, has_explicit_indices=not isinstance(dataset, DatasetFolder)
    )


def _unpack_item(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"Each item of the data must be an (image, label) pair, not a {type(item).__name__}.")
    return item[0], item[1].cpu() if isinstance(item[1], Tensor) else item[1]


def _to_image_batch(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        return picture_pixels(image, "the Dataset")
    return as_images(_to_tensor(image, "images of the Dataset")[None], "the Dataset")


def _to_tensor(values: Any, description: str) -> Tensor:
    try:
        if isinstance(values, Tensor):
            return values.detach().cpu()
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"The {description} are not an array of numbers: {get_first_line(error)}") from error
