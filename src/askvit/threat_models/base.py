"""The interface between attacks, the verifier and a set of allowed perturbations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from askvit.runtime.preprocess_config import Shape

# They cover the float32 rounding of `clean + eps` and of the distance.
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-7


@dataclass(frozen=True)
class ThreatModel(ABC):
    """The perturbations of a clean image whose size is at most `eps`.

    Attacks search over *parameters*, a tensor with one row for each image in `clean` (N, C, H, W).

    `eps` is the one budget that a curve varies. A subclass adds its other settings as fields.

    Attributes:
        norm: The name in the `threat` and `norm` options and in stored records.
        is_norm: Whether `eps` is a norm of the difference between two images.
        eps_setting: The name of `eps` in the `threat` option, such as "size" in "patch:size=4".
        default_eps: The conventional `eps`.
        description: What `eps` limits, in plain words. Reports print it after "The threat model is Linf 8/255:".
    """

    eps: float
    norm: ClassVar[str]
    is_norm: ClassVar[bool] = False
    eps_setting: ClassVar[str] = "eps"
    default_eps: ClassVar[float]
    description: ClassVar[str]

    @classmethod
    def get_default_settings(cls, shape: Shape) -> dict[str, Any]:
        """Return the conventional settings, `eps` included, for images of `shape`."""
        return {"eps": cls.default_eps}

    @classmethod
    def complete_settings(cls, settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
        """Return the user's `settings` together with those that follow from them."""
        return settings

    def validate(self, shape: Shape) -> None:  # noqa: B027
        """Raise `InputError` if a setting is invalid for images of `shape`."""

    def get_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.eps:.4g}"

    def to_spec(self) -> str:
        """Return the text that the `threat` option parses to this threat model."""
        assignments = []
        for name, value in self.get_settings().items():
            if value is None or value == ():
                continue
            values = value if isinstance(value, tuple) else (value,)
            text = ",".join(_format_setting(item) for item in values)
            assignments.append(f"{self.eps_setting if name == 'eps' else name}={text}")
        return ":".join([self.norm, *assignments])

    def to_dict(self) -> dict[str, Any]:
        return {"norm": self.norm, **self.get_settings()}

    @abstractmethod
    def sample_parameters(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Return random feasible parameters."""

    @abstractmethod
    def render_images(self, parameters: Tensor, clean: Tensor) -> Tensor:
        """Return the perturbed images (N, C, H, W)."""

    @abstractmethod
    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        """Return the size (N,) of each perturbation, in the unit of `eps`."""

    def is_feasible(self, distance: Tensor) -> Tensor:
        """Return whether each `distance` is at most `eps`, up to rounding."""
        return distance <= self.eps * (1 + RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE


def _format_setting(value: Any) -> str:
    """Write a whole number without a fraction, and a multiple of 1/255 as one."""
    if not isinstance(value, float):
        return str(value)
    if value.is_integer():
        return str(int(value))
    if round(value * 255) / 255 == value:
        return f"{round(value * 255)}/255"
    return str(value)


class GradientThreatModel(ThreatModel):
    """A threat model whose parameters projected gradient ascent can optimize."""

    @abstractmethod
    def get_ascent_direction(self, gradient: Tensor) -> Tensor:
        """Return, for each image, the direction of size 1 that has the largest inner product with `gradient`."""

    @abstractmethod
    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        """Return the feasible parameters nearest to the parameters `x`, as a new tensor."""

    def step(self, x: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        """Return the parameters `x` after one projected step of steepest ascent."""
        if not isinstance(size, Tensor):
            size = x.new_full((), size)  # a copy from the host would synchronize with the GPU
        return self.project(x.addcmul(self.get_ascent_direction(gradient), size), clean)
