"""Threat models by name, and the parsing of the `threat`, `norm` and `eps` options."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from askvit.errors import InputError, format_option, require_choice
from askvit.options import parse_settings, parse_value
from askvit.runtime.plugins import import_plugin, is_plugin
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel

type ThreatSpec = str | ThreatModel | Callable[..., Any]

DEFAULT_NORM = "linf"
TRANSFORM = "transform"  # the name of the threat model that applies a user's function
NOMINAL_SHAPE = (3, 32, 32)  # decides the default settings where no image shape is known
THREAT_MODELS: dict[str, type[ThreatModel]] = {}


def register_threat_model[T: ThreatModel](threat_class: type[T]) -> type[T]:
    """Class decorator that makes `threat_class.norm` a value of the `threat` and `norm` options."""
    THREAT_MODELS[threat_class.norm] = threat_class
    return threat_class


def read_threat_model(record: dict[str, Any]) -> ThreatModel:
    """Return the threat model whose `to_dict` gave `record`."""
    require_choice("threat model", record["norm"], THREAT_MODELS)
    settings: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in record.items() if name != "norm"
    }
    return THREAT_MODELS[record["norm"]](**settings)


def make_threat_model(
    eps: float | str | None = None,
    norm: str | None = None,
    default: ThreatModel | None = None,
    *,
    threat: ThreatSpec | None = None,
    shape: Shape | None = None,
) -> ThreatModel:
    """Return the threat model as `make_threat_models` does, for a command that takes one eps."""
    threat_class, settings = _resolve_settings(eps, norm, default, threat, shape)
    return _build_threat_model(threat_class, settings, shape)


def make_threat_models(
    eps: Any = None,
    norm: str | None = None,
    default: ThreatModel | None = None,
    *,
    threat: ThreatSpec | None = None,
    shape: Shape | None = None,
) -> list[ThreatModel]:
    """Return one threat model for each eps, in ascending order.

    Args:
        eps: One value, a sequence or a comma-separated string.
        norm: A registered name.
        default: The threat model of the model's training. It supplies what the other arguments omit.
        threat: Text such as "patch:size=4", a threat model, or a function that transforms images.
        shape: The (C, H, W) of the images. It decides the remaining settings, and all are validated against it.

    Raises:
        InputError: If a name or a setting is unknown or invalid, or two arguments contradict each other.
    """
    threat_class, settings = _resolve_settings(eps, norm, default, threat, shape)
    eps_values = _split_eps(settings["eps"])
    threat_models = [_build_threat_model(threat_class, settings | {"eps": value}, shape) for value in eps_values]
    threat_models_by_eps = {threat_model.eps: threat_model for threat_model in threat_models}
    return [threat_models_by_eps[value] for value in sorted(threat_models_by_eps)]


def split_threat_specs(threats: ThreatSpec | Sequence[ThreatSpec]) -> list[ThreatSpec]:
    """Return the items of a sequence, or of text such as "linf:eps=4/255,spatial,mine.py:function"."""
    if not isinstance(threats, str):
        return list(threats) if isinstance(threats, list | tuple) else [threats]  # type: ignore[list-item]
    specs: list[str] = []
    for part in threats.split(","):
        starts_spec = is_plugin(part) or part.partition(":")[0].strip().lower() in THREAT_MODELS
        if starts_spec or not specs or "=" not in specs[-1]:
            specs.append(part.strip())
        else:  # a further value of the last setting
            specs[-1] += f",{part}"
    return list(specs)


def _resolve_settings(
    eps: Any, norm: str | None, default: ThreatModel | None, threat: ThreatSpec | None, shape: Shape | None
) -> tuple[type[ThreatModel], dict[str, Any]]:
    """Return the class and all the keywords of its constructor. The value of "eps" is not parsed yet."""
    if threat is not None:
        threat_class, settings = _parse_threat(threat)
        if norm and norm.lower() != threat_class.norm:
            raise InputError(
                f"{format_option('norm', norm)} and {format_option('threat')} name two threat models. Set one of them."
            )
    else:
        threat_class = _get_norm_class(norm, eps, default)
        settings = {}
    if eps is not None:
        if "eps" in settings and not isinstance(threat, ThreatModel):
            raise InputError(
                f"{format_option('eps', eps)} and {format_option('threat', threat)} both set the budget. Remove one."
            )
        settings["eps"] = eps

    settings = threat_class.complete_settings(settings, shape or NOMINAL_SHAPE)
    default_settings = threat_class.get_default_settings(shape or NOMINAL_SHAPE)
    if default and default.eps and type(default) is threat_class and (threat is None or default.is_norm):
        default_settings = default.get_settings()
    return threat_class, default_settings | settings


def _get_norm_class(norm: str | None, eps: Any, default: ThreatModel | None) -> type[ThreatModel]:
    if norm:
        require_choice("norm", norm.lower(), THREAT_MODELS)
        return THREAT_MODELS[norm.lower()]
    if default is None:
        return THREAT_MODELS[DEFAULT_NORM]
    if not default.is_norm and eps not in (None, 0, "0"):
        raise InputError(
            f"The model was trained for {default}, so {format_option('eps', eps)} has two readings. Add "
            f"{format_option('norm', DEFAULT_NORM)} or {format_option('threat', default.norm)}."
        )
    return type(default)


def _parse_threat(threat: ThreatSpec) -> tuple[type[ThreatModel], dict[str, Any]]:
    """Return the class and the settings that `threat` states."""
    if isinstance(threat, ThreatModel):
        return type(threat), threat.get_settings()
    if callable(threat):
        return THREAT_MODELS[TRANSFORM], {"function": threat}
    if not isinstance(threat, str) or len(split_threat_specs(threat)) > 1:
        raise InputError(
            f"{format_option('threat')} must be one threat model or function, got {threat!r}. "
            "`askvit audit` evaluates several."
        )
    if is_plugin(threat):
        return THREAT_MODELS[TRANSFORM], _parse_transform(threat.strip())

    name, *assignments = threat.strip().lower().split(":")
    require_choice("threat model", name, [choice for choice in THREAT_MODELS if choice != TRANSFORM])
    threat_class = THREAT_MODELS[name]
    field_names = {field.name: field.name for field in fields(threat_class)} | {threat_class.eps_setting: "eps"}
    settings = {}
    for setting, value in parse_settings(assignments).items():
        require_choice(f"setting of {name}:", setting, field_names)
        settings[field_names[setting]] = value
    return threat_class, settings


def _parse_transform(spec: str) -> dict[str, Any]:
    """Return the settings that text such as "mine.py:function:draws=10" states."""
    assignments = spec.rpartition(".py")[2].split(":")[2:]
    plugin = spec.rsplit(":", len(assignments))[0]
    settings = parse_settings(assignments)
    for setting in settings:
        require_choice("setting of a transform:", setting, ("eps", "draws"))
    return settings | {"function": import_plugin(plugin), "plugin": plugin}


def _split_eps(eps: Any) -> list[Any]:
    if isinstance(eps, str):
        if re.fullmatch(r"0,\d+", eps.strip()):
            raise InputError(
                f"{format_option('eps', eps)} could be one number or two. Write {eps.replace(',', '.')}, or omit the 0."
            )
        return eps.strip("[](), ").split(",")
    if not np.ndim(eps):
        return [eps]
    if not len(eps):
        raise InputError(f"{format_option('eps')} must have at least one value, got {eps!r}.")
    return list(eps)


def _build_threat_model(threat_class: type[ThreatModel], settings: dict[str, Any], shape: Shape | None) -> ThreatModel:
    eps = settings["eps"]
    budget = eps
    if isinstance(eps, str):
        budget = parse_value(eps)
    elif not np.ndim(eps):
        budget = float(eps)
    if type(budget) not in (int, float) or not 0 <= budget < math.inf:
        raise InputError(f"{format_option('eps')} must be one non-negative number, such as 8/255 or 0.5, got {eps!r}.")
    if threat_class.norm == DEFAULT_NORM and budget >= 1:
        raise InputError(
            f"Pixels are in [0, 1], so {format_option('eps', eps)} in Linf allows any image. "
            f"Did you mean {budget:g}/255?"
        )
    threat_model = threat_class(**settings | {"eps": float(budget)})
    if shape:
        threat_model.validate(shape)
    return threat_model
