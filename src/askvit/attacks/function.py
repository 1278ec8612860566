"""Adapts a user's function, or another library's attack, to the `Attack` interface."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from askvit.attacks.base import Access, Attack
from askvit.attacks.state import AttackState
from askvit.classifiers.module import ModuleClassifier
from askvit.errors import InputError


@dataclass(frozen=True)
class FunctionAttack(Attack):
    """Calls `function(model, images, labels, threat)`, which returns adversarial examples (N, C, H, W)."""

    function: Callable[..., Tensor]
    required_access = Access.LABELS

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def run(self, state: AttackState) -> None:
        active = state.start()
        with torch.enable_grad():
            candidates = self.function(_FrozenModel(state.reference_model), active.clean, active.goal, state.threat)
        requirement = f"The attack {self.name} must return a tensor of shape {tuple(active.clean.shape)}"
        if not isinstance(candidates, Tensor):
            raise InputError(f"{requirement}, got {type(candidates).__name__}.")
        if candidates.shape != active.clean.shape:
            raise InputError(f"{requirement}, got {tuple(candidates.shape)}.")
        state.finish(active.rows, candidates.detach().to(state.images))


class _FrozenModel(nn.Module):
    """A frozen copy of the model that counts its passes. `backward` accumulates no gradients in the original."""

    def __init__(self, classifier: ModuleClassifier) -> None:
        super().__init__()
        self.module = copy.deepcopy(classifier.module).requires_grad_(False)
        self.classifier = replace(classifier, module=self.module)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier.forward(x)
