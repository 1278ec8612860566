"""Resolves the MODEL argument and its weights to a `Model`."""

import logging
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from askvit.classifiers.function import FunctionModule
from askvit.errors import InputError, format_option, require_choice
from askvit.models import runs, timm_models, transformers
from askvit.models.architectures.network import MODEL_CONFIGS
from askvit.models.bundled import BUNDLED_NAMES, load_bundled_model
from askvit.models.checkpoints import read_checkpoint
from askvit.models.exported.loading import SUFFIXES, load_exported_model
from askvit.models.exported.options import FileOptions
from askvit.models.functions import ClassifierFunction, get_function_name, load_callable
from askvit.models.heads import reset_head
from askvit.models.identity import verify_probe_logits
from askvit.models.metadata import Model, ModelMetadata, wrap_model
from askvit.models.overrides import Names, Numbers, apply_overrides
from askvit.models.smoothed import SmoothedModel
from askvit.models.state_matching import infer_num_classes, load_matching_state
from askvit.runtime.device import resolve_device
from askvit.runtime.eval_mode import switch_to_eval_mode
from askvit.runtime.plugins import import_plugin, is_plugin
from askvit.storage.serialization import RUN_FILE

logger = logging.getLogger(__name__)

type ModelSource = str | PathLike[str] | nn.Module | ClassifierFunction

_OTHER_SOURCES = ("a run directory", "timm:NAME", "hf:ORG/NAME", "file.py:function", "FILE.onnx", "FILE.pt2")


def create_model(name: str, **options: Any) -> nn.Module:
    """Return an untrained network that maps pixels (N, C, H, W) in [0, 1] to logits.

    Args:
        name: A registered name: one of askvit's, such as `ask_vit_nano`, or one of timm's, such as `resnet18`.
        **options: Constructor keywords: `num_classes`, `img_size`, `in_chans` and the family's switches.

    Returns:
        The network, on the CPU and in training mode. One of timm's is wrapped in a `Model` that normalizes its input.

    Raises:
        InputError: If `name` is not registered, or an option is unknown or invalid.
    """
    model = timm_models.build_model(name, options)
    return model.network if name in MODEL_CONFIGS else model


def load(
    source: ModelSource,
    *,
    weights: str | PathLike[str] | None = None,
    weights_key: str | None = None,
    device: str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    classes: Names | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    smoothed: bool = False,
    sigma: float | None = None,
    **switches: Any,
) -> Model:
    """Return a model in eval mode that maps pixels (N, C, H, W) in [0, 1] to logits.

    Args:
        source: A run directory, a registered name, the trained `ask_vit_nano.cifar10`, `timm:NAME`, `hf:ORG/NAME`,
            `file.py:function`, or an .onnx or .pt2 file. A module is wrapped as it is, and keeps its mode. A function
            takes the pixels and returns scores or labels.
        weights: A checkpoint file or a run directory to load the weights from.
        weights_key: The entry of the checkpoint to load. By default its EMA weights, or else the one entry that fits.
        device: The device to move the model to, such as `cuda`. By default the CPU; a module stays on its device.
        mean: The per-channel mean of a normalization to apply before your own model, for pixels in [0, 1].
        std: The per-channel standard deviation of that normalization. It is required with `mean`.
        classes: The names of your own model's outputs: a sequence, comma-separated text, or a file with one per line.
        input_layout: The layout that an .onnx or .pt2 file takes: "nchw" or "nhwc". By default its input shape decides.
        input_range: The pixel range that such a file takes: "0..1" or "0..255". By default "0..255" for uint8 only.
        output_name: The output of such a file that holds the class scores, if it has several.
        smoothed: Return the smoothed classifier, which `certify` certifies. Calling it gives the fraction of the votes
            for each class, and its `predict(images)` gives class indices, with -1 where it abstains.
        sigma: The standard deviation of its noise, which implies `smoothed`. By default that of the model's training.
        **switches: Constructor keywords for a registered name.

    Returns:
        The model. Its `network` is the underlying module, and its `metadata` has the class names and preprocessing.

    Raises:
        InputError: If `source` cannot be resolved, an argument is invalid or does not apply to it, the weights do not
            match the model, or a run's model no longer computes the logits that the run stored.
    """
    if isinstance(source, ExportedProgram):
        source = source.module()
    if switches and not is_registered_name(source):
        raise InputError(f"Switches apply to a registered name, such as ask_vit_nano, and not to {source}.")
    if weights_key is not None and not weights:
        raise InputError(
            f"{format_option('weights_key', weights_key)} selects an entry of a checkpoint, but "
            f"{format_option('weights')} is not given."
        )
    if not weights and _is_run_directory(source):
        weights = str(source)

    file_options = FileOptions(input_layout, input_range, output_name)
    if is_exported_file(source):
        if weights:
            raise InputError(f"{source} contains its weights. Omit {format_option('weights')}.")
        model = _move_to_device(load_exported_model(Path(str(source)).expanduser(), file_options), device)
    elif given_names := [name for name, value in asdict(file_options).items() if value is not None]:
        raise InputError(f"{format_option(given_names[0])} applies to an .onnx or .pt2 file only.")
    elif weights:
        model = _load_with_weights(source, Path(weights).expanduser(), weights_key, switches, device)
    else:
        model = _move_to_device(_build_model(source, switches), device)
        if is_registered_name(source) and "." in str(source):
            logger.warning("%s has random weights. Its pretrained weights are timm:%s.", source, source)
    model = apply_overrides(model, mean, std, classes)
    if isinstance(model.network, FunctionModule) and (class_names := model.metadata.class_names):
        model.network.set_classes(len(class_names), class_names)
    if smoothed or sigma is not None:
        model = SmoothedModel(model, sigma)
    if not isinstance(source, nn.Module):
        switch_to_eval_mode(model)
    return model


