"""Prepares a run: a network with the right head, the training and validation images, and the index of both."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from askvit.classifiers.wrapping import wrap_classifier
from askvit.data.dataset import ImageSet, Scan
from askvit.data.examples import read_examples
from askvit.data.parquet import with_random_access
from askvit.data.splits import load_training_split, resolve_data_path
from askvit.errors import InputError, format_option
from askvit.leakage import TrainingImageIndex, find_copies
from askvit.models.heads import is_headless, reset_head
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model, with_num_classes
from askvit.options import TrainOptions
from askvit.pipeline.class_mapping import map_labels
from askvit.pipeline.setup import drop_unreadable_images, prepare_model
from askvit.runtime.pixels import hash_dataset
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.storage.serialization import ProgressCallback
from askvit.training.splitting import MIN_IMAGE_COUNT, split_images

MAX_CACHE_BYTES = 4 * 2**30  # images within this size are decoded once; larger sets are decoded for each batch
DATA_VERSION = 2  # of the rules that decode and split the images; 1 is askvit 0.4.2's


@dataclass(frozen=True)
class TrainingData:
    model: Model  # its metadata describes the run, except for the threat model
    preprocessing: PreprocessConfig
    training: ImageSet
    validation: ImageSet
    examples: list[ImageSet]  # stored adversarial examples, which are neither augmented nor attacked
    held_out_count: int  # the number of test images taken from data that had no test split
    digest: str  # of the images and labels
    data_version: int = DATA_VERSION  # to be saved in each checkpoint, under the key "data_version"

    @property
    def is_legacy(self) -> bool:
        """Whether askvit 0.4.2 started the run, which then keeps that version's validation."""
        return self.data_version == 1

    @property
    def image_sets(self) -> list[ImageSet]:
        return [self.training, *self.examples]


def prepare_training_data(
    source: ModelSource,
    data: Any,
    options: TrainOptions,
    switches: dict[str, Any],
    progress: ProgressCallback,
    checkpoint: dict[str, Any] | None = None,
) -> TrainingData:
    """Build the model for `data`, and split `data` into training, validation and held-out images.

    Args:
        checkpoint: The checkpoint of the unfinished run that is resumed, if any, with the same value in every
            process. Only its key "data_version" is read, so every checkpoint must save `TrainingData.data_version`
            under that key. A checkpoint without it is from askvit 0.4.2, and gets that version's split and pixels.
    """
    data_version = DATA_VERSION if checkpoint is None else checkpoint.get("data_version", 1)
    images, load_test_images = load_training_split(data, options.split, options.get_data_options())
    images = drop_unreadable_images(images, options)
    class_count = len(images.labels.unique())
    if len(images) < MIN_IMAGE_COUNT or class_count < 2:
        raise InputError(
            f"Training needs at least {MIN_IMAGE_COUNT} images and 2 classes, and {images.title} has {len(images)} and "
            f"{class_count}."
        )
    model, preprocessing = prepare_model(source, images, options, switches)
    if data_version == 1:
        preprocessing = preprocessing.to_legacy()
    images, model = _match_head(model, images, preprocessing)

    scan = images.scan(preprocessing, MAX_CACHE_BYTES, progress)
    copies = find_copies(scan.digests, scan.descriptors, images.labels)
    images = with_random_access(scan.data)
    copy_groups = copies.groups if data_version > 1 else None
    split = split_images(images, copy_groups, has_test_split=bool(load_test_images))
    used_scan = scan.select(split.used_indices)
    index = replace(
        model.metadata.training_image_hashes.add_images(
            used_scan.digests, used_scan.descriptors.spectra, copies.radii[split.used_indices]
        ),
        image_count=len(set(used_scan.digests)),
        held_out_digests=frozenset(scan.select(split.held_out_indices).digests),
    )
    examples: list[ImageSet] = []
    if options.examples:
        test_scan = scan.select(split.held_out_indices)
        if load_test_images:
            test_scan = load_test_images().scan(preprocessing)
        validation_scan = scan.select(split.validation_indices)
        examples, originals = _load_examples(options.examples, preprocessing, used_scan, validation_scan, test_scan)
        index = _add_scan(index, originals)

    metadata = replace(
        model.metadata,
        preprocessing=preprocessing,
        class_names=images.class_names,
        data=resolve_data_path(data),
        data_options=options.get_data_options(),
        training_image_hashes=index,
    )
    return TrainingData(
        model=Model(model.network, metadata),
        preprocessing=preprocessing,
        training=replace(images[split.training_indices], notes=(*images.notes, *split.notes)),
        validation=images[split.validation_indices],
        examples=examples,
        held_out_count=len(split.held_out_indices),
        digest=hash_dataset(scan.digests, images.labels),
        data_version=data_version,
    )


