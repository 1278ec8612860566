"""Maps the data's classes to the model's outputs by name. If position has to decide, a note records that."""

import unicodedata
from dataclasses import replace

import torch

from askvit.classifiers import wordnet
from askvit.data.dataset import ImageSet
from askvit.errors import InputError, format_items, format_option

type ClassNames = tuple[str, ...]

_CIFAR100_MISSPELLINGS = {"cra": "crab"}  # in the class list of uoft-cs/cifar100


def select_shared_classes(data: ImageSet, model_names: ClassNames | None) -> ImageSet:
    """Return the images of ImageNet-A or -R whose class the model has. Other data must match in full.

    `data` is a whole split, before any sampling.
    """
    if not data.class_names and model_names == wordnet.get_output_names(1001):
        return _name_imagenet_indices(data)
    title = wordnet.find_subset_title(data.class_names)
    is_shared = [name in (model_names or ()) for name in data.class_names or ()]
    if title not in ("ImageNet-A", "ImageNet-R") or all(is_shared) or not any(is_shared):
        return data
    subset = data[torch.tensor(is_shared)[data.labels]]
    note = (
        f"The model has {sum(is_shared)} of {title}'s {len(is_shared)} classes, which have {len(subset):,} of its "
        "images. The others were left out."
    )
    return replace(subset, notes=(note, *data.notes))


def map_labels(data: ImageSet, model_names: ClassNames | None, output_count: int) -> ImageSet:
    """Return `data` with the model's class indices and, where they are known, its class names.

    Raises:
        InputError: If a class of `data` has no output, or `model_names` are not `output_count` many.
    """
    names = data.class_names
    notes = data.notes
    if model_names and len(model_names) != output_count:
        raise InputError(
            f"The model has {output_count} outputs, but {len(model_names)} class names. "
            f"Check {format_option('classes')}."
        )
    has_imagenet_outputs = not model_names and output_count in (1000, 1001)
    if has_imagenet_outputs and names and set(names) <= wordnet.get_imagenet_classes().keys():
        model_names = wordnet.get_output_names(output_count)
        background = "a background class and then " if output_count == 1001 else ""
        notes += (
            f"The model's {output_count:,} outputs were taken to be {background}ImageNet's classes, in order of "
            "WordNet id.",
        )

    output_indices = list(range(data.num_classes))
    if names and model_names:
        if names != model_names:
            output_indices = _match_names(data, names, model_names)
    elif names and data.has_explicit_indices:
        model_names = names if len(names) == output_count else None
    elif names and all(name.isdecimal() for name in names):
        output_indices = [int(name) for name in names]
    elif names:
        if len(names) != output_count:
            raise InputError(
                f"{data.title} has {len(names)} classes and the model {output_count} outputs without names, so they "
                f"cannot be matched. Name the outputs with {format_option('classes')}."
            )
        notes += (f"The model does not name its classes, so they were taken in sorted order: {format_items(names)}.",)
        model_names = names

    labels = torch.tensor(output_indices)[data.labels]
    if labels.max() >= output_count:
        raise InputError(f"{data.title} has class {int(labels.max())}, but the model's are 0 to {output_count - 1}.")
    return replace(data, labels=labels, class_names=model_names or None, has_explicit_indices=True, notes=notes)


def restrict_to_classes(
    data: ImageSet, split: ImageSet, output_count: int, is_requested: bool | None
) -> tuple[ImageSet, list[int] | None]:
    """Return `data` indexed within the outputs that compete, and those outputs, or None if all do.

    `split` is the set that `data` was sampled from, with its own class names. Removing competing classes inflates
    robustness, so if `is_requested` is None, it is done only for data sets whose protocol requires it.
    """
    title = wordnet.find_subset_title(split.class_names)
    is_restricted = bool(title) if is_requested is None else is_requested
    if not is_restricted:
        if output_count > split.num_classes and wordnet.are_wordnet_ids(split.class_names):
            data = replace(data, notes=(*data.notes, f"All {output_count:,} outputs compete."))
        return data, None

    output_indices = map_labels(split, data.class_names, output_count).labels.unique()
    if len(output_indices) == output_count:
        return data, None
    if len(output_indices) < 2:
        raise InputError(
            f"{split.title} has one of the model's classes, so {format_option('restrict_classes', True)} would leave "
            "no competing class."
        )
    model_names = data.class_names or [str(index) for index in range(output_count)]
    names = tuple(model_names[index] for index in output_indices.tolist())
    note = (
        f"Only the {len(names)} of the model's {output_count:,} outputs that {title or 'the data'} has compete, in "
        "scoring and in attacks."
    )
    labels = torch.searchsorted(output_indices, data.labels)
    return replace(data, labels=labels, class_names=names, notes=(*data.notes, note)), output_indices.tolist()


def _name_imagenet_indices(data: ImageSet) -> ImageSet:
    """Name the class indices of `data` for a model with 1,001 outputs. They count from 0 to 999 or from 1 to 1000."""
    has_zero = int(data.labels.min()) == 0
    has_thousand = int(data.labels.max()) >= 1000
    if not has_zero and not has_thousand:
        raise InputError(
            f"The model has 1,001 outputs, of which the first is background, and the labels of {data.title} could "
            "count ImageNet's classes from 0 or from 1. Label the images with WordNet ids, such as n01440764."
        )
    if has_thousand:
        return data
    note = "The labels were taken to count ImageNet's classes from 0, so label 0 is the output after background."
    return replace(data, class_names=wordnet.get_output_names(1000), notes=(*data.notes, note))


def _match_names(data: ImageSet, names: ClassNames, model_names: ClassNames) -> list[int]:
    """Return the model's index for each of `names`, or -1 for an unknown class that has no images.

    Letter case is ignored unless it distinguishes two of the model's classes. ImageNet's classes also match by words.
    """
    is_case_sensitive = len({name.casefold() for name in model_names}) < len(set(model_names))

    def normalize_name(name: str, all_names: ClassNames) -> str:
        if len(all_names) == 100 and _CIFAR100_MISSPELLINGS.get(name) not in all_names:
            name = _CIFAR100_MISSPELLINGS.get(name, name)
        name = unicodedata.normalize("NFC", name)
        return name if is_case_sensitive else name.casefold()

    model_indices = {normalize_name(name, model_names): index for index, name in enumerate(model_names)}
    keys = [normalize_name(name, names) for name in names]
    if wordnet.are_wordnet_ids([name for name in model_names if name != wordnet.BACKGROUND]):
        ordered_ids = wordnet.to_imagenet_ids(names)
        if ordered_ids != names:
            keys = list(ordered_ids)
        else:
            ids = wordnet.match_ids(names)
            keys = [ids.get(name, key) for name, key in zip(names, keys, strict=True)]
    indices = [model_indices.get(key, -1) for key in keys]
    if unknown_names := [names[label] for label in data.labels.unique().tolist() if indices[label] < 0]:
        raise InputError(
            f"{data.title} has classes that the model does not know: {format_items(unknown_names)}. "
            f"Rename or remove them. The model's classes are: {format_items(model_names)}."
        )
    return indices
