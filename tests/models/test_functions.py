import pytest
import torch

import askvit
from askvit import InputError

PLUGIN_SOURCE = """
from torch import nn
def classify(images, scale=2):
    return (scale * images.flatten(1)).tolist()
def build_function():
    return classify
def build_module(width=2):
    return nn.Flatten()
def compare(images, labels):
    return labels
"""
IMAGES = torch.tensor([0.25, 0.5]).view(1, 2, 1, 1)


@pytest.fixture
def plugin_path(tmp_path):
    path = tmp_path / "service.py"
    path.write_text(PLUGIN_SOURCE)
    return path


@pytest.mark.parametrize(
    ("name", "expected"), [("classify", [[0.5, 1]]), ("build_function", [[0.5, 1]]), ("build_module", [[0.25, 0.5]])]
)
def test_a_plugin_takes_the_images_or_builds_a_model(plugin_path, name, expected):
    assert askvit.load(f"{plugin_path}:{name}")(IMAGES).tolist() == expected


def test_a_function_with_two_required_arguments_is_refused(plugin_path):
    with pytest.raises(InputError, match="only required argument"):
        askvit.load(f"{plugin_path}:compare")


def test_a_loaded_function_maps_class_names_to_one_hot_rows():
    model = askvit.load(lambda images: ["dog"], classes="cat,dog")

    assert model(IMAGES).tolist() == [[0, 1]]