def _match_head(model: Model, data: ImageSet, preprocessing: PreprocessConfig) -> tuple[ImageSet, Model]:
    """Keep the head if it has the data's classes, and otherwise give the network a new one."""
    output_count = 0 if is_headless(model.network) else _count_outputs(model, preprocessing)
    model_names = model.metadata.class_names
    if output_count == data.num_classes:
        if model_names and set(model_names) == set(data.class_names or model_names):
            data = map_labels(data, model_names, output_count)
        return data, model
    try:
        trial_model = deepcopy(model)  # so that a failed attempt leaves the caller's module unchanged
        reset_head(trial_model.network, data.num_classes)
        is_replaceable = _count_outputs(trial_model, preprocessing) == data.num_classes
    except InputError:  # reported below, with the output and class counts
        is_replaceable = False
    if not is_replaceable:
        raise InputError(
            f"The model has {output_count} outputs, but {data.title} has {data.num_classes} classes, and it does not "
            "end in a Linear layer that could be replaced. Build it with that many outputs."
        )
    reset_head(model.network, data.num_classes)
    architecture = model.metadata.architecture and with_num_classes(model.metadata.architecture, data.num_classes)
    metadata = replace(model.metadata, architecture=architecture, new_head_classes=data.num_classes)
    return data, Model(model.network, metadata)


def _count_outputs(model: Model, preprocessing: PreprocessConfig) -> int:
    with wrap_classifier(model, torch.zeros(1, *preprocessing.shape)) as classifier:
        return classifier.num_classes


def _load_examples(
    path: str, preprocessing: PreprocessConfig, used_scan: Scan, validation_scan: Scan, test_scan: Scan
) -> tuple[list[ImageSet], Scan]:
    """Return the examples to mix in, without those made from validation images, and the scan of all their originals.

    Raises:
        InputError: If the examples have another shape than `preprocessing`, or any was made from a test image.
    """
    examples = read_examples(path)
    if examples.preprocessing.shape != preprocessing.shape:
        raise InputError(
            f"{format_option('examples', str(path))} has images of shape {examples.preprocessing.shape}, and the model "
            f"takes {preprocessing.shape}. Generate them again at that shape."
        )
    clean_images = map_labels(examples.clean, used_scan.data.class_names, used_scan.data.num_classes)
    originals = clean_images.scan(preprocessing)

    def match_originals(scan: Scan) -> Tensor:
        return _add_scan(TrainingImageIndex(), scan).match_images(originals.digests, originals.descriptors.spectra)

    is_test_image = match_originals(test_scan)
    if is_test_image.any() and (leaked_count := int((is_test_image & ~match_originals(used_scan)).sum())):
        raise InputError(
            f"{leaked_count:,} of the examples were made from test images. Generate them again with "
            f"{format_option('split', 'train')}."
        )
    usable_images = clean_images[~match_originals(validation_scan)]
    if not len(usable_images):
        return [], originals
    example_sets = [
        examples.get_adversarial_images(attack_index, usable_images).scan(preprocessing, MAX_CACHE_BYTES).data
        for attack_index in range(len(examples.attacks))
    ]
    return example_sets, originals


def _add_scan(index: TrainingImageIndex, scan: Scan) -> TrainingImageIndex:
    radii = find_copies(scan.digests, scan.descriptors, scan.data.labels).radii
    return index.add_images(scan.digests, scan.descriptors.spectra, radii)
