"""The threat models of a run, from its `threat`, `norm` and `eps` options."""

from collections.abc import Sequence
from dataclasses import replace

from askvit.errors import InputError, format_option
from askvit.options import TrainOptions
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import ThreatSpec, make_threat_model
from askvit.threat_models.user_function import get_function_name


def describe_threat_specs(specs: Sequence[ThreatSpec]) -> str:
    """Return text for run.json and for the arguments that identify a run. It is the same in every process."""
    descriptions = []
    for spec in specs:
        if isinstance(spec, ThreatModel):
            descriptions.append(spec.to_spec())
        elif callable(spec):
            descriptions.append(get_function_name(spec))
        else:
            descriptions.append(str(spec))
    return ",".join(descriptions)


def make_training_threats(
    specs: Sequence[ThreatSpec],
    options: TrainOptions,
    is_adversarial: bool,
    default: ThreatModel | None = None,
    shape: Shape | None = None,
) -> tuple[ThreatModel, ...]:
    """Return a threat model for each of `specs`, or else the one of `options.eps` and `options.norm`.

    Args:
        specs: The items of the `threat` option. Among several, `options.eps` belongs to the one that is a norm.
        options: The run's options.
        is_adversarial: If False, a run without `specs` has an eps of 0 by default.
        default: The threat model that the initial weights were trained for.
        shape: The (C, H, W) of the images.

    Raises:
        InputError: If a setting is invalid, or `options.eps` could belong to more than one threat model.
    """
    eps = options.eps
    if not specs and eps is None and not is_adversarial:
        eps = 0
    if len(specs) < 2:
        return (make_threat_model(eps, options.norm, default, threat=next(iter(specs), None), shape=shape),)

    threats = [make_threat_model(None, options.norm, default, threat=spec, shape=shape) for spec in specs]
    if eps is not None:
        norm_indices = [index for index, threat in enumerate(threats) if threat.is_norm]
        if len(norm_indices) != 1:
            raise InputError(
                f"{format_option('eps', eps)} could belong to any of {len(specs)} threat models. Give each its own "
                f"budget, as in {format_option('threat', 'linf:eps=4/255,l2:eps=0.5')}."
            )
        (index,) = norm_indices
        threats[index] = make_threat_model(eps, threat=specs[index], shape=shape)
    if not all(threat.eps for threat in threats):
        raise InputError(f"Each of several threat models needs a budget above 0, got {', '.join(map(str, threats))}.")
    return tuple(threats)


def scale_threats(threats: Sequence[ThreatModel], eps_fraction: float) -> list[ThreatModel]:
    """Return `threats` with a fraction of each norm's eps. Other budgets, such as a severity, are not continuous."""
    return [replace(threat, eps=threat.eps * eps_fraction) if threat.is_norm else threat for threat in threats]
