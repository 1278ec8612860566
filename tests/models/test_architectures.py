import copy
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import askvit
import askvit.models
from askvit import InputError
from askvit.models.architectures.layers import SelectiveKernel
from askvit.models.weights import copy_state, write_state

NUM_CLASSES = 5
PARAMETER_COUNTS = {
    "rvt_tiny": 8_646_376,
    "rvt_tiny_plus": 10_951_336,
    "rvt_small": 22_148_392,
    "rvt_small_plus": 23_300_872,
    "rvt_base": 86_223_784,
    "rvt_base_plus": 88_528_744,
    "cvt_13": 19_997_480,
    "cvt_21": 31_622_696,
    "resnet_se_vit_13": 71_769_704,
    "resnet_se_vit_21": 115_359_464,
    "resnet_se_vit_21_384": 115_359_464,
    "t2t_vit_14": 21_545_550,
    "t2t_vit_19": 39_177_422,
    "t2t_vit_24": 64_105_934,
    "pyramid_tnt_ti": 10_578_529,
    "pyramid_tnt_s": 31_953_200,
    "pyramid_tnt_m": 84_943_572,
    "pyramid_tnt_b": 156_990_072,
    "cifar_resnet56": 1_663_370 - 32,  # the reference implementation has one unused BatchNorm
    "cifar_resnet164": 4_941_578 - 32,
    "ask_vit_tiny": 9_620_968 + 512 + 10 * 192 + 2 * 384,  # RVT with SK units, the stem's SE unit, and the gains
}

SMALL_RVT = {"widths": (32, 64), "depths": (1, 1), "heads": (2, 2), "img_size": 16}
SMALL_CVT = {"widths": (16, 16, 32), "depths": (1, 1, 1), "heads": (1, 1, 2), "img_size": 32}
SMALL_CONFIGS = [
    ("ask_vit_nano", SMALL_RVT | {"in_chans": 1, "img_size": (8, 12)}),
    ("ask_vit_tiny_plus", SMALL_RVT | {"placement": "after"}),
    ("ask_vit_base", SMALL_RVT | {"placement": "parallel", "se_stem": False}),
    ("ask_vit_small", SMALL_RVT | {"mixer": "se"}),
    ("rvt_tiny", SMALL_RVT),
    ("resnet_se_vit_nano", SMALL_CVT | {"kv_stride": 2, "pos_stage": 1}),
    ("resnet_se_vit_13", SMALL_CVT | {"projection": "resnet", "cls_stage": 1, "pos_stage": 2, "depths": (1, 0, 1)}),
    ("resnet_se_vit_13", SMALL_CVT | {"projection": "se", "kv_stride": 2, "cls_stage": 2, "pos_stage": 3}),
    ("resnet_se_vit_21", SMALL_CVT | {"depths": (1, 1, 0)}),
    ("cvt_13", SMALL_CVT | {"cls_stage": "none"}),
    ("t2t_vit_14", {"width": 32, "depth": 1, "heads": 2, "img_size": 32}),
    ("pyramid_tnt_ti", {"width": 32, "depths": (1, 2, 1, 1), "img_size": 128}),
    ("cifar_resnet56", {"blocks": 1, "img_size": 16}),
]
# Tracing time grows with the block count, so each of these keeps only the blocks that take a distinct code path.
COMPILED_CONFIGS = [
    ("ask_vit_nano", SMALL_RVT | {"depths": (0, 1)}),
    ("ask_vit_tiny_plus", SMALL_RVT | {"depths": (1, 0), "placement": "after", "mixer": "se"}),
    ("ask_vit_base", SMALL_RVT | {"depths": (1, 0), "placement": "parallel", "mixer": "se", "se_stem": False}),
    ("rvt_base", SMALL_RVT | {"depths": (1, 0)}),
    ("resnet_se_vit_nano", SMALL_CVT | {"depths": (0, 0, 1), "kv_stride": 2, "pos_stage": 1}),
    ("resnet_se_vit_13", SMALL_CVT | {"depths": (1, 0, 0), "projection": "resnet", "cls_stage": 1}),
    ("resnet_se_vit_13", SMALL_CVT | {"depths": (0, 1, 0), "projection": "se", "kv_stride": 2}),
    ("cvt_13", SMALL_CVT | {"depths": (0, 0, 1), "cls_stage": "none"}),
    ("t2t_vit_14", {"width": 32, "depth": 1, "heads": 2, "img_size": 32}),
    ("pyramid_tnt_ti", {"width": 32, "depths": (1, 0, 0, 2), "img_size": 64}),
    ("cifar_resnet56", {"blocks": 1, "img_size": 16}),
]
OFFICIAL_RVT_NAMES = {
    "stem.conv": "patch_embed.proj.0",
    "stem.bn": "patch_embed.proj.1",
    "stem.embed": "patch_embed.proj.3",
    "stages.0": "transformers.0.blocks",
    "stages.1": "transformers.1.blocks",
    "pools.0": "pools.0.conv",
    "position_scale": "att_mask",
    "expand.0": "fc1",
    "expand.1": "bn1",
    "depthwise.0": "dwconv",
    "depthwise.1": "bn2",
    "reduce.0": "fc2",
    "reduce.1": "bn3",
}
MIXER_SWITCHES = [{}, {"placement": "after"}, {"placement": "parallel", "mixer": "se"}]


