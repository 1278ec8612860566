"""The base class of attacks."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta
from torch import Tensor

from askvit.attacks.state import AttackState
from askvit.errors import require_type
from askvit.options import CallOptions
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel

if TYPE_CHECKING:
    from askvit.models.loading import ModelSource

NonNegativeFloat = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
# The constraint on a setting, by its annotation.
SETTING_TYPES: dict[Any, Any] = {
    bool: bool,
    int: Annotated[int, Meta(ge=1)],
    float: NonNegativeFloat,
    float | None: NonNegativeFloat | None,
}


class Access(StrEnum):
    """What an attack requires of the model."""

    LABELS = "labels"
    SCORES = "scores"
    GRADIENTS = "gradients"
    SURROGATE = "surrogate"  # the model's scores, and another model's gradients


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """An attack algorithm whose dataclass fields are its settings. docs/attacks.md shows how to write one.

    Attributes:
        required_access: What the attack requires of the model.
        supported_threat_models: The classes of threat models that the attack accepts, including their subclasses.
        supports_targets: Whether it has a targeted form.
        full_precision: Whether it never searches in bf16.
        is_minimum_norm: Whether it reports each image's distance to the nearest adversarial example.
        ignores_eps: Whether its search is independent of eps, so that one run serves a whole robustness curve.
        direct_only: Whether its examples lie on the decision boundary, and therefore transfer poorly.
        is_suite: Whether it is a sequence of attacks, each on the images that are still robust.
    """

    required_access: ClassVar[Access] = Access.GRADIENTS
    supported_threat_models: ClassVar[tuple[type[ThreatModel], ...]] = (LpThreatModel,)
    supports_targets: ClassVar[bool] = False
    full_precision: ClassVar[bool] = False
    is_minimum_norm: ClassVar[bool] = False
    ignores_eps: ClassVar[bool] = False
    direct_only: ClassVar[bool] = False
    is_suite: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """Validate the settings that differ from their defaults against `SETTING_TYPES`."""
        for field in fields(self):
            value = getattr(self, field.name)
            if value is field.default or field.type not in SETTING_TYPES:
                continue
            if isinstance(value, float):
                value = float(value)  # msgspec rejects subclasses such as numpy.float64
            require_type(f"{field.name} of {self.name}", value, SETTING_TYPES[field.type])

    def __call__(self, model: ModelSource, images: Tensor, labels: Any, **options: Any) -> Tensor:
        """Return adversarial images in the order, on the device and in the dtype of `images`.

        An image that the attack does not break gets its strongest candidate. `model` runs in eval mode with its current
        weights, and is left as it was.

        Args:
            model: A module or a function that takes pixels in [0, 1], or anything else that `askvit.load` takes.
            images: (N, C, H, W), as floats in [0, 1] or as uint8.
            labels: The class index of each image.
            **options: The fields of `CallOptions`, such as `eps`, `norm` and `seed`.

        Raises:
            InputError: If an argument is invalid, or the attack does not support the model or the threat model.
        """
        from askvit.attacks.calling import call_attack  # it imports this module

        return call_attack(self, model, images, labels, CallOptions(**options))

    def __str__(self) -> str:
        """Return the attack as the `attacks` option spells it, such as "pgd:steps=50"."""
        defaults = {field.name: field.default for field in fields(self)}
        overrides = [f"{name}={value}" for name, value in self.get_settings().items() if value != defaults[name]]
        return ":".join([self.name, *overrides])

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that are numbers or strings."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in settings.items() if isinstance(value, int | float | str)}

    @abstractmethod
    def run(self, state: AttackState[Any], /) -> None:
        """Search for adversarial examples, and submit them to `state`."""
