"""A user's function of images as a threat model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from askvit.errors import InputError, format_option
from askvit.runtime.pixels import PIXEL_TOLERANCE
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import NOMINAL_SHAPE, TRANSFORM, register_threat_model
from askvit.threat_models.user_function import UserFunction, get_function_name, get_strength_parameter

DEFAULT_DRAWS = 100
SEED_COUNT = 2**31


@register_threat_model
@dataclass(frozen=True)
class Transform(ThreatModel):
    """The outputs of `function(images)`, or of `function(images, eps)`. The parameters (N,) are random seeds.

    Attributes:
        function: Maps a float batch in [0, 1] to one of the same shape. None if read from a record, which has no code.
        draws: How often the verdict applies a random function to each image.
        shape: The (C, H, W) of the images.
        plugin: The text "file.py:name" from which the function was imported, if any.
        name: The function's name, if read from a record.
        digest: A hash of the function's behavior, if read from a record.
        has_strength: Whether the function takes `eps`, if read from a record.
    """

    eps: float = 1.0
    function: Callable[..., Any] | None = None
    draws: int = DEFAULT_DRAWS
    shape: Shape = NOMINAL_SHAPE
    plugin: str = ""
    name: str = ""
    digest: str = ""
    has_strength: bool = False

    norm = TRANSFORM
    default_eps = 1
    description = "each image is changed by the function of that name"

    def __post_init__(self) -> None:
        if type(self.draws) is not int or self.draws < 1:
            raise InputError(f"draws of a transform must be an integer of at least 1, got {self.draws!r}.")
        if self.function is not None:
            object.__setattr__(self, "name", self.plugin.rpartition(":")[2] or get_function_name(self.function))
            object.__setattr__(self, "has_strength", get_strength_parameter(self.function) is not None)

    @classmethod
    def complete_settings(cls, settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
        """Take the default of `eps` from the function's signature."""
        settings = settings | {"shape": shape}
        if "eps" in settings or settings.get("function") is None:
            return settings
        parameter = get_strength_parameter(settings["function"])
        if parameter is None:
            return settings
        if parameter.default is parameter.empty or parameter.default <= 0:
            raise InputError(
                f"The second parameter of {get_function_name(settings['function'])}, {parameter.name}, takes the "
                f"strength and has no default above 0. Set {format_option('eps')} to one value, or several for a curve."
            )
        return settings | {"eps": parameter.default}

    def validate(self, shape: Shape) -> None:
        if not self.eps:
            return
        if not self._user_function.arguments and self.eps != self.default_eps:
            raise InputError(
                f"{self.name} takes no strength, so {format_option('eps', self.eps)} has no effect. Remove it, or add "
                f"a second parameter: {self.name}(images, eps)."
            )

    def __str__(self) -> str:
        text = f"Transform {self.name}"
        if self.has_strength:
            text += f" at strength {self.eps:.4g}"
        if self.draw_count > 1:
            text += f", worst of {self.draw_count:,} draws"
        return text

    def to_spec(self) -> str:
        """For a function that was passed as an object, the file name is a placeholder."""
        parts = [self.plugin or f"FILE.py:{self.name}"]
        if self.has_strength:
            parts.append(f"eps={self.eps}")
        if self.draws != DEFAULT_DRAWS:
            parts.append(f"draws={self.draws}")
        return ":".join(parts)

    def to_dict(self) -> dict[str, Any]:
        return {
            "norm": self.norm,
            "eps": self.eps,
            "name": self.name,
            "has_strength": self.has_strength,
            "draws": self.draw_count,
            "digest": self._user_function.digest if self._is_applied else self.digest,
        }

    @property
    def draw_count(self) -> int:
        """`draws`, or 1 for a deterministic function."""
        if self._is_applied and not self._user_function.is_random:
            return 1
        return self.draws

    def sample_parameters(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return torch.randint(SEED_COUNT, (len(clean),), generator=generator, device=clean.device)

    def render_images(self, parameters: Tensor, clean: Tensor) -> Tensor:
        """Apply the function. Raise `InputError` if it fails, or returns a wrong type, shape or range."""
        if not self.eps or not len(clean):
            return clean
        images = self._user_function.apply(clean, parameters.tolist())
        min_value, max_value = map(float, images.aminmax())
        if not -PIXEL_TOLERANCE <= min_value <= max_value <= 1 + PIXEL_TOLERANCE:
            raise InputError(
                f"The transform {self.name} must return pixels in 0..1, got min={min_value:.4g}, max={max_value:.4g}. "
                "End it with .clamp(0, 1) if it overshoots, and leave normalization to the model."
            )
        return images.clamp_(0, 1)

    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        return clean.new_full((len(clean),), self.eps)

    @property
    def _is_applied(self) -> bool:
        return self.function is not None and self.eps > 0

    @cached_property
    def _user_function(self) -> UserFunction:
        if self.function is None:
            raise InputError(
                f"The record names the transform {self.name}, but holds no code. "
                f"Pass the function, as in {format_option('threat', self.to_spec())}, or another threat model."
            )
        strength = self.eps
        if strength == int(strength):  # a kernel size or a count must not be a float
            strength = int(strength)
        return UserFunction(self.name, self.function, (strength,) if self.has_strength else (), self.shape)
