"""The threat model that allows any of the common corruptions up to a severity."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from askvit.errors import InputError, require_choice
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.corruptions.catalog import CORRUPTIONS, MAX_SEVERITY
from askvit.threat_models.corruptions.rendering import corrupt_images
from askvit.threat_models.registry import register_threat_model

NAMES = tuple(CORRUPTIONS)
MIN_IMAGE_SIZE = 4
SEED_COUNT = 2**24  # a seed survives a conversion of the parameters to float32


class Condition(NamedTuple):
    """One corruption at one severity."""

    name: str
    severity: int


@register_threat_model
@dataclass(frozen=True)
class Corruptions(ThreatModel):
    """Any one corruption at a severity from 1 to `eps`.

    The parameters are int64 (N, 3): an index into `NAMES`, the severity, and the image's seed. Severity 0 is clean.

    Attributes:
        only: The corruptions to apply, such as "fog+snow". None means all 15.
        exclude: The corruptions to leave out, in the same form.
    """

    eps: float = MAX_SEVERITY
    only: str | None = None
    exclude: str | None = None
    norm = "corruptions"
    eps_setting = "severity"
    default_eps = MAX_SEVERITY
    description = "noise, blur, weather or a digital artifact, one at a time, at severities from 1 (mild) to 5 (strong)"

    def __post_init__(self) -> None:
        object.__setattr__(self, "only", _normalize_names(self.only))
        object.__setattr__(self, "exclude", _normalize_names(self.exclude))
        if not self.names:
            raise InputError(f"exclude={self.exclude} leaves no corruption to apply.")

    def __str__(self) -> str:
        selection = ""
        if self.only:
            selection = f" ({', '.join(self.names)})"
        elif self.exclude:
            selection = f" (without {self.exclude.replace('+', ', ')})"
        return f"corruptions{selection} up to severity {self.eps:g}"

    @property
    def names(self) -> list[str]:
        """The selected corruptions, in the conventional order."""
        included_names = self.only.split("+") if self.only else NAMES
        return [name for name in included_names if name not in (self.exclude or "").split("+")]

    def get_conditions(self) -> list[Condition]:
        """Return the selected corruptions at each severity, in ascending order of severity."""
        return [Condition(name, severity) for severity in range(1, int(self.eps) + 1) for name in self.names]

    def validate(self, shape: Shape) -> None:
        if self.eps not in range(MAX_SEVERITY + 1):
            raise InputError(f"The severity of corruptions must be an integer up to {MAX_SEVERITY}, got {self.eps:g}.")
        if min(shape[1:]) < MIN_IMAGE_SIZE:
            raise InputError(
                f"Corruptions need images of at least {MIN_IMAGE_SIZE} x {MIN_IMAGE_SIZE} pixels, got {shape[1]} x "
                f"{shape[2]}."
            )

    def sample_seeds(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Return (N,), the last column of the parameters."""
        return torch.randint(SEED_COUNT, (len(clean),), generator=generator, device=generator.device).to(clean.device)

    def sample_parameters(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Give each image a uniform corruption at the highest severity, which is usually its worst case."""
        device = generator.device
        name_indices = torch.tensor([NAMES.index(name) for name in self.names], device=device)
        choices = torch.randint(len(name_indices), (len(clean),), generator=generator, device=device)
        severities = torch.full_like(choices, int(self.eps))
        conditions = torch.stack([name_indices[choices], severities], dim=1).to(clean.device)
        return torch.column_stack([conditions, self.sample_seeds(clean, generator)])

    def render_images(self, parameters: Tensor, clean: Tensor) -> Tensor:
        rows_by_condition: dict[Condition, list[int]] = {}
        integer_parameters = parameters.long().cpu()
        for row, (name_index, severity, _) in enumerate(integer_parameters.tolist()):
            if severity:
                rows_by_condition.setdefault(Condition(NAMES[name_index], severity), []).append(row)
        images = clean.clone()
        for condition, rows in rows_by_condition.items():
            images[rows] = self.render_condition(condition, integer_parameters[rows, 2], clean[rows])
        return images

    def render_condition(self, condition: Condition, seeds: Tensor, clean: Tensor) -> Tensor:
        """Return all of `clean` (N, C, H, W) under one `condition`."""
        return corrupt_images(clean, condition.name, condition.severity, seeds.tolist())

    def render_conditions(self, seeds: Tensor, clean: Tensor) -> Iterator[Tensor]:
        """Yield all of `clean` (N, C, H, W) under each of `get_conditions`."""
        return (self.render_condition(condition, seeds, clean) for condition in self.get_conditions())

    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        """Return the severity, or infinity for a corruption that is not selected."""
        is_selected = torch.tensor([name in self.names for name in NAMES], device=parameters.device)
        return parameters[:, 1].to(clean.dtype).where(is_selected[parameters[:, 0].long()], torch.inf)


def _normalize_names(names: Any) -> str | None:
    """Return `names`, which is text or a sequence, in the conventional order and joined by "+".

    Raises:
        InputError: If a name is unknown.
    """
    if names is None:
        return None
    text = "+".join(map(str, names)) if isinstance(names, list | tuple) else str(names)
    requested_names = re.findall(r"[^+,\s]+", text.lower().replace("-", "_"))
    for name in requested_names:
        require_choice("corruption", name, NAMES)
    return "+".join(name for name in NAMES if name in requested_names) or None
