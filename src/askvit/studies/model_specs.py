"""The studies' networks.

At the small scale the members of a family keep their order by size. At the smoke scale they are all one network.
"""

from dataclasses import replace
from typing import Any

from askvit.studies.declaration import ModelSpec, Options

ASK_VIT_SMALL_SCALE_SWITCHES: dict[str, Options] = {
    "tiny": {},
    "small": {"widths": (96, 256), "heads": (3, 8)},
    "base": {"widths": (128, 384), "heads": (4, 12)},
}


def _make_spec(name: str, small_switches: Options, smoke_name: str, smoke_switches: Options) -> ModelSpec:
    """Return a spec that uses the model `name` at the paper scale, and with `small_switches` at the small scale."""
    return ModelSpec({"paper": (name, {}), "small": (name, small_switches), "smoke": (smoke_name, smoke_switches)})


def make_ask_vit_spec(size: str) -> ModelSpec:
    """At the small scale, the size "tiny" is `ask_vit_nano` with its default switches."""
    small_switches = ASK_VIT_SMALL_SCALE_SWITCHES[size.removesuffix("_plus")]
    smoke_switches = {"widths": (16,), "depths": (1,), "heads": (2,)}
    spec = ModelSpec(
        {
            "paper": (f"ask_vit_{size}", {}),
            "small": ("ask_vit_nano", small_switches),
            "smoke": ("ask_vit_nano", smoke_switches),
        }
    )
    if size.endswith("_plus"):
        return spec.with_scale_switches(small={"scaled_blocks": 2}, smoke={"scaled_blocks": 2})
    return spec


def make_resnet_se_vit_spec(depth: int = 21, image_size: int = 224) -> ModelSpec:
    """At the small scale, depth 21 is `resnet_se_vit_nano`, and smaller patches substitute for a larger image."""
    small_switches: dict[str, Any] = {}
    if depth == 13:
        small_switches["depths"] = (1, 1, 1)
    if image_size > 224:
        small_switches["patch_size"] = 1
    smoke_switches = {"widths": (8, 8, 16), "depths": (1, 1, 1), "heads": (1, 1, 1)}
    return ModelSpec(
        {
            "paper": (f"resnet_se_vit_{depth}", {}),
            "small": ("resnet_se_vit_nano", small_switches),
            "smoke": ("resnet_se_vit_nano", smoke_switches),
        },
        paper_image_size=image_size,
    )


def make_vit_spec(name: str, width: int, patch_size: int = 4) -> ModelSpec:
    small_switches = {"embed_dim": width, "depth": 4, "num_heads": width // 32, "patch_size": patch_size}
    smoke_switches = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 4}
    return _make_spec(name, small_switches, "deit_tiny_patch16_224", smoke_switches)


def make_convit_spec(size: str, num_heads: int) -> ModelSpec:
    """In timm's ConViT, `embed_dim` is the width of one head."""
    small_switches = {"patch_size": 4, "depth": 4, "local_up_to_layer": 3, "embed_dim": 16, "num_heads": num_heads}
    smoke_switches = {"patch_size": 4, "depth": 2, "local_up_to_layer": 1, "embed_dim": 4}
    return _make_spec(f"convit_{size}", small_switches, "convit_tiny", smoke_switches)


def make_tnt_spec(size: str, width: int) -> ModelSpec:
    shared_switches = {"patch_size": 4, "first_stride": 2, "inner_dim": 8, "num_heads_inner": 2, "num_heads_outer": 4}
    small_switches = shared_switches | {"embed_dim": width, "depth": 4}
    smoke_switches = shared_switches | {"embed_dim": 16, "depth": 1}
    return _make_spec(f"tnt_{size}_patch16_224", small_switches, "tnt_s_patch16_224", smoke_switches)


def make_pyramid_tnt_spec(size: str, width: int, image_size: int = 256) -> ModelSpec:
    small_switches = {"width": width, "heads": 2, "inner_heads": 1, "depths": (1, 1, 1, 1)}
    smoke_switches = small_switches | {"width": 16}
    spec = _make_spec(f"pyramid_tnt_{size}", small_switches, "pyramid_tnt_ti", smoke_switches)
    return replace(spec, paper_image_size=image_size, size_multiple=64)


def make_t2t_vit_spec(depth: int, width: int) -> ModelSpec:
    small_switches = {"width": width, "depth": depth // 4, "heads": width // 32}
    smoke_switches = {"width": 16, "depth": 1, "heads": 2}
    return _make_spec(f"t2t_vit_{depth}", small_switches, "t2t_vit_14", smoke_switches)


def make_cifar_resnet_spec(depth: int) -> ModelSpec:
    spec = _make_spec(f"cifar_resnet{depth}", {"blocks": depth // 50}, "cifar_resnet56", {"blocks": 1})
    return replace(spec, paper_image_size=32)


# The networks that the papers compare with, by their labels in the tables.
BASELINE_SPECS = {
    "TNT-S": make_tnt_spec("s", 128),
    "TNT-B": make_tnt_spec("b", 192),
    "PyramidTNT-Ti": make_pyramid_tnt_spec("ti", 16, image_size=192),
    "PyramidTNT-S": make_pyramid_tnt_spec("s", 32),
    "PyramidTNT-M": make_pyramid_tnt_spec("m", 48),
    "PyramidTNT-B": make_pyramid_tnt_spec("b", 64),
    "ConViT-Ti": make_convit_spec("tiny", 4),
    "ConViT-S": make_convit_spec("small", 9),
    "ConViT-B": make_convit_spec("base", 16),
    "T2T-ViT-14": make_t2t_vit_spec(14, 128),
    "T2T-ViT-19": make_t2t_vit_spec(19, 160),
    "T2T-ViT-24": make_t2t_vit_spec(24, 192),
    "DeiT-tiny": make_vit_spec("deit_tiny_patch16_224", 96),
    "DeiT-small": make_vit_spec("deit_small_patch16_224", 128),
    "DeiT-base": make_vit_spec("deit_base_patch16_224", 192),
    "ViT-B-16": make_vit_spec("vit_base_patch16_224", 192),
    "ViT-B-32": make_vit_spec("vit_base_patch32_224", 192, patch_size=8),
    "ViT-R50": make_vit_spec("vit_base_r50_s16_224", 192, patch_size=1),
    "ResNet-56": make_cifar_resnet_spec(56),
    "ResNet-164": make_cifar_resnet_spec(164),
}

# Transfer examples are generated on a ResNet, so that the source model favors none of the transformers.
SURROGATE_SPEC = ModelSpec(
    {
        "paper": ("resnet50", {}),
        "small": ("cifar_resnet56", {"blocks": 1, "map_side": 16}),
        "smoke": ("cifar_resnet56", {"blocks": 1}),
    }
)
