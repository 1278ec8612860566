"""`timm:` and `hf:` models get their library's input, also when fine-tuned or exported.

benchmarks/preprocessing.py covers every config and architecture.
"""

import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import write_classes
from PIL import Image
from timm.data import create_transform, resolve_data_config
from timm.models._hub import save_for_hf
from torch import nn

import askvit
from askvit import InputError
from askvit.data.files import list_unlabelled_images
from askvit.models import Model, ModelMetadata, timm_models
from askvit.pipeline.preprocessing import resolve_preprocessing
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.preprocess_config import PreprocessConfig

TRANSFORMER_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CROP_SIZE = {"height": 32, "width": 32}
HF_MODEL_NAMES = ["mobilevit", "efficientnet", "efficientnet with offset", "distilled deit", "timm"]


def write_photos(preprocessing):
    """Write a landscape photo, a portrait photo and one at the input size."""
    generator = np.random.default_rng(0)
    paths = []
    for height, width in ((87, 131), (150, 101), preprocessing.shape[1:]):
        paths.append(Path(f"{height}x{width}.png"))
        Image.fromarray(generator.integers(0, 256, (height, width, 3), dtype=np.uint8)).save(paths[-1])
    return paths


def read_photo(path, preprocessing):
    return to_float(list_unlabelled_images([path]).read(preprocessing))


def write_training_data():
    return write_classes(Path("data"), {"dark": (30, 30, 30), "light": (220, 220, 220)}, count=5, size=(40, 50))


def save_hf_model(name):
    """Save a small model of three classes in the directory "model"."""
    torch.manual_seed(0)
    if name == "timm":
        save_for_hf(timm.create_model("test_resnet", num_classes=3), "model", safe_serialization=True)
        return
    if name == "mobilevit":
        sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
        config = transformers.MobileViTConfig(image_size=32, num_labels=3, initializer_range=0.3, **sizes)
        network = transformers.MobileViTForImageClassification(config)
        processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=CROP_SIZE)
    elif name == "distilled deit":
        config = transformers.DeiTConfig(image_size=32, num_labels=3, **TRANSFORMER_SIZES)
        network = transformers.DeiTForImageClassificationWithTeacher(config)
        processor = transformers.DeiTImageProcessor(size={"height": 36, "width": 36}, crop_size=CROP_SIZE)
    else:
        config = transformers.EfficientNetConfig(
            width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, num_labels=3, initializer_range=0.5
        )
        network = transformers.EfficientNetForImageClassification(config)
        options = {"rescale_offset": True, "rescale_factor": 1 / 127.5} if "offset" in name else {}
        processor = transformers.EfficientNetImageProcessor(size=CROP_SIZE, image_std=[0.4, 0.5, 0.6], **options)
    network.save_pretrained("model")
    processor.save_pretrained("model")


@pytest.mark.parametrize("input_size", [(3, 64, 64), (3, 48, 70)], ids=str)
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_input_equals_timm_transform(crop_mode, crop_pct, input_size):
    config = resolve_data_config({"crop_mode": crop_mode, "crop_pct": crop_pct, "input_size": input_size})
    preprocessing = PreprocessConfig.from_dict(
        json.loads(json.dumps(asdict(timm_models.make_preprocess_config(config, {}))))
    )
    transform = create_transform(**config, normalize=False)

    for path in write_photos(preprocessing):
        assert torch.equal(read_photo(path, preprocessing)[0], to_float(transform(Image.open(path))))


def test_array_at_input_size_is_not_resized():
    preprocessing = askvit.load("test_resnet").metadata.preprocessing
    images = torch.rand(2, *preprocessing.shape)

    assert preprocessing(images) is images


def test_preprocessing_of_earlier_release_leaves_photo_at_input_size_unchanged():
    preprocessing = PreprocessConfig.from_dict(
        {"shape": [3, 8, 8], "crop_share": 0.875, "interpolation": "bicubic", "processor": None}
    )
    images = torch.rand(2, 3, 8, 8)

    assert preprocessing.preprocess_photo(images) is images
    assert not preprocessing.allow_draft