def get_model_name(source: ModelSource) -> str:
    if isinstance(source, nn.Module):
        return wrap_model(source).metadata.name
    return get_function_name(source) if callable(source) else str(source)


def is_registered_name(source: ModelSource) -> bool:
    """Whether `source` names an untrained network. A run directory of the same name takes precedence."""
    if not isinstance(source, str) or source in BUNDLED_NAMES:
        return False
    return timm_models.is_registered(source) and not (Path(source) / RUN_FILE).exists()


def is_exported_file(source: ModelSource) -> bool:
    """Whether `source` names an .onnx or .pt2 file, which need not exist."""
    if not isinstance(source, str | PathLike) or str(source).startswith(("timm:", "hf:")):
        return False
    path = Path(str(source)).expanduser()
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _is_run_directory(source: ModelSource) -> bool:
    return isinstance(source, str | PathLike) and not is_registered_name(source) and Path(source).expanduser().is_dir()


def _move_to_device(model: Model, device: str | None) -> Model:
    return model.to(resolve_device(device)) if device else model


def _load_with_weights(
    source: ModelSource, weights_path: Path, weights_key: str | None, switches: dict[str, Any], device: str | None
) -> Model:
    if weights_path.is_dir():
        run_metadata: ModelMetadata | None = runs.read_model_metadata(weights_path)
        weights_path = weights_path / runs.BEST_WEIGHTS_FILE
        entries = read_checkpoint(weights_path)
    else:
        entries = read_checkpoint(weights_path)
        run_metadata = runs.read_weights_metadata(weights_path)

    if is_registered_name(source):
        if run_metadata and run_metadata.architecture and run_metadata.architecture["name"] == source:
            switches = run_metadata.architecture["options"] | switches
        elif num_classes := infer_num_classes(entries, timm_models.get_classifier_name(str(source)), weights_key):
            switches = {"num_classes": num_classes} | switches
    model = _build_model(source, switches)
    if run_metadata and run_metadata.new_head_classes:
        reset_head(model.network, run_metadata.new_head_classes)
    notes = load_matching_state(model.network, entries, weights_path, weights_key)

    if run_metadata is None:
        name = f"{model.metadata.name} ({weights_path})"
        metadata = replace(model.metadata, name=name, is_trained=True, notes=notes)
        metadata = replace(metadata, warnings=runs.get_warnings(metadata, is_finished=True))
        return _move_to_device(Model(model.network, metadata), device)
    metadata = replace(run_metadata, architecture=model.metadata.architecture, notes=notes)
    model = _move_to_device(Model(model.network, metadata), device)
    verify_probe_logits(model, runs.read_probe_logits(weights_path), metadata.name)
    return model


def _build_model(source: ModelSource, switches: dict[str, Any]) -> Model:
    """The network of a run directory is built with random weights."""
    if isinstance(source, nn.Module):
        return wrap_model(source)
    if callable(source):
        return load_callable(source)
    name = str(source)
    if is_registered_name(source):
        return timm_models.build_model(name, switches)
    if name in BUNDLED_NAMES and not Path(name).is_dir():
        return load_bundled_model(name)
    if name.startswith("timm:"):
        return timm_models.build_model(name.removeprefix("timm:"), {}, pretrained=True)
    if name.startswith("hf:"):
        return transformers.load_pretrained(name.removeprefix("hf:"))
    if is_plugin(name):
        return load_callable(import_plugin(name), name)
    path = Path(name).expanduser()
    if path.is_dir():
        return _rebuild_run_model(path)
    if path.exists():
        raise InputError(
            f"{name} is a file. Pass the network as the model, and the file as {format_option('weights')}."
        )
    if path.name == name:
        require_choice("model", name, [*MODEL_CONFIGS, *BUNDLED_NAMES, *_OTHER_SOURCES])
    raise InputError(f"No run directory at {name}.")


def _rebuild_run_model(run_directory: Path) -> Model:
    metadata = runs.read_model_metadata(run_directory)
    if metadata.architecture is None:
        raise InputError(
            f"{run_directory} holds the weights of your own module. Pass that module, with "
            f"{format_option('weights', str(run_directory))}."
        )
    name = metadata.architecture["name"]
    options = metadata.architecture["options"]
    if name == transformers.NAME:
        network = transformers.build_from_config(options["config"])
    else:
        network = timm_models.build_model(name, options).network
    if metadata.new_head_classes:
        reset_head(network, metadata.new_head_classes)
    return Model(network, metadata)
