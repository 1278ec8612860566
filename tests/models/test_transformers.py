from pathlib import Path

import pytest
import torch
import transformers
from helpers import CLASS_COLORS, write_classes
from PIL import Image

import askvit
from askvit import InputError

ID_TO_LABEL = {0: "red", 1: "blue", 2: "green"}
VIT_INPUT_SIZE = {"height": 16, "width": 16}


def save_model(config, processor):
    torch.manual_seed(0)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained("model")
    processor.save_pretrained("model")


def save_vit(**processor_options):
    """Save a small model, whose processor changes the aspect ratio, in the directory "model"."""
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=8,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        id2label=ID_TO_LABEL,
    )
    save_model(config, transformers.ViTImageProcessor(size=VIT_INPUT_SIZE, **processor_options))


def save_resnet():
    """Save a small model, whose processor crops, in the directory "model"."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=ID_TO_LABEL)
    save_model(config, transformers.ConvNextImageProcessor(size={"shortest_edge": 16}))


@pytest.mark.parametrize("save_pretrained", [save_vit, save_resnet])
def test_predict_matches_transformers_pipeline(save_pretrained):
    save_pretrained()
    paths = sorted(write_classes(Path("data"), CLASS_COLORS, count=2, size=(37, 58)).glob("*/*"))
    pipeline = transformers.pipeline("image-classification", "model", device="cpu")
    expected = [ranking[0] for ranking in pipeline([Image.open(path) for path in paths])]

    predictions = askvit.predict("hf:model", "data")

    assert [row.class_name for row in predictions] == [row["label"] for row in expected]
    assert [row.probability for row in predictions] == pytest.approx([row["score"] for row in expected], abs=1e-6)


@pytest.mark.parametrize("save_pretrained", [save_vit, save_resnet])
def test_fine_tuned_run_loads_without_original_model(save_pretrained):
    save_pretrained()
    write_classes(Path("data"), {"dark": (30, 30, 30), "light": (220, 220, 220)}, count=10, size=(20, 30))
    model = askvit.train("hf:model", "data", out="run", epochs=1)
    images = torch.rand(2, 3, 16, 16)

    Path("model").rename("moved")

    torch.testing.assert_close(askvit.load("run")(images), model(images))
    assert askvit.evaluate("run", eps=0).image_count == 4


def test_load_rejects_unsupported_processor():
    save_vit(rescale_factor=1)

    with pytest.raises(InputError, match="more to images than resize"):
        askvit.load("hf:model")


def test_model_without_head_returns_features():
    save_vit()
    transformers.AutoModel.from_pretrained("model").save_pretrained("model")

    assert askvit.load("hf:model")(torch.rand(2, 3, 16, 16)).shape == (2, 16)


def test_load_rejects_backbone_with_missing_layers():
    save_vit()
    transformers.AutoModel.from_pretrained("model").save_pretrained("model")
    transformers.AutoConfig.from_pretrained("model", num_hidden_layers=2).save_pretrained("model")

    with pytest.raises(InputError, match="no weights for vit"):
        askvit.load("hf:model")
