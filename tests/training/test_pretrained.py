import logging
from pathlib import Path

import pytest
import timm
import torch
import transformers
from helpers import CLASS_COLORS, Linear, make_cnn, write_classes
from torch import nn
from training_helpers import read_record

import askvit
from askvit import InputError
from askvit.training.pretrained import has_trained_layers

FROM_SCRATCH_LR = 6e-3


def make_backbone(is_trained):
    """Training is imitated by a rank-one term with the norm of the random weights."""
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.Tanh())
    if is_trained:
        backbone[1].weight.data += backbone[1].weight.std() * torch.randn(32, 1) * torch.randn(192)
    return backbone


@pytest.mark.parametrize(
    "initialize", [nn.init.normal_, nn.init.uniform_, nn.init.orthogonal_, nn.init.eye_, nn.init.zeros_, nn.init.ones_]
)
def test_initialized_layers_are_not_trained(initialize):
    layer = nn.Linear(64, 16)
    initialize(layer.weight)

    assert not has_trained_layers(layer)


def test_normalization_layer_is_trained_once_its_bias_varies():
    layer = nn.LayerNorm(4)
    assert not has_trained_layers(layer)

    layer.bias.data[0] = 0.1

    assert has_trained_layers(layer)


@pytest.mark.parametrize("is_trained", [False, True])
def test_backbone_below_new_head_decides_lr(is_trained, color_directory):
    module = nn.Sequential(make_backbone(is_trained), nn.Linear(32, 3))
    nn.init.zeros_(module[1].weight)

    askvit.train(module, color_directory, out="a", epochs=0.1)

    assert (read_record("a")["config"]["lr"] < FROM_SCRATCH_LR) == is_trained


def test_new_head_is_fitted_before_first_step(color_directory):
    module = nn.Sequential(make_backbone(is_trained=True), nn.Linear(32, 7))

    askvit.train(module, color_directory, out="a", epochs=0.1, eps=0, lr=1e-9)

    assert read_record("a")["history"][0]["clean_accuracy"] == 1


def test_recipe_is_logged_before_training(color_directory, caplog):
    logs = []
    module = nn.Sequential(make_backbone(is_trained=False), nn.Linear(32, 3))

    with caplog.at_level(logging.INFO, "askvit"):
        askvit.train(
            module, color_directory, out="a", epochs=0.1, lr=0.02, progress=lambda *_: logs.append(caplog.text)
        )

    assert "objective=n-fgsm, attack_steps=1, eps_warmup=0.25, guard, optimiser=muon, lr=0.02" in logs[-1]


def test_timm_backbone_with_as_many_features_as_classes_gets_head():
    write_classes(Path("data"), CLASS_COLORS, count=5)
    network = timm.create_model("test_vit", num_classes=0, img_size=8, patch_size=4, embed_dim=3, num_heads=1, depth=1)

    askvit.train(network, "data", out="a", epochs=0.1)

    assert isinstance(network.head, nn.Linear)


@pytest.fixture
def dinov2_backbone():
    config = transformers.Dinov2Config(
        image_size=16, patch_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.AutoModel.from_config(config).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    return "hf:model"


def test_transformers_backbone_trains_and_reloads(dinov2_backbone):
    write_classes(Path("data"), CLASS_COLORS, count=5)
    images = torch.rand(2, 3, 16, 16)

    model = askvit.train(dinov2_backbone, "data", out="a", epochs=1)

    assert read_record("a")["config"]["lr"] < FROM_SCRATCH_LR
    torch.testing.assert_close(askvit.load("a")(images), model(images))
    torch.testing.assert_close(askvit.load(dinov2_backbone, weights="a")(images), model(images))


def test_transformers_backbone_cannot_be_evaluated(dinov2_backbone, color_directory):
    with pytest.raises(InputError, match="no classification head"):
        askvit.evaluate(dinov2_backbone, color_directory)


@pytest.mark.parametrize(("options", "is_frozen"), [({"ema": 0.2}, True), ({"freeze_batch_norm": False}, False)])
def test_batch_norm_of_trained_model_is_frozen_on_few_images(options, is_frozen):
    model, data = make_cnn(count=30)
    model[1].bias.data.normal_()
    initial_mean = model[1].running_mean.clone()

    askvit.train(model, data, out="a", epochs=0.5, **options)

    assert torch.equal(model[1].running_mean, initial_mean) == is_frozen


@pytest.mark.parametrize(
    ("minority_count", "options", "expected_objective", "expected_steps"),
    [
        (10, {"eps": 0.01}, "trades", 2),
        (20, {"eps": 0.01}, "n-fgsm", 1),
        (10, {"eps": 0.01, "objective": "n-fgsm"}, "n-fgsm", 1),
        (10, {"eps": 0.01, "attack_steps": 1}, "n-fgsm", 1),
        (10, {"eps": 0.01, "loss": nn.functional.cross_entropy}, "n-fgsm", 1),
        (10, {"eps": 0}, "n-fgsm", 1),
        (10, {"threat": "spatial"}, "n-fgsm", 1),
    ],
)
def test_trained_model_is_hardened_on_few_imbalanced_images_with_trades(
    minority_count, options, expected_objective, expected_steps
):
    model, (images, _) = make_cnn(classes=2, count=40)
    model[1].bias.data.normal_()
    labels = (torch.arange(40) < minority_count).long()

    askvit.train(model, (images, labels), out="a", epochs=0.5, **options)

    config = read_record("a")["config"]
    assert (config["objective"], config["attack_steps"]) == (expected_objective, expected_steps)


def test_untrained_module_for_other_classes_trains_from_scratch(color_directory):
    module = nn.Sequential(make_backbone(is_trained=False), nn.BatchNorm1d(32), nn.Linear(32, 7))
    module[1].running_var.fill_(1e9)  # so that the random head cannot classify the colors by chance

    askvit.train(module, color_directory, out="a", epochs=0.1)

    assert read_record("a")["config"]["lr"] == FROM_SCRATCH_LR


@pytest.mark.parametrize(
    ("norm_layers", "image_count", "expected_lr"),
    [
        ([nn.LayerNorm], 60, 6.4e-5),
        ([nn.LayerNorm], 3000, 4e-4),
        ([nn.BatchNorm1d], 60, 4e-4),
        ([nn.LayerNorm, nn.BatchNorm1d], 60, 4e-4),
    ],
)
def test_layer_norm_network_gets_lower_lr_on_few_images(norm_layers, image_count, expected_lr):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(108, 32), *(layer(32) for layer in norm_layers), nn.Linear(32, 3))
    for parameter in module.parameters():
        parameter.data = 0.01 * torch.randn_like(parameter).sign()  # the biases mark the layers as trained

    askvit.train(module, Linear(3, count=image_count).data, out="a", epochs=0.1)

    assert read_record("a")["config"]["lr"] == expected_lr
