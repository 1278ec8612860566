"""Resolves the shape at which images enter a model, and describes the resizing for the report."""

from dataclasses import replace

import torch

from askvit.data.dataset import ImageSet, Scan
from askvit.errors import InputError, format_option
from askvit.models.metadata import ModelMetadata
from askvit.runtime.preprocess_config import PreprocessConfig

MAX_NATIVE_PIXELS = 2048 * 2048  # for a model without a stated input size, larger images require `image_size`


def resolve_preprocessing(metadata: ModelMetadata, data: ImageSet, image_size: int | None) -> PreprocessConfig:
    """Return the model's own preprocessing, or else one for `image_size` or for the size that all of `data` has.

    Raises:
        InputError: If `image_size` differs from the size of a run, or if it is required and None.
    """
    preprocessing = metadata.preprocessing
    if preprocessing and (image_size is None or preprocessing.shape[1:] == (image_size, image_size)):
        return preprocessing
    if metadata.training_image_hashes:
        raise InputError(
            f"{metadata.name} was trained at its own image size. Remove {format_option('image_size', image_size)}."
        )
    if preprocessing and image_size:
        shape = (preprocessing.shape[0], image_size, image_size)
        return replace(preprocessing, shape=shape, processor=None, undo_channel_flip=False, always_resize=False)

    shapes = data.sample_shapes()
    channel_count, height, width = max(shapes)
    if metadata.normalization:
        channel_count = max(channel_count, len(metadata.normalization["mean"]))
    if image_size:
        return PreprocessConfig((channel_count, image_size, image_size))
    if len({shape[1:] for shape in shapes}) > 1:
        raise InputError(
            f"The images differ in size, and the model states no input size. Set {format_option('image_size')}."
        )
    if height * width > MAX_NATIVE_PIXELS:
        raise InputError(
            f"The images are {width:,} x {height:,} pixels, and the model does not state its input size. Set the size "
            f"that it was trained at, such as {format_option('image_size', 224)}."
        )
    return PreprocessConfig((channel_count, height, width))


def describe_preprocessing(
    metadata: ModelMetadata, preprocessing: PreprocessConfig, scan: Scan, needs_photo_preprocessing: bool
) -> str:
    """Return the note that states how the images of `scan` were resized, and at which size eps applies."""
    if needs_photo_preprocessing and preprocessing.always_resize:
        resized_count = len(scan.data)
    else:
        input_size = torch.tensor(preprocessing.shape[1:])
        resized_count = int((scan.descriptors.source_sizes != input_size).any(1).sum())

    shape = format_shape(preprocessing)
    resizing = f"The images are {shape} and were not resized."
    if resized_count:
        resizing = f"{resized_count:,} images were resized {_describe_resizing(preprocessing)}, giving {shape}."
    normalization = ""
    if statistics := metadata.normalization:
        normalization = f" (mean {tuple(statistics['mean'])}, std {tuple(statistics['std'])})"
    return f"{resizing} eps applies at that size, to pixels in 0..1, before the model's normalization{normalization}."


def format_shape(preprocessing: PreprocessConfig) -> str:
    return " x ".join(map(str, preprocessing.shape))


def _describe_resizing(preprocessing: PreprocessConfig) -> str:
    if preprocessing.processor:
        return "by the model's own processor"
    method = preprocessing.interpolation
    if preprocessing.crop_mode in ("squash", "border"):
        method += f", crop mode {preprocessing.crop_mode}"
    if preprocessing.crop_pct < 1:
        return f"({method}) and cropped to the central {preprocessing.crop_pct:.1%}"
    return f"({method}) and cropped to the center"
