"""Sets of candidate patches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks.geometric.candidates import gather_candidates


@dataclass(frozen=True)
class Patches:
    """K candidates for each of N images."""

    locations: Tensor  # (N, K, 2), the top left corners (y, x)
    contents: Tensor  # (N, K, C, S, S)
    targets: Tensor  # (N, K), the class toward which ascent moves, or the label for untargeted ascent
    margins: Tensor  # (N, K), the margin loss, or minus infinity if it was not computed

    @classmethod
    def create_unscored(cls, locations: Tensor, contents: Tensor, targets: Tensor) -> Patches:
        return cls(locations, contents, targets, contents.new_full(targets.shape, -torch.inf))

    @property
    def count(self) -> int:
        return self.margins.shape[1]

    def __getitem__(self, index: Tensor) -> Patches:
        return _map_fields(lambda values: values[index], self)

    def __setitem__(self, index: Tensor, patches: Patches) -> None:
        for name, values in vars(self).items():
            values[index] = getattr(patches, name)

    def concat(self, other: Patches) -> Patches:
        return _map_fields(lambda *values: torch.cat(values, 1), self, other)

    def repeat(self, count: int) -> Patches:
        return _map_fields(lambda values: values.repeat_interleave(count, 1), self)

    def keep_better(self, other: Patches) -> Patches:
        """Return, for each candidate, the one with the larger margin. A tie goes to `other`, to cross plateaus."""
        is_replaced = other.margins >= self.margins
        patches = _map_fields(torch.clone, self)
        patches[is_replaced] = other[is_replaced]
        return patches

    def select_group_best(self, group_size: int) -> Patches:
        """Return the best of each `group_size` consecutive candidates."""
        indices = self.margins.unflatten(1, (-1, group_size)).argmax(2)
        return self._gather(indices + torch.arange(0, self.count, group_size, device=indices.device))

    def select_diverse(self, count: int) -> Patches:
        """Return the `count` best in descending order, preferring those that overlap no better one by half or more."""
        order = self.margins.argsort(descending=True, stable=True)
        locations = gather_candidates(self.locations, order)
        distances = (locations[:, :, None] - locations[:, None]).abs().amax(3)
        is_suppressed = (distances <= self.contents.shape[-1] // 2).tril(-1).any(2)
        return self._gather(order.gather(1, is_suppressed.argsort(stable=True)[:, :count]))

    def _gather(self, indices: Tensor) -> Patches:
        return _map_fields(lambda values: gather_candidates(values, indices), self)


def _map_fields(function: Callable[..., Tensor], *patches: Patches) -> Patches:
    return Patches(*map(function, *(vars(item).values() for item in patches), strict=True))
