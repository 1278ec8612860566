"""Networks from timm's registry, which includes askvit's own, with the preprocessing of their configs."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from timm.layers import to_2tuple
from timm.models import get_pretrained_cfg, split_model_name_tag

from askvit.errors import InputError, get_first_line, require_choice
from askvit.models.architectures.network import MODEL_CONFIGS
from askvit.models.metadata import Model, ModelMetadata, wrap_model
from askvit.runtime.preprocess_config import PreprocessConfig

# timm applies these only with pretrained=True, so a fine-tuned run must store them to be rebuilt as it was trained.
PRETRAINED_OPTIONS = {"fbnetc_100": {"bn_eps": 1e-3}}


def is_registered(name: str) -> bool:
    return ":" not in name and "/" not in name and bool(timm.is_model(name))


def get_classifier_name(name: str) -> str:
    """Return the name of the last layer of the registered network `name`."""
    config = get_pretrained_cfg(split_model_name_tag(name)[0])
    classifier_names = (config and config.classifier) or "head"
    return classifier_names if isinstance(classifier_names, str) else classifier_names[0]


def build_model(name: str, options: dict[str, Any], pretrained: bool = False) -> Model:
    """Build the registered network `name`, with `options` as the keywords of its constructor."""
    if not is_registered(name):
        require_choice("model", name, timm.list_models(include_tags=True) if pretrained else MODEL_CONFIGS)
    if pretrained:
        options = PRETRAINED_OPTIONS.get(split_model_name_tag(name)[0], {}) | options
    try:
        # Naming checkpoint_path keeps a run directory's options from making timm unpickle a file.
        network = timm.create_model(name, pretrained=pretrained, checkpoint_path=None, **options)
    except InputError:
        raise
    except Exception as error:  # timm, the hub and its HTTP client each raise their own types
        raise InputError(f"timm cannot provide {name}: {get_first_line(error)}") from error
    if name in MODEL_CONFIGS:
        return Model(network, replace(wrap_model(network).metadata, is_trained=False))
    data_config = resolve_data_config(pretrained_cfg=network.pretrained_cfg)
    subset = infer_imagenet_subset(network) if pretrained else None
    metadata = ModelMetadata(
        name=f"timm:{name}" if pretrained else name,
        architecture={"name": name, "options": options},
        preprocessing=make_preprocess_config(data_config, options),
        normalization=get_normalization(data_config),
        class_names=tuple(ImageNetInfo(subset).label_names()) if subset else None,
        is_trained=pretrained,
    )
    return Model(network, metadata)


def make_preprocess_config(data_config: dict[str, Any], options: dict[str, Any]) -> PreprocessConfig:
    """Return the geometry of timm's evaluation transform for the result of `timm.data.resolve_data_config`.

    With `img_size` in `options`, images of that size are used as they are.
    """
    channel_count, *size = data_config["input_size"]
    channel_count = options.get("in_chans", channel_count)
    height, width = to_2tuple(options.get("img_size", size))
    border_color = None
    if data_config["crop_mode"] == "border":
        means = data_config["mean"]
        if len(means) != channel_count:
            means = [fmean(means)] * channel_count
        border_color = tuple(round(255 * mean) for mean in means)
    return PreprocessConfig(
        (channel_count, height, width),
        crop_pct=data_config["crop_pct"],
        interpolation=data_config["interpolation"],
        crop_mode=data_config["crop_mode"],
        border_color=border_color,
        always_resize="img_size" not in options,
    )


def get_normalization(data_config: dict[str, Any]) -> dict[str, Any]:
    return {"mean": data_config["mean"], "std": data_config["std"]}