def count_parameters(name, **switches):
    with torch.device("meta"), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(nn.init, "trunc_normal_", lambda tensor, **_: tensor)  # slow on the meta device
        return sum(parameter.numel() for parameter in timm.create_model(name, **switches).parameters())


def make_network(name, switches, image_count=4):
    """Return a seeded network in eval mode, and random images of its input size."""
    torch.manual_seed(0)
    network = askvit.create_model(name, num_classes=NUM_CLASSES, **switches)
    return network.eval(), torch.rand(image_count, *network.input_size)


def replace_in_keys(state, replacements):
    for old, new in replacements.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    return state


@pytest.fixture(scope="module", params=SMALL_CONFIGS, ids=lambda config: config[0])
def small_network(request):
    """A network, images and their logits. A test that changes the network copies it first."""
    network, images = make_network(*request.param)
    with torch.no_grad():
        network.train()(images)  # updates BatchNorm's running statistics
        return network.eval(), images, network(images)


@pytest.fixture(scope="module")
def rvt_checkpoint(tmp_path_factory):
    """The path of a checkpoint with the official keys, images and their logits."""
    network, images = make_network("rvt_tiny_plus", SMALL_RVT)
    path = tmp_path_factory.mktemp("rvt") / "rvt.pth"
    torch.save({"model": replace_in_keys(network.state_dict(), OFFICIAL_RVT_NAMES), "args": Namespace(lr=1)}, path)
    return path, images, network(images)


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_parameter_count_matches_reference(name):
    assert count_parameters(name) == PARAMETER_COUNTS[name]


@pytest.mark.parametrize(
    ("depths", "expected_millions"), [((1, 4, 16), 115.4), ((1, 16, 4), 55.1), ((16, 1, 4), 32.7), ((5, 16, 0), 29.0)]
)
def test_resnet_se_vit_parameter_count_matches_table_8(depths, expected_millions):
    assert round(count_parameters("resnet_se_vit_21", depths=depths) / 1e6, 1) == expected_millions


def test_selective_kernel_follows_equations_1_to_6():
    torch.manual_seed(0)
    unit = SelectiveKernel(64).double().eval()
    x = torch.randn(3, 64, 5, 7, dtype=torch.float64)
    for key, value in unit.state_dict().items():
        if key.endswith("running_var"):
            value.uniform_(0.5, 1.5)
        elif value.is_floating_point():
            value.normal_(0, 0.3)

    def apply_bn_relu(values, bn):
        values = (values.movedim(1, -1) - bn.running_mean) / (bn.running_var + bn.eps).sqrt() * bn.weight + bn.bias
        return values.movedim(-1, 1).clamp_min(0)

    u3 = apply_bn_relu(F.conv2d(x, unit.near[0].weight, padding=1, groups=32), unit.near[1])
    u5 = apply_bn_relu(F.conv2d(x, unit.far[0].weight, padding=2, groups=32), unit.far[1])
    s = (u3 + u5).sum((2, 3)) / (5 * 7)
    z = apply_bn_relu(s @ unit.fuse[0].weight.T, unit.fuse[1])
    exp_a, exp_b = ((z @ matrix.T).exp()[..., None, None] for matrix in unit.select.weight.chunk(2))

    assert z.shape == (3, 32)
    assert unit.far[0].kernel_size == (5, 5)
    torch.testing.assert_close(unit(x), (exp_a * u3 + exp_b * u5) / (exp_a + exp_b))


def test_training_mode_accepts_batch_of_one(small_network):
    network, images, _ = small_network

    assert copy.deepcopy(network).train()(images[:1]).shape == (1, NUM_CLASSES)


def test_logits_are_independent_of_batch(small_network):
    network, images, logits = small_network

    torch.testing.assert_close(network(images[:1]), logits[:1], atol=1e-4, rtol=1e-4)


def test_logits_depend_on_image(small_network):
    _, _, logits = small_network

    assert not torch.allclose(logits[0], logits[1], atol=1e-6, rtol=0)


@torch.no_grad()
def test_timm_interface_reproduces_logits(small_network):
    network, images, logits = small_network

    assert torch.equal(network.forward_head(network.forward_features(images)), logits)


def test_every_trainable_parameter_gets_gradient(small_network):
    network, images, _ = small_network
    network = copy.deepcopy(network)
    for module in network.modules():
        if isinstance(module, timm.layers.SEModule):
            module.act = nn.SiLU()  # with one hidden unit, a ReLU has zero gradient half of the time

    F.cross_entropy(network(images), torch.arange(4)).backward()

    gradients = {key: parameter.grad for key, parameter in network.named_parameters() if parameter.requires_grad}
    assert [key for key, gradient in gradients.items() if gradient is None or not gradient.any()] == []


