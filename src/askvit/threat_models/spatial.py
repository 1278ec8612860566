"""A rotation about the image's center, followed by a shift."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from askvit.errors import InputError, format_option
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import register_threat_model

MAX_DEGREES = 180
DEFAULT_SHIFT_FRACTION = 3 / 28  # of the shorter side: the conventional 3 pixels at 28 and 32 px, and 24 at 224 px


@register_threat_model
@dataclass(frozen=True)
class Spatial(ThreatModel):
    """Rotations by up to `eps * degrees`, and shifts by up to `eps * shift` pixels along each axis.

    The parameters (N, 3) are the counterclockwise angle in degrees, and the shifts to the right and down in pixels.
    Interpolation is bilinear, and pixels from outside the image are 0.
    """

    eps: float = 1.0
    degrees: float = 30
    shift: float = 3

    norm = "spatial"
    default_eps = 1
    description = "the image may be rotated and then shifted by up to that much in either direction, with black filling"

    def __post_init__(self) -> None:
        for name in ("degrees", "shift"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise InputError(f"{name} of the spatial threat model must be one non-negative number, got {value!r}.")

    @classmethod
    def get_default_settings(cls, shape: Shape) -> dict[str, Any]:
        return {"eps": cls.default_eps, "shift": max(int(min(shape[1:]) * DEFAULT_SHIFT_FRACTION), 1)}

    def validate(self, shape: Shape) -> None:
        _, height, width = shape
        if not self.degrees and not self.shift:
            raise InputError("degrees=0 and shift=0 allow no change. Set one of them above 0.")
        if self.max_degrees > MAX_DEGREES or self.max_shift >= min(height, width):
            raise InputError(
                f"For images of {height} x {width}, the rotation must be at most {MAX_DEGREES} degrees and the shift "
                f"below {min(height, width)} pixels, got {self.max_degrees:g} and {self.max_shift:g}. Set them as in "
                f"{format_option('threat', 'spatial:degrees=30:shift=1')}; {format_option('eps')} multiplies both."
            )

    def __str__(self) -> str:
        return f"Rotation {self.max_degrees:.4g} degrees, shift {self.max_shift:.4g} px"

    @property
    def max_degrees(self) -> float:
        return self.eps * self.degrees

    @property
    def max_shift(self) -> float:
        return self.eps * self.shift

    def get_limits(self, like: Tensor) -> Tensor:
        """Return the largest absolute parameters (3,), with the dtype and device of `like`."""
        return like.new_tensor([self.max_degrees, self.max_shift, self.max_shift])

    def sample_parameters(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return clean.new_empty(len(clean), 3).uniform_(-1, 1, generator=generator) * self.get_limits(clean)

    def render_images(self, parameters: Tensor, clean: Tensor) -> Tensor:
        height, width = clean.shape[2:]
        degrees, shift_x, shift_y = parameters.to(clean.dtype)[:, :, None, None].unbind(1)
        cosine = degrees.deg2rad().cos()
        sine = degrees.deg2rad().sin()
        # The rotation is computed in pixels, since normalized coordinates would shear a non-square image.
        x = torch.arange(width).to(clean) - (width - 1) / 2 - shift_x
        y = torch.arange(height).to(clean)[:, None] - (height - 1) / 2 - shift_y
        source_x = (cosine * x - sine * y) * (2 / width)
        source_y = (sine * x + cosine * y) * (2 / height)
        grid = torch.stack([source_x, source_y], dim=3)
        return functional.grid_sample(clean, grid, align_corners=False).clamp_(0, 1)

    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        """Return the smallest `eps` (N,) that allows the `parameters`."""
        ratios = parameters.abs() / parameters.new_tensor([self.degrees, self.shift, self.shift])
        return ratios.where(parameters != 0, 0).amax(1)
