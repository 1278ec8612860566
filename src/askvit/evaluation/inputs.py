"""Records how the model and the data were given, so that a report can suggest the next command."""

from os import PathLike
from typing import Any

from askvit.classifiers.function import find_function
from askvit.data.splits import resolve_data_path
from askvit.models.exported.module import ExportedNetwork
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model
from askvit.options import DATA_OPTIONS, AttackOptions
from askvit.pipeline.model_loading import LOAD_OPTIONS

RECORDED_OPTIONS = (*LOAD_OPTIONS, "image_size", "skip_unreadable", *DATA_OPTIONS, "split", "restrict_classes")


def describe_inputs(source: ModelSource, model: Model, data: Any, options: AttackOptions) -> dict[str, Any]:
    """Return the stored `inputs`. The model and the data are None if they were objects in memory."""
    return {
        "model": str(source) if isinstance(source, str | PathLike) else None,
        "data": resolve_data_path(data),
        "training_data": model.metadata.data,
        "trainable": not find_function(model) and not isinstance(model.network, ExportedNetwork),
        "options": serialize_options(options, RECORDED_OPTIONS),
    }


def serialize_options(options: AttackOptions, names: tuple[str, ...]) -> dict[str, str | bool]:
    """Return those of `names` that are not at their defaults, with the values of their flags."""
    values = {name: getattr(options, name) for name in names}
    default_options = AttackOptions()
    return {
        name: format_flag_value(value)
        for name, value in values.items()
        if value is not None and value is not getattr(default_options, name)
    }


def format_flag_value(value: Any) -> str | bool:
    if hasattr(value, "tolist"):  # a tensor, an array or a NumPy number
        value = value.tolist()
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, bool) else str(value)