def test_weights_and_switches_round_trip(small_network, tmp_path):
    network, images, logits = small_network
    path = tmp_path / "weights.safetensors"
    write_state(path, copy_state(network))

    model = askvit.load(network.architecture["name"], weights=path, **network.architecture["options"])

    with torch.no_grad():
        assert torch.equal(model(images), logits)


@pytest.mark.parametrize(("name", "switches"), COMPILED_CONFIGS, ids=[name for name, _ in COMPILED_CONFIGS])
def test_compile_finds_no_graph_break(name, switches):
    network, images = make_network(name, switches, image_count=2)
    torch.compiler.reset()

    logits = torch.compile(network.train(), fullgraph=True, backend="eager")(images)

    assert logits.shape == (2, NUM_CLASSES)


@pytest.mark.parametrize("image_size", [2, 8, 28, 84, (40, 120), 299])
def test_ask_vit_accepts_any_image_size(image_size):
    switches = SMALL_RVT | {"img_size": image_size, "in_chans": 2}
    network, images = make_network("ask_vit_tiny_plus", switches, image_count=1)

    assert network(images).shape == (1, NUM_CLASSES)


def test_ask_vit_without_mixer_and_se_stem_equals_rvt():
    network, images = make_network("ask_vit_tiny", SMALL_RVT | {"mixer": "none", "se_stem": False})
    rvt, _ = make_network("rvt_tiny", SMALL_RVT)

    assert list(network.state_dict()) == list(rvt.state_dict())
    assert torch.equal(network(images), rvt(images))


def test_rvt_loads_official_checkpoint(rvt_checkpoint):
    path, images, expected_logits = rvt_checkpoint

    model = askvit.load("rvt_tiny_plus", weights=path, **SMALL_RVT)

    assert torch.equal(model(images), expected_logits)


@pytest.mark.parametrize("switches", MIXER_SWITCHES, ids=str)
def test_ask_vit_from_rvt_checkpoint_reproduces_logits(rvt_checkpoint, switches):
    path, images, expected_logits = rvt_checkpoint

    model = askvit.load("ask_vit_tiny_plus", weights=path, **SMALL_RVT, **switches)

    torch.testing.assert_close(model(images), expected_logits)


@pytest.mark.parametrize("switches", MIXER_SWITCHES, ids=str)
def test_ask_vit_from_rvt_checkpoint_can_train_added_units(rvt_checkpoint, switches):
    path, images, _ = rvt_checkpoint
    model = askvit.load("ask_vit_tiny_plus", weights=path, **SMALL_RVT, **switches)

    model(images).square().sum().backward()

    zeroed_parameters = [value for key, value in model.named_parameters() if key.endswith(("gain", "se.fc2.weight"))]
    assert [bool(parameter.grad.any()) for parameter in zeroed_parameters] == [True] * 3


def test_cvt_loads_official_checkpoint():
    network, images = make_network("cvt_13", SMALL_CVT)
    official_names = {"stages.": "stage"}
    for index in range(3):
        official_names[f"stage{index}.embed"] = f"stage{index}.patch_embed.proj"
        official_names[f"stage{index}.norm"] = f"stage{index}.patch_embed.norm"
    for name in "qkv":
        official_names[f"spatial.{name}.0"] = f"conv_proj_{name}.conv"
        official_names[f"spatial.{name}.1"] = f"conv_proj_{name}.bn"
        official_names[f"linear.{name}"] = f"proj_{name}"
    torch.save(replace_in_keys(network.state_dict(), official_names), "cvt.pth")

    model = askvit.load("cvt_13", weights="cvt.pth", **SMALL_CVT)

    assert torch.equal(model(images), network(images))


@pytest.mark.parametrize(
    ("name", "switches", "message"),
    [
        ("ask_vit_nano", {"mixr": "se"}, "Did you mean mixer"),
        ("ask_vit_nano", {"mixer": "x"}, "sk, se, none"),
        ("ask_vit_nano", {"se_stem": "no"}, "se_stem cannot be 'no'"),
        ("ask_vit_nano", {"depths": (1, -1)}, r"depths cannot be \(1, -1\)"),
        ("ask_vit_nano", {"depths": (1, 1.5)}, r"depths cannot be \(1, 1.5\)"),
        ("ask_vit_nano", {"heads": (3, 6)}, "64 cannot be split among 3 heads"),
        ("cvt_13", {"depths": (1, 2)}, "same number of stages"),
        ("pyramid_tnt_ti", {"img_size": 224}, "multiples of 64"),
    ],
)
def test_create_model_names_invalid_switch(name, switches, message):
    with pytest.raises(InputError, match=message):
        askvit.create_model(name, **switches)


@pytest.mark.parametrize("value", [False, 0, np.False_], ids=repr)
def test_boolean_switch_accepts_values_equal_to_false(value):
    network, _ = make_network("ask_vit_nano", SMALL_RVT | {"se_stem": value})

    assert isinstance(network.stem.se, nn.Identity)
