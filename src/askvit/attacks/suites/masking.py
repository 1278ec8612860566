"""Tests the verdict's gradients on a random sample of the robust images, and escalates the search if they fail."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from askvit.attacks.base import Attack
from askvit.attacks.gradient import gradient_check
from askvit.attacks.runner import AttackRunner
from askvit.attacks.stages import StageKind
from askvit.attacks.state import AttackState
from askvit.attacks.suites.definition import Search, VerdictDefinition, get_verdict_definition
from askvit.attacks.suites.escalation import TYPICAL_PASSES_PER_IMAGE
from askvit.attacks.suites.gradient_search import NON_SMOOTH_LOSS
from askvit.classifiers.function import is_black_box
from askvit.runtime.rng import make_generator
from askvit.threat_models.base import ThreatModel

logger = logging.getLogger(__name__)

# A sample of 30 misses a fault of 10% of the images with a probability of at most 0.9^30 = 4.2%.
MIN_SAMPLE_SIZE = 30
IMAGES_PER_SAMPLED_IMAGE = 32  # larger evaluations get larger samples
EXTENDED_SAMPLE_FACTOR = 3  # a single failure makes the sample this much larger
MAX_SINGLE_FAILURE_RATE = 0.05
MAX_FAILURE_RATE = 0.02
MAX_UNBOUNDED_FAILURE_RATE = 0.25
ESCALATED = "escalated"  # stored keys of `AttackResult.diagnostics`
WITHOUT_GRADIENT = "without gradient"
ESCALATION_PASSES = "escalation passes"
GRADIENT_FREE_STAGE = "gradient-free search"  # stored keys of `AttackResult.broken_by`
ESCALATION_STAGE = "escalation"
NON_SMOOTH_LOSS_MESSAGE = (
    "The margins have many local maxima: long rounds of the search still gained much over short ones."
)


def has_failed_gradient_free_check(diagnostics: Counter[str]) -> bool:
    """Failures that leave their images robust are tolerated only if they are rare in a large sample."""
    if diagnostics[gradient_check.GRADIENT_FREE_SUCCEEDED]:
        return True
    failed_count = diagnostics[gradient_check.GRADIENT_FREE_FAILED]
    max_rate = MAX_FAILURE_RATE if failed_count > 1 else MAX_SINGLE_FAILURE_RATE
    return failed_count > 0 and failed_count >= max_rate * diagnostics[gradient_check.GRADIENT_FREE_RAN]


def has_failed_unbounded_check(diagnostics: Counter[str]) -> bool:
    max_failed_count = MAX_UNBOUNDED_FAILURE_RATE * diagnostics[gradient_check.UNBOUNDED_RAN]
    return diagnostics[gradient_check.UNBOUNDED_FAILED] > max_failed_count


def is_masked(diagnostics: Counter[str]) -> bool:
    return has_failed_gradient_free_check(diagnostics) or has_failed_unbounded_check(diagnostics)


def describe_checks(diagnostics: Counter[str]) -> str:
    return (
        f"A search without gradients beat the gradient search on {diagnostics[gradient_check.GRADIENT_FREE_FAILED]:,} "
        f"of {diagnostics[gradient_check.GRADIENT_FREE_RAN]:,} sampled images. With no limit on eps, following the "
        f"gradient failed on {diagnostics[gradient_check.UNBOUNDED_FAILED]:,} of "
        f"{diagnostics[gradient_check.UNBOUNDED_RAN]:,}."
    )


@dataclass(frozen=True)
class _StageAttack(Attack):
    """One search of a `VerdictDefinition`, with the counts that the diagnostics read."""

    kind: StageKind
    search: Search
    full_precision = True

    def run(self, state: AttackState[Any]) -> None:
        if self.kind is StageKind.GRADIENT_FREE_SEARCH:
            state.diagnostics[WITHOUT_GRADIENT] += len(state.images)
            with state.record_stage(GRADIENT_FREE_STAGE):
                self.search(state)
        elif self.kind is StageKind.ESCALATION:
            pass_counter = state.reference_model.pass_counter
            earlier_pass_count = sum(astuple(pass_counter))
            with state.record_stage(ESCALATION_STAGE):
                self.search(state)
            state.diagnostics[ESCALATION_PASSES] += sum(astuple(pass_counter)) - earlier_pass_count
        else:
            self.search(state)


@dataclass(frozen=True)
class MaskingTest(ABC):
    """Continues the verdict after every image has been searched once. A subclass holds the images and the outcomes."""

    runner: AttackRunner
    threat_models: list[ThreatModel]  # in ascending order of eps
    diagnostics: Counter[str]  # `run_attack` adds to it

    @abstractmethod
    def get_robust_indices(self, threat: ThreatModel, has_gradient: bool) -> Tensor:
        """Return the indices, on the CPU, of the images that are robust so far and have a gradient, or have none."""

    @abstractmethod
    def run_attack(self, kind: StageKind, attack: Attack, indices: Tensor, threat_index: int | None) -> None:
        """Run `attack` on the images at `indices`, under the threat model at `threat_index` or else under all."""

    @abstractmethod
    def get_seconds_per_pass(self) -> float: ...

    @property
    def definition(self) -> VerdictDefinition:
        return get_verdict_definition(self.threat_models[0])

    def run(self) -> None:
        if is_black_box(self.runner.reference_model.module):  # the verdict has searched without gradients already
            return
        diagnostics = self.diagnostics
        # After a discrete decision the scores are piecewise constant too, so a score-based search cannot help.
        is_decision_searched = self.threat_models[0].is_norm and any(
            step.is_decision for step in self.runner.discrete_steps
        )
        if not is_decision_searched:
            indices = self.get_robust_indices(self.threat_models[0], has_gradient=False)
            self._run_stage(StageKind.GRADIENT_FREE_SEARCH, self.definition.gradient_free_search, indices)
        if self.runner.reference_model.is_stochastic:  # the checks would read sampling noise as a gain
            return
        for threat_index in range(len(self.threat_models)):
            self._check_gradients(threat_index)
            if is_masked(diagnostics):
                self._escalate_search(f"The gradients are masked. {describe_checks(diagnostics)}")
                return
        robust_count = len(self.get_robust_indices(self.threat_models[0], has_gradient=True))
        if robust_count and diagnostics[NON_SMOOTH_LOSS] > robust_count / 2:
            self._escalate_search(NON_SMOOTH_LOSS_MESSAGE)

    def _check_gradients(self, threat_index: int) -> None:
        """Check a random sample of the robust images, and extend it after a single failure."""
        indices = self.get_robust_indices(self.threat_models[threat_index], has_gradient=True)
        generator = make_generator(self.runner.seed, 1, 1)
        indices = indices[torch.randperm(len(indices), generator=generator)]
        sample_size = max(MIN_SAMPLE_SIZE, len(indices) // IMAGES_PER_SAMPLED_IMAGE)
        samples = {
            StageKind.GRADIENT_CHECK: indices[:sample_size],
            StageKind.EXTENDED_GRADIENT_CHECK: indices[sample_size : EXTENDED_SAMPLE_FACTOR * sample_size],
        }
        diagnostics = self.diagnostics
        initial_failed_count = diagnostics[gradient_check.GRADIENT_FREE_FAILED]
        for kind, sample_indices in samples.items():
            self._run_stage(kind, self.definition.check, sample_indices, threat_index)
            if is_masked(diagnostics) or diagnostics[gradient_check.GRADIENT_FREE_FAILED] == initial_failed_count:
                return

    def _escalate_search(self, reason: str) -> None:
        indices = self.get_robust_indices(self.threat_models[0], has_gradient=True)
        attacked_count = sum(len(self.get_robust_indices(threat, has_gradient=True)) for threat in self.threat_models)
        logger.info(
            "%s The search is escalated on %s robust images, which should take about %s.",
            reason,
            f"{len(indices):,}",
            _format_duration(attacked_count * TYPICAL_PASSES_PER_IMAGE * self.get_seconds_per_pass()),
        )
        self.diagnostics[ESCALATED] += len(indices)
        self._run_stage(StageKind.ESCALATION, self.definition.escalation, indices)

    def _run_stage(
        self, kind: StageKind, search: Search | None, indices: Tensor, threat_index: int | None = None
    ) -> None:
        if search and len(indices):
            self.run_attack(kind, _StageAttack(kind, search), indices.sort().values, threat_index)


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
