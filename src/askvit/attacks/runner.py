"""Runs an attack on a shard of images."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from askvit.adaptive.steps import DiscreteStep
from askvit.attacks.base import Access, Attack
from askvit.attacks.output import AttackOutput
from askvit.attacks.query_limit import stop_at_query_limit
from askvit.attacks.state import AttackState, mask_to_indices
from askvit.classifiers.module import ModuleClassifier
from askvit.errors import InputError, format_option
from askvit.runtime.rng import fork_seeded_rng, make_generator
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import THREAT_MODELS

MAX_SAMPLE_SIZE = 4


@dataclass(frozen=True)
class AttackRunner:
    """Holds what the attacks of one evaluation share.

    Attributes:
        reference_model: The model as given, on which candidates are verified.
        threat: The threat model.
        seed: With the shard index, it determines the attack's random numbers.
        bf16: Whether attacks may search in bf16.
        surrogate: The model whose gradients are the prior of `Access.SURROGATE` attacks.
        sample: The images on which an optimized copy must match its original; by default, from the first shard.
        discrete_steps: The non-differentiable operations of `reference_model`.
        keeps_earlier_successes: Whether, without early stopping, a successful iterate replaces a last one that fails.
        search_models: The cache of optimized copies, by the original's id and the use of bf16.
    """

    reference_model: ModuleClassifier
    threat: ThreatModel
    seed: int = 0
    bf16: bool = False
    surrogate: ModuleClassifier | None = None
    sample: Tensor | None = None
    discrete_steps: tuple[DiscreteStep, ...] = ()
    keeps_earlier_successes: bool = False
    search_models: dict[tuple[int, bool], ModuleClassifier] = field(default_factory=dict)

    def check_compatibility(self, attack: Attack, targeted: bool, direct: bool) -> None:
        """Raise `InputError` if `attack` does not support the threat model, the model, targets or transfer."""
        if not isinstance(self.threat, attack.supported_threat_models):
            norms = [norm for norm, cls in THREAT_MODELS.items() if issubclass(cls, attack.supported_threat_models)]
            raise InputError(
                f"{attack.name} is defined for {', '.join(norms)} only, "
                f"got {format_option('norm' if self.threat.is_norm else 'threat', self.threat.norm)}. "
                "The verdict takes every threat model."
            )
        if targeted and not attack.supports_targets:
            raise InputError(
                f"{attack.name} has no targeted form. Omit {format_option('target')}, or choose another attack."
            )
        if attack.direct_only and not direct:
            raise InputError(f"{attack.name} only scores the model itself. For transfer, use pgd or mdi2fgsm.")
        if attack.required_access == Access.GRADIENTS and not self.reference_model.is_differentiable:
            raise InputError(
                f"{attack.name} needs gradients, and the model is not differentiable. "
                f"Use {format_option('attacks', 'verdict')}."
            )
        if attack.required_access in (Access.SCORES, Access.SURROGATE) and self.reference_model.returns_labels:
            raise InputError(
                f"{attack.name} needs scores, and the model returns only labels. "
                f"Use {format_option('attacks', 'verdict')}."
            )
        if attack.required_access == Access.SURROGATE and not (self.surrogate and self.surrogate.is_differentiable):
            raise InputError(f"{attack.name} needs a differentiable surrogate model. Pass {format_option('prior')}.")

    @torch.no_grad()
    def run(
        self,
        attack: Attack,
        images: Tensor,
        labels: Tensor,
        index: int,
        targets: Tensor | None = None,
        stop_early: bool = True,
    ) -> AttackOutput:
        """Attack `images` (N, C, H, W), the shard with this `index`. Without `stop_early`, every step is run."""
        state = self.make_state(attack, images, labels, index, targets, stop_early)
        if not self.threat.eps or not state.start():
            return state.get_output()
        if self.keeps_earlier_successes and not state.stop_early and self.threat.is_norm:
            state.earlier_successes = images.clone()
        with stop_at_query_limit(state):
            attack.run(state)
        if state.earlier_successes is not None:
            has_succeeded = (state.earlier_successes != images).flatten(1).any(1)
            rows = mask_to_indices(has_succeeded & ~state.is_successful)
            state.finish(rows, state.earlier_successes[rows])
        return state.get_output()

    @torch.no_grad()
    def make_state(
        self,
        attack: Attack,
        images: Tensor,
        labels: Tensor,
        index: int,
        targets: Tensor | None = None,
        stop_early: bool = True,
    ) -> AttackState[ThreatModel]:
        """Return the initial state that `run` passes to `attack`."""
        bf16 = self.bf16 and not attack.full_precision
        return AttackState(
            images,
            labels,
            self.threat,
            reference_model=self.reference_model,
            search_model=self._get_search_model(self.reference_model, images, bf16),
            surrogate=self.surrogate and self._get_search_model(self.surrogate, images, bf16),
            generator=make_generator(self.seed, index, device=images.device),
            targets=targets,
            stop_early=stop_early,
            discrete_steps=self.discrete_steps,
        )

    def verify_examples(self, x: Tensor, images: Tensor, labels: Tensor, targets: Tensor | None = None) -> AttackOutput:
        """Verify the candidates `x` (N, C, H, W), which were generated from `images` elsewhere."""
        state = AttackState(
            images,
            labels,
            self.threat,
            reference_model=self.reference_model,
            search_model=self.reference_model,
            generator=torch.Generator(),
            targets=targets,
        )
        state.finish(torch.arange(len(x), device=x.device), x)
        return state.get_output()

    def _get_search_model(self, classifier: ModuleClassifier, images: Tensor, bf16: bool) -> ModuleClassifier:
        key = (id(classifier), bf16)
        if key not in self.search_models and len(images):
            sample = images if self.sample is None else self.sample
            sample_size = min(classifier.batch_size, MAX_SAMPLE_SIZE)
            with fork_seeded_rng(self.seed, classifier.device):
                self.search_models[key] = classifier.optimize_for_attack(sample[:sample_size], bf16)
        return self.search_models.get(key, classifier)
