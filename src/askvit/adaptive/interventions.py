"""Forward passes in which some discrete steps return other values, to show whether the logits depend on them."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from askvit.adaptive.calls import TorchCall, is_discrete
from askvit.adaptive.tracking import InputTracker, StepKey

MIN_FLIP_COUNT = 4


class OperandIntervention(InputTracker):
    """The steps in `keys` see `distort(operand)`. Continuous outputs, such as the values of `max`, are unchanged."""

    def __init__(self, keys: Collection[StepKey], distort: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.keys = keys
        self.distort = distort

    def run_step(self, key: StepKey, call: TorchCall) -> Any:
        if key not in self.keys:
            return call.run()
        output = self._run_distorted(call)
        return call.operand.copy_(output) if call.is_inplace else output

    def on_discrete_output(self, key: StepKey, call: TorchCall, output: Any) -> Any:
        if key not in self.keys:
            return output

        def select_output(original: Tensor, distorted: Tensor) -> Tensor:
            return distorted if is_discrete(original) else original

        return tree_map(select_output, output, self._run_distorted(call))

    def _run_distorted(self, call: TorchCall) -> Any:
        operand = call.operand
        return call.map_tensors(lambda tensor: self.distort(tensor) if tensor is operand else tensor).run()


class ComparisonIntervention(InputTracker):
    """Inverts a `fraction` of the results of the comparisons in `keys`: those `nearest` to their threshold, or else
    random ones."""

    def __init__(self, keys: Collection[StepKey], fraction: float, nearest: bool = False) -> None:
        super().__init__()
        self.keys = keys
        self.fraction = fraction
        self.nearest = nearest
        self.flip_count = 0

    def run_step(self, key: StepKey, call: TorchCall) -> Any:
        if key not in self.keys:
            return call.run()
        margins = call.compute_comparison_margin().abs()
        is_flipped = self._select_flips(margins.flatten()).view(margins.shape)
        self.flip_count += int(is_flipped.sum())
        output = call.run()
        inverted = -output if call.operation in ("sign", "sgn") else output.logical_not().to(output.dtype)
        return output.copy_(inverted.where(is_flipped, output))

    def _select_flips(self, margins: Tensor) -> Tensor:
        priorities = margins
        if not self.nearest:  # from a generator of its own, so that a random model draws as before
            priorities = torch.rand(len(margins), generator=torch.Generator().manual_seed(0)).to(margins.device)
        count = min(max(math.ceil(self.fraction * len(margins)), MIN_FLIP_COUNT), len(margins))
        indices = priorities.topk(count, largest=False).indices
        return torch.zeros_like(margins, dtype=torch.bool).index_fill(0, indices, True)
