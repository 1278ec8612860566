"""Image classifiers from the transformers library: `hf:ORG/NAME`, or `hf:DIRECTORY`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from askvit.classifiers import wordnet
from askvit.errors import InputError, format_items, format_option, get_first_line, require_package
from askvit.models import timm_models
from askvit.models.heads import find_head_layers, remove_head
from askvit.models.metadata import Model, ModelMetadata
from askvit.runtime.pixel_conversion import to_float, to_pil
from askvit.runtime.preprocess_config import PreprocessConfig, Shape
from askvit.runtime.rng import make_generator

NAME = "transformers"  # as a run's architecture
HEAD_KEY_PATTERN = re.compile(r"classifier|pooler|\b(head|fc|fc_norm)\.")  # the layers that a backbone may lack
PROBE_SIZES = ((301, 417), (417, 301))
PROBE_COLOR = (40, 120, 200)


def load_pretrained(name: str) -> Model:
    """Return the model with its processor split into a geometric `PreprocessConfig` and a normalization layer.

    A backbone without a trained head returns its features.

    Raises:
        InputError: If the backbone lacks weights, or the split does not reproduce the model's processor.
    """
    with _use_library(name) as library:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        network, loading_info = library.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, weights_only=True, output_loading_info=True, dtype=torch.float32
        )
        missing_keys = sorted(loading_info["missing_keys"])
        is_backbone = any(f"{layer_name}.weight" in missing_keys for layer_name in find_head_layers(network))
        if is_backbone:
            remove_head(network)
            missing_keys = [key for key in missing_keys if not HEAD_KEY_PATTERN.search(key)]
        if missing_keys:
            raise InputError(
                f"hf:{name} is not a trained classifier: it has no weights for {format_items(missing_keys, 3)}."
            )
        generator = make_generator(0)
        images = [torch.randint(256, (3, *size), generator=generator, dtype=torch.uint8) for size in PROBE_SIZES]
        expected_inputs = [processor(to_pil(image), return_tensors="pt").get("pixel_values") for image in images]
        unsupported_message = f"hf:{name} does more to images than resize and normalize. Wrap it in a file.py:function."
        if any(expected is None or expected.ndim != 4 for expected in expected_inputs):
            raise InputError(unsupported_message)
        if len({expected.shape for expected in expected_inputs}) > 1:
            raise InputError(
                f"hf:{name} has no fixed input size. Wrap it in a file.py:function, with {format_option('image_size')}."
            )

        config = network.config
        if config.model_type == "timm_wrapper":
            network = network.timm_model
            options = (config.model_args or {}) | {"num_classes": config.num_labels}
            architecture = {"name": config.architecture, "options": options}
            preprocessing = timm_models.make_preprocess_config(processor.data_config, {})
            normalization: dict[str, Any] | None = timm_models.get_normalization(processor.data_config)
        else:
            config_record = json.loads(config.to_json_string(use_diff=False))
            config_record.pop("_name_or_path", None)
            architecture = {"name": NAME, "options": {"config": config_record}}
            preprocessing = _make_preprocess_config(processor, tuple(expected_inputs[0].shape[1:]))
            normalization = _get_normalization(processor, preprocessing.undo_channel_flip)
            if _get_output_color(preprocessing) != PROBE_COLOR:  # images at the input size would skip this step
                raise InputError(unsupported_message)
        class_names = None if is_backbone else _get_class_names(config)
        metadata = ModelMetadata(f"hf:{name}", architecture, preprocessing, normalization, class_names, is_trained=True)
        model = Model(network, metadata)
        for image, expected in zip(images, expected_inputs, strict=True):
            actual = model.normalise(to_float(preprocessing.preprocess_photo(image[None])))
            if not torch.allclose(actual, expected, atol=1e-3):
                raise InputError(unsupported_message)
    return model


def build_from_config(config: dict[str, Any]) -> nn.Module:
    """Return the network with random weights. Settings that name code to fetch or files to open are ignored."""
    config = {key: value for key, value in config.items() if not key.startswith("_") and "implementation" not in key}
    if "timm" in json.dumps([config.get("model_type"), config.get("backbone_config")]):
        raise InputError(
            "The run wraps a timm model in transformers. Pass it as hf:NAME, with the run directory as "
            f"{format_option('weights')}."
        )
    with _use_library(str(config.get("model_type"))) as library:
        settings = library.AutoConfig.for_model(**config)
        network: nn.Module = library.AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
    return network


def _get_class_names(config: Any) -> tuple[str, ...] | None:
    names = [name for _, name in sorted((config.id2label or {}).items())]
    if len(names) < 2 or names[0] == "LABEL_0":
        return None
    return wordnet.to_imagenet_ids(names)


def _make_preprocess_config(processor: Any, shape: Shape) -> PreprocessConfig:
    """Return the processor's geometric steps. Some apply pixel-wise ones even with do_normalize=False."""
    settings = processor.to_json_string()
    if getattr(processor, "include_top", False):
        settings = json.dumps(json.loads(settings) | {"include_top": False})
    preprocessing = PreprocessConfig(shape, processor=settings, always_resize=True)
    return replace(preprocessing, undo_channel_flip=_get_output_color(preprocessing) == PROBE_COLOR[::-1])


def _get_output_color(preprocessing: PreprocessConfig) -> tuple[int, ...]:
    """Return the central pixel that `preprocessing` makes of an image filled with `PROBE_COLOR`."""
    image = torch.tensor(PROBE_COLOR, dtype=torch.uint8).view(1, 3, 1, 1).repeat(1, 1, *PROBE_SIZES[0])
    _, height, width = preprocessing.shape
    return tuple(preprocessing.preprocess_photo(image)[0, :, height // 2, width // 2].tolist())


def _get_normalization(processor: Any, flip_channels: bool) -> dict[str, Any] | None:
    """Compose the processor's pixel-wise steps into one mean and std for pixels in [0, 1], and a channel flip."""
    steps = []  # each computes (x - mean) / std
    if getattr(processor, "rescale_offset", False):
        half_range = 1 / (255 * processor.rescale_factor)
        steps.append((half_range, half_range))
    if processor.do_normalize:
        steps.append((processor.image_mean, processor.image_std))
    if getattr(processor, "include_top", False):
        steps.append((0.0, processor.image_std))
    if not steps and not flip_channels:
        return None

    mean = torch.zeros(3, dtype=torch.float64)
    std = torch.ones(3, dtype=torch.float64)
    for step_mean, step_std in steps:
        mean = mean + std * torch.tensor(step_mean, dtype=torch.float64)
        std = std * torch.tensor(step_std, dtype=torch.float64)
    normalization: dict[str, Any] = {"mean": mean.tolist(), "std": std.tolist()}
    if flip_channels:
        normalization["flip_channels"] = True
    return normalization


@contextmanager
def _use_library(name: str) -> Iterator[Any]:
    try:
        yield require_package("transformers", "hf: models")
    except InputError:
        raise
    except Exception as error:  # transformers, the hub and its HTTP client each raise their own types
        raise InputError(f"transformers cannot provide {name}: {get_first_line(error)}") from error
