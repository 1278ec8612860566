"""Detects a model that has collapsed into predicting a single class."""

from torch import Tensor

from askvit.classifiers.module import ModuleClassifier
from askvit.data.dataset import ImageSet
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.training.balancing import compute_image_weights, sample_balanced_images
from askvit.training.preparation import TrainingData

SAMPLE_SIZE = 128
MIN_VALIDATION_IMAGES = 10  # with fewer, or with one class, the training images are used
MIN_COLLAPSED_FRACTION = 0.95  # of the predictions that name one class, with all true classes weighted equally


def predict_balanced_sample(
    classifier: ModuleClassifier, images: ImageSet, preprocessing: PreprocessConfig
) -> tuple[Tensor, Tensor]:
    """Return the predictions (N,) and the labels (N,) of up to `SAMPLE_SIZE` images, in which rare classes occur."""
    sample = sample_balanced_images(images, SAMPLE_SIZE)
    logits = classifier.compute_logits(classifier.to_device(sample.read(preprocessing)))
    return logits.argmax(1).cpu(), sample.labels


def detect_class_collapse(data: TrainingData, classifier: ModuleClassifier) -> bool:
    """Return whether `classifier` predicts the same class for nearly all clean images of every class."""
    images = data.validation
    if len(images) < MIN_VALIDATION_IMAGES or len(images.labels.unique()) < 2:
        images = data.training
    predictions, labels = predict_balanced_sample(classifier, images, data.preprocessing)
    fractions = predictions.bincount(compute_image_weights(labels, balance=True))
    return len(labels.unique()) > 1 and float(fractions.max()) >= MIN_COLLAPSED_FRACTION
