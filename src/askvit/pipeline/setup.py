"""The set-up that evaluation, training, prediction, export and explanation share.

A command takes the steps that it needs, in this order, and runs its own checks between them:

    images = drop_unreadable_images(images, options)
    model, preprocessing = prepare_model(source, images, options)
    with open_classifier(model, images, preprocessing, options.batch_size, options.seed) as classifier:
        classifier, images = match_classes(classifier, model.metadata, images, images, restrict_classes=None)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from askvit.classifiers.function import find_function
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.wrapping import SAMPLE_SIZE, wrap_classifier
from askvit.data.dataset import ImageSet
from askvit.errors import InputError, format_option
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model, ModelMetadata
from askvit.options import ModelOptions
from askvit.pipeline.class_mapping import map_labels, restrict_to_classes
from askvit.pipeline.model_loading import build_model_for_data, is_untrained, open_model
from askvit.pipeline.preprocessing import resolve_preprocessing
from askvit.runtime.preprocess_config import PreprocessConfig

MAX_INFERENCE_CACHE_BYTES = 2**28  # images that fit in this much are decoded once; larger sets are streamed


def drop_unreadable_images(images: ImageSet, options: ModelOptions) -> ImageSet:
    """Return `images` without those that cannot be decoded if `options.skip_unreadable` is set, or else unchanged."""
    if options.skip_unreadable:
        return images.drop_unreadable()
    return images


def prepare_model(
    source: ModelSource,
    images: ImageSet,
    options: ModelOptions,
    switches: dict[str, Any] | None = None,
    *,
    loaded_model: Model | None = None,
) -> tuple[Model, PreprocessConfig]:
    """Return the model for `images`, and the preprocessing that brings them to its input shape.

    A registered name without `options.weights` is built for the classes, channels and size of `images`. Any other
    `source` is loaded. To refuse an untrained model, pass `loaded_model=open_trained_model(source, options)`.

    Args:
        source: The model, as `askvit.load` takes it.
        images: The images that the model will get, after `drop_unreadable_images`.
        options: The weights, normalization, device, seed and image size.
        switches: Keywords for the network's constructor.
        loaded_model: `source`, if the caller has opened it already. It is then not loaded again.
    """
    switches = switches or {}
    if is_untrained(source, options):
        model = build_model_for_data(str(source), images, options, **switches)
    elif loaded_model is None:
        model = open_model(source, options, **switches)
    else:
        model = loaded_model
    set_function_classes(model, images)
    return model, resolve_preprocessing(model.metadata, images, options.image_size)


def set_function_classes(model: Model, images: ImageSet) -> None:
    """If `model` is a function without class names, make its labels refer to the classes of `images`."""
    function = find_function(model)
    if function is None or model.metadata.class_names:
        return
    names = images.class_names
    if names and not images.has_explicit_indices and all(name.isdecimal() for name in names):
        function.set_classes(max(*map(int, names), 1) + 1)  # as in `map_labels`, such names are class indices
    else:
        function.set_classes(max(images.num_classes, 2), names)


@contextmanager
def open_classifier(
    module: nn.Module,
    images: ImageSet,
    preprocessing: PreprocessConfig,
    batch_size: int | None = None,
    seed: int = 0,
    eot_samples: int | None = None,
) -> Iterator[ModuleClassifier]:
    """Yield `module` as a `ModuleClassifier` in eval mode and full precision, with seeded global generators.

    The first images show whether it returns probabilities or is stochastic, and the classifier is adapted to that.
    The module's mode and the generators are restored on exit.
    """
    with wrap_classifier(module, images[:SAMPLE_SIZE].read(preprocessing), batch_size, seed) as classifier:
        yield classifier.adapt_to_outputs(load_sample(classifier, images, preprocessing), eot_samples)


def load_sample(classifier: ModuleClassifier, images: ImageSet, preprocessing: PreprocessConfig) -> Tensor:
    """Return the first `SAMPLE_SIZE` of `images`, (N, C, H, W), on the device of `classifier`."""
    return classifier.to_device(images[:SAMPLE_SIZE].read(preprocessing))


def match_classes(
    classifier: ModuleClassifier,
    metadata: ModelMetadata,
    images: ImageSet,
    split: ImageSet,
    restrict_classes: bool | None,
) -> tuple[ModuleClassifier, ImageSet]:
    """Return `classifier` and `images` with the same class indices.

    Args:
        classifier: From `open_classifier`.
        metadata: Of the model, for its class names.
        images: The images to relabel.
        split: The whole split that `images` were sampled from.
        restrict_classes: Whether only the classes of `split` compete. None leaves that to the data set's protocol.

    Raises:
        InputError: If the classes do not match, or would be restricted for a model that returns only labels.
    """
    model_names = metadata.class_names
    function = find_function(classifier.module)
    if function and function.returns_names and len(function.class_names) == classifier.num_classes:
        model_names = function.class_names
    images = map_labels(images, model_names, classifier.num_classes)
    images, class_indices = restrict_to_classes(images, split, classifier.num_classes, restrict_classes)
    if class_indices and classifier.returns_labels:
        raise InputError(
            f"{metadata.name} returns only labels, so its prediction cannot be restricted to the classes of "
            f"{split.title}. Pass {format_option('restrict_classes', False)}."
        )
    if class_indices:
        classifier = replace(classifier, class_indices=class_indices, num_classes=len(class_indices))
    return classifier, images
