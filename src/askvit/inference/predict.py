"""`askvit.predict`."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from askvit.attacks.state import get_shard_size
from askvit.certification.procedures import predict_smoothed
from askvit.certification.voting import NoisyImages, make_voting_classifier
from askvit.classifiers import wordnet
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.outputs import predict_labels
from askvit.data.dataset import ImageSet
from askvit.data.files import list_unlabelled_images
from askvit.errors import InputError, format_option
from askvit.inference.function_labels import query_class_names
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model
from askvit.models.smoothed import SmoothedModel, resolve_sigma
from askvit.options import PredictOptions
from askvit.pipeline.class_mapping import map_labels
from askvit.pipeline.model_loading import open_trained_model
from askvit.pipeline.setup import (
    MAX_INFERENCE_CACHE_BYTES,
    drop_unreadable_images,
    load_sample,
    open_classifier,
    prepare_model,
)
from askvit.report.tables import Table
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.runtime.rng import make_generator
from askvit.storage.serialization import StrPath, make_directory, require_new_path, write_atomically

logger = logging.getLogger(__name__)

ABSTAINED_NAME = "(abstained)"
NAN_OUTPUT_NAME = "(NaN output)"
UNREADABLE_NAME = "(unreadable)"


@dataclass(frozen=True)
class Prediction:
    file: str
    class_name: str
    probability: float
    description: str = ""  # the words for an ImageNet class


def predict(
    model: ModelSource, images: StrPath | Sequence[StrPath], *, out: StrPath | None = None, **options: Any
) -> list[Prediction]:
    """Predict the most probable class of each image file.

    Args:
        model: A module, a run directory, or anything else that `askvit.load` takes.
        images: The path of an image file or of a directory, or several such paths.
        out: A new file to write the predictions to, as CSV.
        **options: The fields of `PredictOptions`, such as `weights`, `device` and `smoothed`.

    Returns:
        For each file, its `file`, `class_name` and `probability`, and the `description` of an ImageNet class. The
        smoothed classifier gives the fraction of the votes as `probability`, and may give "(abstained)" as the class.

    Raises:
        InputError: If the model is untrained, `out` exists, or a file is unreadable without `skip_unreadable`.
    """
    model_options = PredictOptions(**options)
    if isinstance(model, SmoothedModel):
        model_options = replace(model_options, sigma=model_options.sigma or model.sigma)
        model = model.base_model
    paths = _parse_paths(images)
    output_path = None if out is None else Path(out).expanduser()
    if output_path:
        require_new_path(output_path)

    loaded_model = open_trained_model(model, model_options)
    if model_options.smoothed or model_options.sigma:
        model_options = replace(model_options, sigma=resolve_sigma(loaded_model.metadata, model_options.sigma))
    elif loaded_model.metadata.sigma:
        logger.info(
            "These are the base model's predictions, which no certificate covers. For the smoothed classifier's, "
            "set %s.",
            format_option("smoothed", True),
        )
    all_images = list_unlabelled_images(paths)
    readable_images = drop_unreadable_images(all_images, model_options)
    loaded_model, preprocessing = prepare_model(model, readable_images, model_options, loaded_model=loaded_model)
    predictions_by_file = {
        prediction.file: prediction
        for prediction in _predict_images(loaded_model, readable_images, preprocessing, model_options)
    }
    predictions = [
        predictions_by_file.get(file) or Prediction(file, UNREADABLE_NAME, math.nan) for file in all_images.get_names()
    ]
    if output_path:
        make_directory(output_path.parent)
        write_atomically(output_path, make_prediction_table(predictions).csv().encode(errors="replace"))
    return predictions


def make_prediction_table(predictions: Sequence[Prediction]) -> Table:
    header = ["file", "prediction", "probability"]
    if any(prediction.description for prediction in predictions):
        header.append("description")
    rows = [
        [prediction.file, prediction.class_name, f"{prediction.probability:.4f}", prediction.description][: len(header)]
        for prediction in predictions
    ]
    return Table(header, rows, "")


def _parse_paths(images: StrPath | Sequence[StrPath]) -> list[Path]:
    if isinstance(images, str) or not isinstance(images, Iterable):
        images = [images]
    paths = []
    for path in images:
        if not isinstance(path, str | PathLike):
            raise InputError(
                f"predict takes the paths of files and directories, but images holds a {type(path).__name__}. For "
                "pixels, call askvit.load(model)(images)."
            )
        paths.append(Path(path).expanduser())
    return paths


def _predict_images(
    model: Model, images: ImageSet, preprocessing: PreprocessConfig, options: PredictOptions
) -> list[Prediction]:
    """Predict with the smoothed classifier if `options.sigma` is set, and otherwise with `model` itself."""
    scan = images.scan(preprocessing, MAX_INFERENCE_CACHE_BYTES)
    images = scan.data
    descriptions = wordnet.get_imagenet_classes()
    if not options.sigma and (names := query_class_names(model, images, preprocessing, options.batch_size)):
        files = images.get_names()
        return [Prediction(file, name, math.nan) for file, name in zip(files, names, strict=True)]
    predictions: list[Prediction] = []
    with open_classifier(model, images, preprocessing, options.batch_size, options.seed) as classifier:
        if classifier.returns_labels and options.sigma and not model.metadata.class_names:
            raise InputError(f"To count the votes of a function that returns labels, set {format_option('classes')}.")
        class_names = map_labels(images, model.metadata.class_names, classifier.num_classes).class_names
        class_names = class_names or tuple(map(str, range(classifier.num_classes)))
        no_class_name = NAN_OUTPUT_NAME
        if options.sigma:
            sample = load_sample(classifier, images, preprocessing)
            classifier = make_voting_classifier(classifier, sample, options.sigma)
            no_class_name = ABSTAINED_NAME
        for chunk in images.iterate_chunks(get_shard_size(preprocessing.shape, classifier.device)):
            pixels = classifier.to_device(chunk.read(preprocessing))
            digests = scan.digests[len(predictions) : len(predictions) + len(chunk)]
            labels, probabilities = _classify_pixels(classifier, pixels, digests, options)
            rows = zip(chunk.get_names(), labels.tolist(), probabilities.amax(1).tolist(), strict=True)
            for file, label, probability in rows:
                class_name = class_names[label] if label >= 0 else no_class_name
                predictions.append(Prediction(file, class_name, probability, descriptions.get(class_name, "")))
    return predictions


def _classify_pixels(
    classifier: ModuleClassifier, pixels: Tensor, digests: list[bytes], options: PredictOptions
) -> tuple[Tensor, Tensor]:
    """Return the labels (N,), with -1 for no class, and the probabilities (N, num_classes)."""
    if not options.sigma:
        logits = classifier.compute_logits(pixels)
        return predict_labels(logits), logits.softmax(1)
    # Seeded by the content, so that a perturbed image does not meet the noise that it may have been optimized for.
    generators = [make_generator(options.seed, int.from_bytes(digest), device=pixels.device) for digest in digests]
    noisy_images = NoisyImages(pixels, generators, options.sigma)
    predictions = predict_smoothed(classifier, noisy_images, options.samples, options.alpha)
    return predictions.labels, predictions.vote_fractions
