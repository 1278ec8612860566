"""The base class of askvit's networks, and their registration with timm."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from timm.models import register_model
from torch import Tensor, nn

from askvit.errors import InputError, format_option, get_first_line, require_choice, require_positive, require_type

type ImageSize = int | tuple[int, int]
type Switches = dict[str, Any]

MODEL_CONFIGS: dict[str, tuple[type[Network], Switches]] = {}
_TIMM_KEYWORDS = ("pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")  # timm passes these to every entry point


class Normalize(nn.Module):
    """Per-channel normalization, then RGB to BGR if `flip_channels`.

    If `channel_count` differs from the length of `mean` or `std`, every channel uses their average.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], channel_count: int, flip_channels: bool = False
    ) -> None:
        super().__init__()
        self.flip_channels = flip_channels
        for name, values in (("mean", mean), ("std", std)):
            if len(values) != channel_count:
                values = [sum(values) / len(values)] * channel_count
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        normalized = (x - self.mean) / self.std
        if self.flip_channels:
            return normalized.flip(1)
        return normalized


class Network(nn.Module):
    """Maps pixels (B, C, H, W) in [0, 1] to logits (B, num_classes), with timm's model interface.

    A subclass implements `features`, and overrides `pool` unless that is the mean over tokens.
    """

    MEAN: ClassVar[Sequence[float]] = IMAGENET_DEFAULT_MEAN
    STD: ClassVar[Sequence[float]] = IMAGENET_DEFAULT_STD

    architecture: dict[str, Any]  # the "name" and "options" that rebuild this network

    def __init__(self, img_size: ImageSize, in_chans: int, num_classes: int, num_features: int) -> None:
        super().__init__()
        height, width = to_2tuple(img_size)
        require_positive(in_chans=in_chans, img_size=min(height, width))
        self.input_size = (in_chans, height, width)
        self.num_features = num_features
        self.head_hidden_size = num_features
        self.normalise = Normalize(self.MEAN, self.STD, in_chans)
        self.reset_classifier(num_classes)

    def features(self, x: Tensor) -> Tensor:
        """Return the unpooled features of the normalized images `x` (B, C, H, W)."""
        raise NotImplementedError

    def pool(self, features: Tensor) -> Tensor:
        """Reduce the output of `features` to (B, num_features)."""
        return features.mean(1)

    def convert_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert a state dict of the reference implementation to this network's keys. askvit's keys are unchanged."""
        return state

    def forward_features(self, x: Tensor) -> Tensor:
        return self.features(self.normalise(x).contiguous(memory_format=torch.channels_last))

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = self.pool(features)
        if pre_logits:
            return pooled
        return self.head(pooled)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()


def register(family: type[Network], configs: dict[str, Switches]) -> None:
    """Register each name in `configs` as a timm model, which `family` builds from that name's switches."""
    for name, config in configs.items():
        MODEL_CONFIGS[name] = (family, config)
        entry_point = _make_entry_point(name)
        entry_point.__name__ = name
        entry_point.__module__ = family.__module__
        setattr(sys.modules[family.__module__], name, entry_point)  # timm adds the name to that module's `__all__`
        register_model(entry_point)


def validate_stages(*, widths: Sequence[int], depths: Sequence[int], heads: Sequence[int]) -> None:
    """Check the switches that hold one value for each stage.

    Raises:
        InputError: If one is not a sequence of non-negative integers, their lengths differ, or a stage's head count
            does not divide its width.
    """
    for name, values in {"widths": widths, "depths": depths, "heads": heads}.items():
        require_type(name, values, list[Annotated[int, Meta(ge=0)] | bool])
    if not len(widths) == len(depths) == len(heads):
        raise InputError(f"{widths=}, {depths=} and {heads=} must have the same number of stages.")
    for width, head_count in zip(widths, heads, strict=True):
        if head_count == 0 or width % head_count:
            raise InputError(f"A width of {width} cannot be split among {head_count} heads. Change widths or heads.")


def rename_keys(state: dict[str, Tensor], rules: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    """Apply each (pattern, replacement) of `rules`, in order, to every key of `state`."""
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def _make_entry_point(name: str) -> Callable[..., Network]:
    def create_network(pretrained: bool = False, **keywords: Any) -> Network:
        tag = keywords.get("pretrained_cfg")
        if isinstance(tag, str):
            raise InputError(f"Unknown weight tag {tag!r} in {name}.{tag}. askvit.load opens ask_vit_nano.cifar10.")
        if pretrained:
            raise InputError(
                f"{name} has no pretrained weights. Train it, or load a checkpoint with {format_option('weights')}."
            )
        return _build_network(name, {key: value for key, value in keywords.items() if key not in _TIMM_KEYWORDS})

    return create_network


def _build_network(name: str, switches: Switches) -> Network:
    family, config = MODEL_CONFIGS[name]
    signature = inspect.signature(family)
    overrides = {}
    for switch, value in switches.items():
        require_choice(f"switch of {name}:", switch, signature.parameters)
        overrides[switch] = _validate_switch(switch, value, signature.parameters[switch].annotation)

    arguments = signature.bind(**config | overrides)
    arguments.apply_defaults()  # defaults are stored too, so that a run still loads after a default changes
    try:
        network = family(**arguments.arguments)
    except (TypeError, IndexError) as error:
        raise InputError(f"{name} cannot be built with {overrides}: {get_first_line(error)}.") from error
    network.architecture = {"name": name, "options": arguments.arguments}
    timm_config = _make_timm_config(name, network)
    vars(network).update(pretrained_cfg=timm_config, default_cfg=timm_config)
    return network


def _validate_switch(name: str, value: Any, annotation: Any) -> Any:
    """Return the constructor argument for the switch `name`. It is stored in runs, so its type is not converted."""
    if annotation is bool and value not in (0, 1):  # 0, 1 and NumPy's booleans are valid too
        return require_type(name, value, bool)
    if annotation == Sequence[int] and isinstance(value, int):  # a network with one stage
        return (value,)
    return value


def _make_timm_config(name: str, network: Network) -> dict[str, Any]:
    """Return `pretrained_cfg`. Its mean and std are the identity, since `network` normalizes its input."""
    channel_count = network.input_size[0]
    return {
        "architecture": name,
        "input_size": network.input_size,
        "num_classes": network.num_classes,
        "mean": (0.0,) * channel_count,
        "std": (1.0,) * channel_count,
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "classifier": "head",
    }
