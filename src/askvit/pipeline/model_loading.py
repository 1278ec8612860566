"""Loads a model as `ModelOptions` describe it, or builds an untrained one for a data set."""

from statistics import median
from typing import Any

import torch
from torch import nn

from askvit.classifiers.function import find_function
from askvit.data.dataset import ImageSet
from askvit.errors import InputError, format_option
from askvit.models.architectures.network import MODEL_CONFIGS
from askvit.models.exported.module import require_source_network
from askvit.models.heads import is_headless
from askvit.models.loading import ModelSource, is_registered_name, load
from askvit.models.metadata import Model
from askvit.options import ModelOptions, TrainOptions
from askvit.runtime.device import resolve_device
from askvit.runtime.preprocess_config import Shape
from askvit.runtime.rng import fork_seeded_rng

MAX_DEFAULT_IMAGE_SIZE = 224
# These are passed on to `askvit.load`.
LOAD_OPTIONS = ("weights", "weights_key", "mean", "std", "classes", "input_layout", "input_range", "output_name")


def is_untrained(source: ModelSource, options: ModelOptions) -> bool:
    """Return whether `source` is a registered name without `options.weights`, and so has random weights."""
    return is_registered_name(source) and not options.weights


def open_model(source: ModelSource, options: ModelOptions, **switches: Any) -> Model:
    """Load `source` on `options.device`. By default a module is not moved, and a function gets CPU tensors.

    Raises:
        InputError: If the network has no classification head, unless `options` are for training, which adds one.
            If `source` is a function and `options` are for training.
    """
    device = options.device if isinstance(source, nn.Module) else str(resolve_device(options.device))
    load_options = {name: getattr(options, name) for name in LOAD_OPTIONS}
    with fork_seeded_rng(options.seed, torch.device("cpu")):  # weight initialization draws random numbers
        model = load(source, device=device, **load_options, **switches)
    if isinstance(options, TrainOptions):
        require_source_network(model, "trained")
    if find_function(model):
        if isinstance(options, TrainOptions):
            raise InputError(f"{model.metadata.name} is a function, which has no weights to train. Pass a module.")
        return model.to(resolve_device(options.device or "cpu"))
    if is_headless(model.network) and not isinstance(options, TrainOptions) and not is_untrained(source, options):
        raise InputError(
            f"{model.metadata.name} has no classification head (num_classes=0), so its outputs are features and not "
            "class scores. Fine-tune it with `askvit train`, which adds a head."
        )
    return model


def open_trained_model(source: ModelSource, options: ModelOptions) -> Model:
    """Load `source` as `open_model` does.

    Raises:
        InputError: If it is a registered name without `options.weights`.
    """
    if is_untrained(source, options):
        raise InputError(f"{source} is untrained. Pass a run directory instead, or set {format_option('weights')}.")
    return open_model(source, options)


def build_model_for_data(name: str, data: ImageSet, options: ModelOptions, **switches: Any) -> Model:
    """Return an untrained network with the classes of `data`. askvit's networks also get its channels and size."""
    data_switches: dict[str, Any] = {"num_classes": data.num_classes}
    if name in MODEL_CONFIGS:
        shapes = data.sample_shapes()
        data_switches["in_chans"] = max(shape[0] for shape in shapes)
        data_switches["img_size"] = options.image_size or _get_default_image_size(shapes)
    return open_model(name, options, **data_switches | switches)


def _get_default_image_size(shapes: list[Shape]) -> int | tuple[int, int]:
    sizes = {shape[1:] for shape in shapes}
    if len(sizes) == 1 and max(shapes[0][1:]) <= MAX_DEFAULT_IMAGE_SIZE:
        return sizes.pop()
    median_short_edge = int(median(min(shape[1:]) for shape in shapes))
    return min(median_short_edge, MAX_DEFAULT_IMAGE_SIZE)