@pytest.mark.parametrize("crop_mode", [None, "center", "squash", "border"])
@pytest.mark.parametrize("size", [(60_000, 1), (1, 60_000)], ids=str)
def test_very_long_image_is_resized_in_bounded_memory(size, crop_mode, monkeypatch):
    resize = Image.Image.resize

    def resize_within_limit(image, scaled_size, *arguments, **options):
        assert scaled_size[0] * scaled_size[1] < 2**25
        return resize(image, scaled_size, *arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", resize_within_limit)

    resized = PreprocessConfig((1, 224, 224), crop_mode=crop_mode)(torch.full((1, 1, *size), 200, dtype=torch.uint8))

    assert resized.shape == (1, 1, 224, 224)
    assert resized.max() == 200


def test_large_photo_for_model_of_unknown_size_is_refused():
    Image.new("RGB", (4000, 3000)).save("photo.jpg")

    with pytest.raises(InputError, match=r"4,000 x 3,000 .* .*image.size"):
        resolve_preprocessing(ModelMetadata("own"), list_unlabelled_images([Path("photo.jpg")]), None)


@pytest.mark.parametrize("name", HF_MODEL_NAMES)
def test_hf_model_equals_its_processor_and_network(name):
    save_hf_model(name)
    processor = transformers.AutoImageProcessor.from_pretrained("model")
    network = transformers.AutoModelForImageClassification.from_pretrained("model")

    model = askvit.load("hf:model")

    for path in write_photos(model.metadata.preprocessing):
        expected_input = processor(Image.open(path), return_tensors="pt")["pixel_values"]
        images = read_photo(path, model.metadata.preprocessing)
        torch.testing.assert_close(model.normalise(images), expected_input)
        torch.testing.assert_close(model(images), network(expected_input).logits, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["mobilevit", "efficientnet", "distilled deit", "timm"])
def test_fine_tuned_hf_model_reloads_to_same_logits(name):
    save_hf_model(name)
    trained = askvit.train("hf:model", write_training_data(), out="run", epochs=1, eps=0, precision="fp32")
    images = torch.rand(2, *trained.metadata.preprocessing.shape)

    loaded = askvit.load("run")

    assert loaded.metadata.preprocessing == trained.metadata.preprocessing
    torch.testing.assert_close(loaded(images), trained(images))
    assert loaded(images).shape == (2, 2)


def test_channel_flip_is_applied_once_with_preprocessing_of_earlier_release():
    save_hf_model("mobilevit")
    metadata = askvit.load("hf:model").metadata
    legacy_preprocessing = metadata.preprocessing.to_legacy()
    legacy_model = Model(
        nn.Identity(), ModelMetadata("legacy", preprocessing=legacy_preprocessing, normalization=metadata.normalization)
    )
    path = write_photos(metadata.preprocessing)[0]

    actual = legacy_model.normalise(read_photo(path, legacy_preprocessing))

    assert torch.equal(actual, read_photo(path, metadata.preprocessing).flip(1))


def test_export_contains_channel_flip():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    normalization = {"mean": [0.0] * 3, "std": [1.0] * 3, "flip_channels": True}
    model = Model(network, ModelMetadata("BGR", preprocessing=PreprocessConfig((3, 4, 4)), normalization=normalization))
    red_images = torch.eye(3)[0].view(1, 3, 1, 1).repeat(2, 1, 4, 4)

    askvit.export(model, out="model.pt2")

    assert torch.export.load("model.pt2").module()(red_images).tolist() == [[0, 0, 1]] * 2


@pytest.fixture
def skip_timm_download(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *arguments, **options: None)


def test_fbnetc_is_rebuilt_with_pretrained_batch_norm_eps(skip_timm_download):
    architecture = askvit.load("timm:fbnetc_100").metadata.architecture

    rebuilt = timm_models.build_model(architecture["name"], architecture["options"])

    assert rebuilt.network.bn1.eps == timm.create_model("fbnetc_100", pretrained=True).bn1.eps


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "ask_vit_nano"])
def test_backbone_without_head_is_refused_for_evaluation(name):
    backbone = timm.create_model(name, num_classes=0)

    with pytest.raises(InputError, match="no classification head"):
        askvit.evaluate(backbone, (torch.rand(2, 3, 160, 160), torch.arange(2)), eps=0)


def test_backbone_with_head_added_by_user_is_evaluated():
    network = timm.create_model("test_resnet", num_classes=0)
    network.fc = nn.Linear(network.num_features, 2)

    assert askvit.evaluate(network, (torch.rand(2, 3, 32, 32), torch.arange(2)), eps=0).image_count == 2


def test_backbone_without_head_can_be_fine_tuned():
    backbone = timm.create_model("test_resnet", num_classes=0)

    model = askvit.train(backbone, write_training_data(), out="run", epochs=1, eps=0, precision="fp32")

    assert model(torch.rand(1, 3, 40, 50)).shape == (1, 2)


@pytest.mark.parametrize("name", ["ask_vit_nano.x", "test_resnet.x", "timm:test_resnet.x"])
def test_unknown_weight_tag_is_refused(name):
    with pytest.raises(InputError, match="tag"):
        askvit.load(name)


@pytest.mark.parametrize(("user_value", "expected"), [(None, "1"), ("0", "0")])
def test_onnxruntime_telemetry_is_disabled_before_import(user_value, expected, run, monkeypatch):
    def report_variable(name, *arguments):
        raise InputError(f"imported with {os.environ.get('ORT_DISABLE_TELEMETRY')}")

    monkeypatch.setattr("askvit.models.exported.loading.require_package", report_variable)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if user_value:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", user_value)

    with pytest.raises(InputError, match=f"imported with {expected}"):
        askvit.export(run, out="model.onnx")
