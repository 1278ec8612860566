from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from helpers import TINY_SWITCHES
from PIL import Image
from torch import nn

import askvit
from askvit import InputError
from askvit.cli import main


@pytest.fixture
def image_path(color_directory):
    return color_directory / "red/0.png"


def test_cli_draws_every_model_in_one_figure(run, image_path, capsys):
    askvit.explain(run, image_path, out="single.png")

    main(["explain", str(run), str(image_path), "--also", str(run), "--out", "new/figure.PNG"])

    assert capsys.readouterr().out.count("Clean: red") == 2
    assert Image.open("new/figure.PNG").height / Image.open("single.png").height == pytest.approx(2, abs=0.2)


def test_adversarial_example_uses_run_epsilon(run, image_path):
    (explanation,) = askvit.explain(run, image_path)

    perturbation = explanation.adversarial.image - explanation.clean.image
    assert perturbation.abs().max() == pytest.approx(4 / 255)


def test_class_name_is_not_parsed_as_markup(image_path):
    network = askvit.create_model("ask_vit_nano", num_classes=5, img_size=8, **TINY_SWITCHES).eval()
    model = askvit.load(network, classes=[rf"$\bad{letter}$ <b>" for letter in "abcde"])

    askvit.explain(model, image_path, eps=0, out="figure.svg")  # the names are invalid as mathtext

    assert not list(ElementTree.parse("figure.svg").iter("{*}b"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": "atention"}, "Did you mean attention"),
        ({"views": "projection"}, "none of the layers"),
        ({"block": 2}, "block=2 .* 1 to 1"),
        ({"block": 0}, "block=0 .* 1 to 1"),
        ({"out": "a.gif"}, "figure format"),
        ({"attack": "pgd,cw"}, "attack='pgd,cw' .* one attack"),
    ],
)
def test_invalid_option_is_rejected(options, message, run, image_path):
    with pytest.raises(InputError, match=message):
        askvit.explain(run, image_path, **options)


def test_existing_output_file_is_preserved(run, image_path):
    Path("existing.png").write_text("original")

    with pytest.raises(InputError, match="exists"):
        askvit.explain(run, image_path, out="existing.png")

    assert Path("existing.png").read_text() == "original"


def test_model_without_feature_maps_is_rejected():
    with pytest.raises(InputError, match="none of the layers"):
        askvit.explain(nn.Sequential(nn.Flatten(), nn.Linear(108, 2)), torch.rand(3, 6, 6))


def test_directory_of_images_is_rejected(run, color_directory):
    with pytest.raises(InputError, match="must be one image"):
        askvit.explain(run, color_directory)


def test_default_attack_suits_threat_model_without_norm(run, image_path):
    (explanation,) = askvit.explain(run, image_path, threat="corruptions:only=contrast")

    assert explanation.adversarial.caption.startswith("verdict at corruptions")
