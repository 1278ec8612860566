import torch
from helpers import TINY_SWITCHES, Linear, Wrapped

from askvit.data.arrays import from_arrays
from askvit.models.metadata import ModelMetadata
from askvit.options import ModelOptions
from askvit.pipeline.model_loading import open_trained_model
from askvit.pipeline.setup import match_classes, open_classifier, prepare_model
from askvit.runtime.preprocess_config import PreprocessConfig

SHAPE = (1, 8, 8)
IMAGES = from_arrays("data", torch.rand(4, *SHAPE), ["c", "a", "c", "a"])


def test_registered_name_is_built_for_images():
    model, preprocessing = prepare_model("ask_vit_nano", IMAGES, ModelOptions(), TINY_SWITCHES)

    assert preprocessing.shape == SHAPE
    assert model(IMAGES.read(preprocessing).float()).shape == (4, 2)


def test_loaded_model_is_not_loaded_again():
    module = Linear(shape=SHAPE)
    loaded_model = open_trained_model(module, ModelOptions())

    model, _ = prepare_model(module, IMAGES, ModelOptions(), loaded_model=loaded_model)

    assert model is loaded_model


def test_classifier_is_adapted_to_probabilities():
    module = Wrapped(Linear(shape=SHAPE), after=torch.nn.Softmax(1))

    with open_classifier(module, IMAGES, PreprocessConfig(SHAPE)) as classifier:
        assert classifier.returns_probabilities


def test_restricted_classifier_and_labels_share_class_indices():
    metadata = ModelMetadata("model", class_names=("a", "b", "c"))

    with open_classifier(Linear(3, SHAPE), IMAGES, PreprocessConfig(SHAPE)) as classifier:
        classifier, images = match_classes(classifier, metadata, IMAGES, IMAGES, restrict_classes=True)

    assert classifier.class_indices == [0, 2]
    assert images.labels.tolist() == [1, 0, 1, 0]
