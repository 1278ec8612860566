"""Finds the discrete steps on which a model's logits depend."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from askvit.adaptive.calls import ROUNDING_OPERATIONS, StepKind, TorchCall, get_tensors, is_discrete
from askvit.adaptive.interventions import ComparisonIntervention, OperandIntervention
from askvit.adaptive.steps import DecisionLayout, DiscreteStep
from askvit.adaptive.surrogate import SurrogateModel
from askvit.adaptive.tracking import InputTracker, StepKey
from askvit.classifiers.outputs import extract_logits
from askvit.errors import get_first_line
from askvit.runtime.rng import fork_seeded_rng, make_generator

logger = logging.getLogger(__name__)

TRACE_IMAGE_COUNT = 11  # a prime that few layers have as a size, so that it identifies the batch dimension
TRACE_NOISE = 0.03
MIN_CONTINUITY_TEST_COUNT = 8  # comparisons for one image; fewer lie too far from their threshold to test
MAX_CONTINUOUS_EFFECT_RATIO = 0.1
NEAREST_FRACTION = 0.01
RANDOM_FRACTION = 0.2
GRADIENT_TOLERANCE = 1e-3
DISTORTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda values: values / 2,
    lambda values: -values - 1,
    lambda values: 10 * values.abs() + 1,
)


class StepRecorder(InputTracker):
    """Records each step with the option scores of its calls. Indices count only once another call has used them."""

    def __init__(self) -> None:
        super().__init__()
        self.option_scores: dict[StepKey, list[Tensor]] = {}
        self.unused_indices = WeakIdKeyDictionary()

    def run_step(self, key: StepKey, call: TorchCall) -> Any:
        self._record(key, call.compute_option_scores(key.kind))
        if key.kind == StepKind.EXPORT:  # NumPy refuses a tensor that has a gradient
            return call.map_tensors(Tensor.detach).run()
        return call.run()

    def run_continuous(self, call: TorchCall) -> Any:
        output = call.run()
        if not torch.is_grad_enabled() and get_tensors(output) and any(t.requires_grad for t in call.tensors):
            self._record(self.make_key(StepKind.DETACH, "no_grad"), None)
        return output

    def on_discrete_output(self, key: StepKey, call: TorchCall, output: Any) -> Any:
        for tensor in filter(is_discrete, get_tensors(output)):
            self.unused_indices[tensor] = (key, call.compute_option_scores(key.kind))
        return output

    def on_call(self, call: TorchCall) -> TorchCall:
        for tensor in call.tensors:
            if tensor in self.unused_indices:
                self._record(*self.unused_indices.pop(tensor))
        return call

    def on_bpda(self, key: StepKey) -> None:
        self._record(key, None)

    def _record(self, key: StepKey, scores: Tensor | None) -> None:
        calls = self.option_scores.setdefault(key, [])
        if scores is not None and scores.numel():
            calls.append(scores.detach().clone())


@dataclass
class Tracer:
    model: nn.Module
    images: Tensor

    @cached_property
    def logits(self) -> Tensor:
        return self._run(InputTracker())

    def find_steps(self) -> list[DiscreteStep]:
        recorder = StepRecorder()
        self._run(recorder, requires_grad=True)
        steps = [self._make_step(key, scores) for key, scores in recorder.option_scores.items()]

        effective_keys = set()
        for group in _group_for_intervention(steps):
            if self._has_discontinuous_effect(group):
                effective_keys |= {step.key for step in group}
        return self._resolve_bypassed_steps([step for step in steps if step.key in effective_keys])

    def _make_step(self, key: StepKey, option_scores: list[Tensor]) -> DiscreteStep:
        module_type = type(self.model.get_submodule(key.module)).__name__
        return DiscreteStep(key, module_type, _infer_layout(key, option_scores, len(self.images)))

    def _has_discontinuous_effect(self, group: list[DiscreteStep]) -> bool:
        keys = {step.key for step in group}
        kind = group[0].key.kind
        if kind in (StepKind.DETACH, StepKind.BPDA):  # they change no value; the gradients decide
            return True
        if kind != StepKind.COMPARISON:
            return any(self._measure_effect(OperandIntervention(keys, distort)) for distort in DISTORTIONS)

        random_flips = ComparisonIntervention(keys, RANDOM_FRACTION)
        random_effect = self._measure_effect(random_flips)
        if not random_effect:
            return self._measure_effect(ComparisonIntervention(keys, 1)) > 0
        if any(step.layout and step.layout.count < MIN_CONTINUITY_TEST_COUNT for step in group):
            return True
        # A comparison that only joins continuous pieces, as in a hand-written ReLU, has no effect at its threshold.
        nearest_flips = ComparisonIntervention(keys, NEAREST_FRACTION, nearest=True)
        nearest_effect = self._measure_effect(nearest_flips)
        if not nearest_effect:  # which proves nothing if no flips this few have an effect, as before a vote
            return not self._measure_effect(ComparisonIntervention(keys, NEAREST_FRACTION))
        effect_ratio = nearest_effect / random_effect * math.sqrt(random_flips.flip_count / nearest_flips.flip_count)
        return not effect_ratio < MAX_CONTINUOUS_EFFECT_RATIO

    def _measure_effect(self, intervention: InputTracker) -> float:
        """Return the norm of the change of the logits."""
        try:
            logits = self._run(intervention)
        except (AssertionError, ValueError) as error:
            logger.debug("A discrete step only validates the input: %s", get_first_line(error))
            return 0.0
        except (RuntimeError, LookupError, TypeError, ArithmeticError) as error:
            logger.debug("The model fails without a discrete step: %s", get_first_line(error))
            return math.inf
        effect = float((logits - self.logits).norm())
        return effect if effect > 1e-6 * float(self.logits.norm()) else 0.0

    def _resolve_bypassed_steps(self, steps: list[DiscreteStep]) -> list[DiscreteStep]:
        """Drop the detach calls that hide no gradient, and mark the quantizers that have a straight-through one."""
        float_steps = [step for step in steps if step.key.kind == StepKind.DETACH or _is_float_rounding(step)]
        is_gradient_complete = bool(float_steps) and self._has_same_gradient(SurrogateModel(self.model, float_steps))
        resolved_steps = []
        for step in steps:
            if step.key.kind == StepKind.DETACH and is_gradient_complete:
                continue
            is_bypassed = step.key.kind == StepKind.BPDA or (is_gradient_complete and step in float_steps)
            resolved_steps.append(replace(step, is_bypassed=is_bypassed))
        return resolved_steps

    def _has_same_gradient(self, surrogate: nn.Module) -> bool:
        try:
            expected = self._compute_gradient(surrogate)
            actual = self._compute_gradient(self.model)
        except RuntimeError as error:
            logger.debug("The model or its surrogate has no gradient: %s", get_first_line(error))
            return False
        return bool((actual - expected).norm() <= GRADIENT_TOLERANCE * expected.norm())

    @torch.enable_grad()
    def _compute_gradient(self, model: nn.Module) -> Tensor:
        images = self.images.clone().requires_grad_()
        with fork_seeded_rng(0, images.device):
            logits = extract_logits(model(images.clone()), len(images))
            weights = torch.randn_like(logits)
        centered_weights = weights - weights.mean(1, keepdim=True)  # a shift of all the logits changes no prediction
        return torch.autograd.grad(logits, images, centered_weights)[0].nan_to_num(0, 0, 0)

    def _run(self, tracker: InputTracker, requires_grad: bool = False) -> Tensor:
        """Return the finite logits of a tracked pass. Every pass of a random model makes the same draws."""
        with (
            torch.set_grad_enabled(requires_grad),
            fork_seeded_rng(0, self.images.device),
            warnings.catch_warnings(action="ignore"),
        ):
            images = self.images.clone().requires_grad_(requires_grad).clone()
            with tracker.track(self.model, images):
                output = self.model(images)
        return extract_logits(output, len(images)).detach().nan_to_num(0, 0, 0)


def find_discrete_steps(model: nn.Module, sample: Tensor, image_count: int = TRACE_IMAGE_COUNT) -> list[DiscreteStep]:
    """Return the steps of `model` that depend on the input and make its logits jump or hide their gradient.

    Steps that the logits ignore, input validation and comparisons that join continuous pieces are left out.

    Args:
        model: In eval mode.
        sample: A few images (N, C, H, W) on the model's device. Noisy copies of them are traced.
        image_count: The size of the traced batch.
    """
    images = sample[torch.arange(image_count) % len(sample)]
    noise = torch.rand(images.shape, generator=make_generator(0)).to(images) * 2 - 1
    images = (images + TRACE_NOISE * noise).clamp(0, 1)
    return Tracer(model, images).find_steps()


def _is_float_rounding(step: DiscreteStep) -> bool:
    return step.key.kind == StepKind.QUANTIZER and step.key.operation in ROUNDING_OPERATIONS | {"div"}


def _group_for_intervention(steps: list[DiscreteStep]) -> list[list[DiscreteStep]]:
    """Selections of one operation change together, since one vote of many may change nothing. The elementwise
    comparisons of one module do too, since `x > 0` and `x <= 0` may be continuous only together."""
    groups = defaultdict(list)
    for step in steps:
        if step.key.kind == StepKind.SELECTION:
            group_key: Any = step.key.operation
        elif step.layout and step.layout.count >= MIN_CONTINUITY_TEST_COUNT:
            group_key = (step.key.kind, step.key.module)
        elif step.layout:
            group_key = (step.key.kind, step.key.module, "decisions")
        else:
            group_key = step.key
        groups[group_key].append(step)
    return list(groups.values())


def _infer_layout(key: StepKey, option_scores: list[Tensor], image_count: int) -> DecisionLayout | None:
    if not option_scores:
        return None
    leading_shape = option_scores[0].shape[:-1]
    rows = [scores.reshape(-1, scores.shape[-1]).float().nan_to_num(0, 0, 0) for scores in option_scores]
    if key.kind == StepKind.COMPARISON:
        spreads = torch.cat([scores[:, 1] for scores in rows]).abs()
    else:
        spreads = torch.cat([scores.std(1, correction=0) for scores in rows])
    return DecisionLayout(
        count=math.ceil(sum(map(len, rows)) / image_count),
        option_count=max(scores.shape[1] for scores in rows),
        batch_dim=leading_shape.index(image_count) if image_count in leading_shape else None,
        scale=float(spreads.mean()) or 1.0,
    )
