"""Metadata that the user supplies for a model that lacks it: `mean`, `std` and `classes`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from askvit.classifiers import wordnet
from askvit.errors import InputError, format_items, format_option
from askvit.models.metadata import Model

type Numbers = str | float | Sequence[float]
type Names = str | PathLike[str] | Sequence[str]
STATISTIC_ATTRIBUTES = (("mean", "std"), ("mu", "sigma"))


def apply_overrides(model: Model, mean: Numbers | None, std: Numbers | None, classes: Names | None) -> Model:
    """Return `model` with the given metadata. Repeating the values that a run has stored changes nothing.

    Raises:
        InputError: If a value is invalid, or the model has a normalization or class names already.
    """
    metadata = model.metadata
    if mean is not None or std is not None:
        normalization = _parse_normalization(mean, std)
        is_repeated = metadata.training_image_hashes and normalization == metadata.normalization
        if (has_normalization(model) or metadata.training_image_hashes) and not is_repeated:
            raise InputError(
                f"{metadata.name} has its preprocessing already. Omit {format_option('mean')} and "
                f"{format_option('std')}."
            )
        metadata = replace(metadata, normalization=normalization)
    if classes is not None:
        class_names = _parse_class_names(classes)
        if metadata.class_names and metadata.class_names != class_names:
            raise InputError(f"{metadata.name} names its classes already. Omit {format_option('classes')}.")
        metadata = replace(metadata, class_names=class_names)
    return model if metadata is model.metadata else Model(model.network, metadata)


def has_normalization(model: Model) -> bool:
    """Whether a layer holds a mean and a standard deviation, as those of askvit, torchvision and RobustBench do."""
    return model.metadata.has_internal_normalization or any(
        all(getattr(layer, name, None) is not None for name in attribute_names)
        for layer in model.modules()
        for attribute_names in STATISTIC_ATTRIBUTES
    )


def _parse_normalization(mean: Numbers | None, std: Numbers | None) -> dict[str, list[float]]:
    message = (
        f"{format_option('mean')} and {format_option('std')} each take one number for each channel, for pixels in "
        f"[0, 1], such as 0.485,0.456,0.406 and 0.229,0.224,0.225; got {mean} and {std}."
    )
    try:
        means = _parse_numbers(mean)
        stds = _parse_numbers(std)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    is_in_range = all(0 <= value <= 1 for value in means) and all(0 < value <= 1 for value in stds)
    if not means or len(means) != len(stds) or not is_in_range:
        raise InputError(message)
    return {"mean": means, "std": stds}


def _parse_numbers(values: Any) -> list[float]:
    if isinstance(values, str):
        values = values.strip("[]() ").split(",")
    return np.array(values, float).ravel().tolist()


def _parse_class_names(classes: Names) -> tuple[str, ...]:
    if isinstance(classes, str | PathLike):
        path = Path(classes).expanduser()
        try:
            is_inline = "," in str(classes) and not os.path.isfile(path)  # noqa: PTH113 (it takes any length of name)
            classes = str(classes).split(",") if is_inline else path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"{format_option('classes')} takes names with commas, or a UTF-8 file of one per line: {error}"
            ) from error
    names = wordnet.to_imagenet_ids([str(name).strip() for name in classes if str(name).strip()])
    if len(set(names)) < max(len(names), 2):
        raise InputError(
            f"{format_option('classes')} must name at least two classes, each only once, got: {format_items(names)}."
        )
    return names
