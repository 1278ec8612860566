"""Each view against the same quantity computed directly."""

import pytest
import torch
from helpers import TINY_SWITCHES
from torch import nn
from torchvision.models import VisionTransformer

import askvit

BRANCHES_TITLE = "SK's 3 x 3 share by block"


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def make_model(name, **switches):
    return askvit.create_model(name, num_classes=5, **switches).eval()


def make_pooling_cnn():
    body = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU())
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))


def compute_panels(model, image, **options):
    (explanation,) = askvit.explain(model, image, eps=0, **options)
    return {title: panel.values for title, panel in explanation.clean.panels.items()}


def capture_layer_call(model, layer, image):
    """Return the input and the output of `layer`."""
    tensors = []

    def record_call(_, inputs, output):
        tensors.extend([inputs[0].detach().clone(), output.detach().clone()])

    with layer.register_forward_hook(record_call):
        model(image[None])
    return tensors


def compute_contrast(feature_map):
    return (feature_map - feature_map.mean((1, 2), keepdim=True)).square().mean(0).sqrt()


@pytest.mark.parametrize(("scaled_blocks", "logit_scale"), [(0, 1), (1, 0.5)])
@pytest.mark.parametrize(("image_size", "grid_size"), [((32, 32), (8, 8)), ((32, 48), (8, 12))])
def test_attention_view_equals_softmax_mean(scaled_blocks, logit_scale, image_size, grid_size):
    model = make_model("ask_vit_nano", img_size=image_size, scaled_blocks=scaled_blocks)
    image = torch.rand(3, *image_size)
    _, qkv = capture_layer_call(model, model.stages[0][0].attn.qkv, image)
    query, key, _ = qkv[0].view(-1, 3, 2, 32).permute(1, 2, 0, 3)
    weights = (query @ key.mT / 32**0.5 * logit_scale).softmax(-1)

    panels = compute_panels(model, image, views="attention", block=1)

    torch.testing.assert_close(panels["Attention"], weights.mean((0, 1)).view(grid_size), atol=1e-7, rtol=1e-4)


def test_attention_view_shows_class_token_row():
    model = make_model("deit_tiny_patch16_224", img_size=48, depth=2)
    image = torch.rand(3, 48, 48)
    _, qkv = capture_layer_call(model, model.network.blocks[1].attn.qkv, image)
    query, key, _ = qkv[0].view(10, 3, 3, 64).permute(1, 2, 0, 3)
    expected = (query @ key.mT / 8).softmax(-1)[:, 0, 1:].mean(0).view(3, 3)

    torch.testing.assert_close(compute_panels(model, image)["Attention"], expected)


def test_default_views_of_timm_transformer_use_patch_grid():
    model = make_model("deit_tiny_patch16_224", img_size=48, depth=2)

    panels = compute_panels(model, torch.rand(3, 48, 48))

    shapes = [(title, values.shape) for title, values in panels.items()]
    assert shapes == [("Attention", (3, 3)), ("Features", (3, 3)), ("Class activation", (3, 3))]


def test_attention_view_supports_torch_multihead_attention():
    model = VisionTransformer(32, 8, 1, 2, 16, 16, num_classes=5).eval()
    image = torch.rand(3, 32, 32)
    block = model.encoder.layers[0]
    _, tokens = capture_layer_call(model, block.ln_1, image)
    _, weights = block.self_attention(tokens, tokens, tokens)

    panels = compute_panels(model, image, views="attention")

    torch.testing.assert_close(panels["Attention"], weights[0, 0, 1:].view(4, 4))


def test_cam_view_equals_classic_cam_under_global_pooling():
    model = make_pooling_cnn()
    image = torch.rand(3, 9, 9)
    model[3].weight.data[:, :3].abs_()
    class_weights = model[3].weight[model(image[None]).argmax()]
    expected = torch.einsum("c,chw->hw", class_weights, model[0](image)).relu().detach() / 49

    panels = compute_panels(model, image)

    assert expected.any()
    torch.testing.assert_close(panels["Class activation"], expected)


def test_default_views_of_cnn_omit_attention():
    assert list(compute_panels(make_pooling_cnn(), torch.rand(3, 9, 9))) == ["Features", "Class activation"]


@pytest.mark.parametrize(("mixer", "unit_title"), [("sk", "X + SK"), ("se", "X + SE")])
def test_block_view_names_mixer_unit(mixer, unit_title):
    model = make_model("ask_vit_nano", img_size=32, mixer=mixer, **TINY_SWITCHES)

    assert list(compute_panels(model, torch.rand(3, 32, 32), views="block")) == ["X", "X + attention", unit_title]


def test_block_view_shows_mixer_input_when_gain_is_zero():
    model = make_model("ask_vit_nano", img_size=32)
    image = torch.rand(3, 32, 32)
    block = model.stages[0][0]
    block.mixer.gain.data.zero_()
    _, tokens = capture_layer_call(model, block.norm1, image)

    panels = compute_panels(model, image, views="block", block=1)

    torch.testing.assert_close(panels["X + SK"], compute_contrast(tokens[0].T.unflatten(1, (8, 8))))


def test_branches_view_shows_one_weight_per_block():
    model = make_model("ask_vit_nano", img_size=32)
    for block in (*model.stages[0], *model.stages[1][:2]):
        block.mixer.unit.select.weight.data.zero_()

    weights = compute_panels(model, torch.rand(3, 32, 32), views=["block", "branches"], block=1)[BRANCHES_TITLE]

    assert len(weights) == 4
    assert weights[:3].tolist() == [0.5] * 3


def test_projection_view_shows_value_projection_activations():
    model = make_model("resnet_se_vit_nano", img_size=32)
    image = torch.rand(3, 32, 32)
    projection = model.stages[1].blocks[0].attn.spatial["v"]
    inputs, _ = capture_layer_call(model, projection, image)
    normalized = projection.body(inputs)
    gated = projection.se(normalized)
    residual_sum = inputs + gated
    activations = {"Input": inputs, "BN": normalized, "SE": gated, "Sum": residual_sum, "ReLU": residual_sum.relu()}
    expected = {title: compute_contrast(values[0]) for title, values in activations.items()}

    torch.testing.assert_close(compute_panels(model, image, views="projection", block=2), expected)
