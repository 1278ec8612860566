"""A discrete step that was found in a forward pass."""

import re
from dataclasses import dataclass

from askvit.adaptive.calls import StepKind
from askvit.adaptive.tracking import StepKey

MAX_DECISIONS_PER_STEP = 16  # for one image; a step with more is attacked through a surrogate gradient


@dataclass(frozen=True)
class DecisionLayout:
    """How the option scores of a comparison or a selection are arranged."""

    count: int  # decisions for one image, over all the calls of the step
    option_count: int
    batch_dim: int | None  # None if the scores have no dimension that indexes the images
    scale: float  # the typical spread of the scores of one decision


@dataclass(frozen=True)
class DiscreteStep:
    key: StepKey
    module_type: str
    layout: DecisionLayout | None = None
    is_bypassed: bool = False  # the model's own backward pass already goes through it

    @property
    def is_decision(self) -> bool:
        """Whether the step makes few enough choices that an attack can flip them one by one."""
        return self.layout is not None and self.layout.count <= MAX_DECISIONS_PER_STEP

    @property
    def module_name(self) -> str:
        """The qualified name within the user's network, without the prefix of askvit's `Model` wrapper."""
        return re.sub(r"^network(\.|$)", "", self.key.module)

    def to_dict(self) -> dict[str, str | bool]:
        return {
            "kind": str(self.key.kind),
            "operation": self.key.operation,
            "module": self.module_name,
            "module_type": self.module_type,
            "bypassed": self.is_bypassed,
        }

    def __str__(self) -> str:
        operation = self.key.operation
        if self.key.kind == StepKind.COMPARISON:
            operation = f"comparison ({operation})"
        elif self.key.kind == StepKind.EXPORT:
            operation = f"conversion to NumPy or Python ({operation})"
        elif self.key.kind == StepKind.QUANTIZER:
            operation = f"rounding ({operation})"
        if not self.module_name:
            return f"{operation} in {self.module_type}"
        return f"{operation} in {self.module_name} ({self.module_type})"
