"""A forward pass with the model's exact values, and gradients that pass through its discrete steps.

An integer or boolean tensor cannot carry a gradient. So each one that a step produces gets a *relaxation*: a float
tensor with the same values and a surrogate gradient. Later operations compute with the relaxation where they can.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from askvit.adaptive.calls import CAST_OPERATIONS, EXPORT_NAMES, StepKind, TorchCall, is_discrete
from askvit.adaptive.steps import DiscreteStep
from askvit.adaptive.tracking import InputTracker, StepKey
from askvit.runtime.gradients import replace_gradient

TEMPERATURE = 0.2  # of the sigmoid that relaxes a threshold, relative to the spread of its input
MIN_REENTRY_CORRELATION = 0.5
# These accept a float tensor in place of a discrete one, and then compute the same values.
RELAXABLE_OPERATIONS = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "sum", "matmul", "clamp", "clip", "clone", "cpu"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "contiguous", "detach"),
    *("expand", "expand_as", "view_as", "repeat", "stack", "cat", "getitem"),
}


class SurrogateGradients(InputTracker):
    def __init__(self, steps: Sequence[DiscreteStep], images: Tensor) -> None:
        super().__init__()
        self.steps = {step.key: step for step in steps}
        self.images = images
        self.relaxations = WeakIdKeyDictionary()
        self.top_k_memberships = WeakIdKeyDictionary()  # for the indices of a top-k: its relaxed mask and its operand
        self.exported: list[Tensor] = []
        self.decision_scores: dict[StepKey, list[Tensor]] = defaultdict(list)

    def run_step(self, key: StepKey, call: TorchCall) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            if key.kind == StepKind.DETACH:
                return call.operand if call.is_inplace else call.operand.clone()
            if key.kind == StepKind.EXPORT:
                return self._export(call)
            if key not in self.steps:
                return call.run()
            output = call.map_tensors(lambda tensor: tensor.detach().clone()).run()
            if key.kind == StepKind.QUANTIZER:
                output = replace_gradient(output, _get_unrounded_value(call))
            else:
                output = self._relax_comparison(self.steps[key], call, output)
            return call.operand.copy_(output) if call.is_inplace else output

    def run_continuous(self, call: TorchCall) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            if call.name in EXPORT_NAMES:
                return self._export(call)
            if call.operation == "requires_grad" and call.is_inplace:
                return call.operand  # it is no leaf any more, and has a gradient already
            if any(tensor in self.top_k_memberships for tensor in call.tensors) and call.operation == "scatter":
                return self._scatter_top_k(call)
            if any(tensor in self.relaxations for tensor in call.tensors):
                return self._run_relaxed(call)
            return call.run()

    def on_discrete_output(self, key: StepKey, call: TorchCall, output: Any) -> Any:
        if key not in self.steps:
            return output
        with torch.inference_mode(False), torch.enable_grad():
            if key.kind == StepKind.QUANTIZER:
                self.relaxations[output] = replace_gradient(output.to(call.operand.dtype), call.operand)
            elif self.steps[key].is_decision and (scores := call.compute_option_scores(key.kind)) is not None:
                self.decision_scores[key].append(scores)
            if call.operation == "topk":
                self._relax_top_k(call, *output)
        return output

    def on_call(self, call: TorchCall) -> TorchCall:
        if not self.exported or call.name == "__setitem__":
            return call
        return call.map_tensors(self._reconnect)

    def _export(self, call: TorchCall) -> Any:
        source = self.relaxations.get(call.operand, call.operand)
        if source.requires_grad and source.numel() > 1:
            self.exported.append(source.clone())
        return call.map_tensors(Tensor.detach).run()

    def _reconnect(self, tensor: Tensor) -> Tensor:
        """Give a tensor that returns from NumPy the gradient of the earlier tensor that it resembles, if any."""
        if is_discrete(tensor) or isinstance(tensor, nn.Parameter) or self.depends_on_input(tensor):
            return tensor
        for source in (*reversed(self.exported), self.images):
            if source.shape == tensor.shape and (slope := _fit_slope(source.detach(), tensor.to(source))) is not None:
                with torch.inference_mode(False), torch.enable_grad():
                    reconnected = replace_gradient(tensor, slope * source.to(tensor))
                self.is_input_dependent[reconnected] = True
                return reconnected
        return tensor

    def _relax_comparison(self, step: DiscreteStep, call: TorchCall, output: Tensor) -> Tensor:
        scores = call.compute_option_scores(StepKind.COMPARISON)
        assert scores is not None
        assert step.layout is not None
        if step.is_decision:
            self.decision_scores[step.key].append(scores)
            return output
        soft_output = (scores[..., 1] / (TEMPERATURE * step.layout.scale)).sigmoid()
        if not is_discrete(output):
            return replace_gradient(output, 2 * soft_output)  # sign runs from -1 to 1
        self.relaxations[output] = replace_gradient(output.to(soft_output.dtype), soft_output)
        return output

    def _relax_top_k(self, call: TorchCall, values: Tensor, indices: Tensor) -> None:
        dim = call.get_ranking_dim()
        scores = call.operand
        if not call.get_argument(3, "largest", True):
            scores = -scores
            values = -values
        spread = scores.detach().std(dim, keepdim=True).clamp_min(torch.finfo(scores.dtype).tiny)
        membership = ((scores - values.amin(dim or 0, keepdim=True)) / (TEMPERATURE * spread)).sigmoid()
        self.top_k_memberships[indices] = (membership, call.operand.detach())

    def _scatter_top_k(self, call: TorchCall) -> Tensor:
        """Relax the scatter that writes the top k values, or a constant, back to their positions."""
        membership, all_values = self.top_k_memberships.get(call.get_argument(2, "index"), (None, None))
        if membership is None or membership.shape != call.operand.shape or is_discrete(call.operand):
            unrelaxed: Tensor = call.run()
            return unrelaxed
        source = call.get_argument(3, "src", call.kwargs.get("value"))
        jump = (all_values if isinstance(source, Tensor) else source) - call.operand.detach()
        output: Tensor = call.run()
        return output.add_(_make_jump_term(membership, jump))

    def _run_relaxed(self, call: TorchCall) -> Any:
        if (term := self._make_selection_term(call)) is not None:
            output = call.run()
            (call.operand if output is None else output).add_(term)
            return output
        operand_relaxation = self.relaxations.get(call.operand)
        if call.operation in CAST_OPERATIONS and operand_relaxation is not None:
            return self._attach(call.run(), operand_relaxation)
        if call.operation in ("invert", "logical_not") and call.operand.dtype == torch.bool:
            return self._attach(call.run(), 1 - operand_relaxation)
        is_index = call.operation == "getitem" and any(tensor in self.relaxations for tensor in call.tensors[1:])
        if call.operation not in RELAXABLE_OPERATIONS or is_index or (call.is_inplace and is_discrete(call.operand)):
            return call.run()
        relaxed_call = call.map_tensors(lambda tensor: self.relaxations.get(tensor, tensor))
        if call.is_inplace:
            return relaxed_call.run()
        return self._attach(call.run(), relaxed_call.run())

    def _make_selection_term(self, call: TorchCall) -> Tensor | None:
        """Return the zero-valued term that gives a choice by a relaxed mask its gradient, if `call` is one."""
        if call.operation == "where" and len(call.args) == 3:
            mask, if_true, if_false = call.args
            if call.function is Tensor.where:
                mask, if_true = if_true, mask
        elif call.operation in ("masked_fill", "setitem") and len(call.args) == 3:
            if_false, mask, if_true = call.args
            if not isinstance(mask, Tensor) or torch.as_tensor(if_true).ndim:
                return None
            if call.operation == "setitem" and mask.shape != if_false.shape:
                return None
        else:
            return None
        if mask not in self.relaxations or mask.dtype != torch.bool:
            return None
        jump = torch.as_tensor(if_true - if_false).detach()
        return None if is_discrete(jump) else _make_jump_term(self.relaxations[mask], jump)

    def _attach(self, output: Tensor, relaxation: Tensor) -> Tensor:
        if is_discrete(output):
            self.relaxations[output] = replace_gradient(output.to(relaxation.dtype), relaxation.to(output.device))
            return output
        return replace_gradient(output, relaxation.to(output))


class SurrogateModel(nn.Module):
    """`model`, with surrogate gradients through `steps`."""

    def __init__(self, model: nn.Module, steps: Sequence[DiscreteStep]) -> None:
        super().__init__()
        self.model = model
        self.steps = steps
        self.decision_scores: dict[StepKey, list[Tensor]] = {}  # of the last forward pass, one tensor for each call

    def forward(self, images: Tensor) -> Any:
        tracker = SurrogateGradients(self.steps, images.clone())
        self.decision_scores = tracker.decision_scores
        with tracker.track(self.model, images):
            return self.model(images)


def _get_unrounded_value(call: TorchCall) -> Tensor:
    if "div" in call.operation:
        quotient: Tensor = call.get_argument(0, "input") / call.get_argument(1, "other")
        return quotient
    return call.operand


def _make_jump_term(relaxed_mask: Tensor, jump: Tensor) -> Tensor:
    """Return zeros whose gradient is that of `relaxed_mask`, times the `jump` that flipping it would cause."""
    return (relaxed_mask - relaxed_mask.detach()) * jump.nan_to_num(0, 0, 0)


def _fit_slope(source: Tensor, result: Tensor) -> float | None:
    """Return the least-squares slope of `result` on `source`, or None if they are hardly correlated."""
    centered_source = (source - source.mean()).flatten()
    centered_result = (result - result.mean()).flatten()
    covariance = centered_source @ centered_result
    if not covariance.abs() > MIN_REENTRY_CORRELATION * centered_source.norm() * centered_result.norm():
        return None
    return float(covariance / centered_source.square().sum())
