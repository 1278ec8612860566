"""Parses the requirements of an audit, and assigns them to its threat models."""

from collections.abc import Mapping, Sequence
from numbers import Real

from askvit.errors import InputError, format_option, require_choice, require_fraction
from askvit.evaluation.audit.threats import AuditedThreat
from askvit.options import parse_value
from askvit.report.gates import Requirement
from askvit.report.records import CLEAN
from askvit.threat_models.corruptions.threat_model import Corruptions

# One fraction for every threat model, fractions by name, or text such as "0.2,linf=0.4" with both.
type RequirementSpec = float | str | Mapping[str, float]
type MinAccuracies = dict[str | None, float]  # None is the key for the threat models that are not named


def parse_min_accuracies(option_name: str, spec: RequirementSpec | None) -> MinAccuracies:
    """Return the fractions that `spec`, the value of the option `option_name`, states.

    Raises:
        InputError: If a value is not a fraction from 0 to 1, or a name is repeated.
    """
    items: list[tuple[str | None, object]] = []
    if isinstance(spec, Mapping):
        items = list(spec.items())
    elif isinstance(spec, str):
        for part in spec.split(","):
            name, _, text = part.rpartition("=")
            items.append((name.strip().lower() or None, parse_value(text)))
    elif spec is not None:
        items = [(None, spec)]

    min_accuracies: MinAccuracies = {}
    for key, value in items:
        if not isinstance(value, Real) or key in min_accuracies:
            raise InputError(
                f"{format_option(option_name)} must be one fraction, or one for each name, as in 0.4 or "
                f"linf=0.4,patch=0.2, got {spec!r}."
            )
        require_fraction(option_name, float(value))
        min_accuracies[key] = float(value)
    return min_accuracies


def assign_requirements(
    threats: Sequence[AuditedThreat],
    min_clean_accuracy: float | None,
    min_accuracies: MinAccuracies,
    min_class_accuracies: MinAccuracies,
) -> list[Requirement]:
    """Return the requirements in the order of `threats`. A name such as "linf" also covers "linf-2".

    Raises:
        InputError: If a name is that of no audited threat model.
    """
    attacked_threats = [threat for threat in threats if threat.name != CLEAN]
    for name in (*min_accuracies, *min_class_accuracies):
        if name is not None:
            require_choice("audited threat model", name, [threat.name for threat in attacked_threats])

    requirements = [] if min_clean_accuracy is None else [Requirement(CLEAN, min_clean_accuracy)]
    for threat in attacked_threats:
        is_mean = isinstance(threat.threat, Corruptions)
        for values, is_per_class in ((min_accuracies, False), (min_class_accuracies, True)):
            keys = [key for key in (threat.name, threat.threat.norm, None) if key in values]
            if keys:
                requirements.append(Requirement(threat.name, values[keys[0]], is_per_class, is_mean))
    return requirements
