"""Attacks by name, and the parsing of the `attacks` option."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor

from askvit.attacks.base import Attack
from askvit.attacks.function import FunctionAttack
from askvit.errors import InputError, format_option, require_choice
from askvit.options import parse_settings
from askvit.runtime.plugins import import_plugin, is_plugin

type AttackSpec = str | Attack | Callable[..., Tensor]
type AttackSpecs = AttackSpec | Sequence[AttackSpec]

ATTACKS: dict[str, type[Attack]] = {}


def register_attack[T: Attack](attack_class: type[T]) -> type[T]:
    """Class decorator that makes the attack's `name` a value of the `attacks` option. It goes above `@dataclass`."""
    ATTACKS[attack_class().name] = attack_class
    return attack_class


def resolve_attacks(attacks: AttackSpecs | None, default: str = "verdict") -> list[Attack]:
    """Return the attacks of a string such as "pgd:steps=50,cw,mine.py:attack", or of names, attacks and functions.

    Raises:
        InputError: If `attacks` is empty, or has an unknown name, an invalid setting or an item of another type.
    """
    if attacks is None:
        attacks = default
    if isinstance(attacks, str):
        attacks = attacks.split(",")
    if not isinstance(attacks, Sequence):
        attacks = [attacks]
    if not attacks:
        raise InputError(
            f"{format_option('attacks')} must name at least one attack. "
            f"For clean accuracy alone, pass {format_option('eps', 0)}."
        )
    return [_resolve_attack(spec) for spec in attacks]


def _resolve_attack(spec: Any) -> Attack:
    if isinstance(spec, str):
        if is_plugin(spec):
            return _resolve_attack(import_plugin(spec.strip()))
        return _parse_attack(spec)
    if isinstance(spec, Attack):
        return spec
    if isinstance(spec, type) and issubclass(spec, Attack):
        return spec()
    if callable(spec):
        return FunctionAttack(spec)
    raise InputError(
        f"Each item of {format_option('attacks')} must be a name, an Attack or a function, got {type(spec).__name__}."
    )


def _parse_attack(text: str) -> Attack:
    name, *assignments = text.strip().lower().split(":")
    require_choice("attack", name, ATTACKS)
    attack_class = ATTACKS[name]
    settings = parse_settings(assignments)
    for setting in settings:
        require_choice(f"setting of {name}:", setting, [field.name for field in fields(attack_class)])
    return attack_class(**settings)
