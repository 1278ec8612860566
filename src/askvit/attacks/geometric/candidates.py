"""The parts of a search that holds K candidates for each of N images."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.gradient.successive_halving import get_best_pair_indices
from askvit.attacks.state import AttackState, mask_to_indices


def iterate_pending_pairs(state: AttackState[Any], rows: Tensor, candidate_count: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield batches of (index into `rows`, candidate index), each image's first candidates first.

    The remaining candidates of an image are skipped once the attack succeeds on it.
    """
    batch_size = state.queue_size
    pairs = torch.ones(candidate_count, len(rows), device=rows.device).nonzero().flip(1)
    while len(pairs := pairs[~state.is_successful[rows[pairs[:, 0]]]]):
        yield pairs[:batch_size].unbind(1)
        pairs = pairs[batch_size:]


def submit_candidates(state: AttackState[Any], rows: Tensor, parameters: Tensor, logits: Tensor) -> Tensor:
    """Verify the best misclassified candidate of each of `rows`, which may repeat. Return every candidate's margin."""
    margins = losses.margin(logits, state.labels[rows]).nan_to_num(0)  # the verifier decides on a NaN
    is_best = get_best_pair_indices(rows, margins, len(state.images)) == torch.arange(len(rows), device=rows.device)
    indices = mask_to_indices(is_best & (margins >= 0))
    state.finish(rows[indices], parameters[indices])
    return margins


def gather_candidates(values: Tensor, indices: Tensor) -> Tensor:
    """Return the entries (N, M, ...) of `values` (N, K, ...) at each image's `indices` (N, M)."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def get_admitted_rows(state: AttackState[Any], clean_margins: Tensor, best_margins: Tensor, max_gap: float) -> Tensor:
    """Return the robust rows whose remaining margin is at most `max_gap` times the search's progress.

    The progress is at least the median over the robust images. Where there is none, as on a model that returns only
    labels, the margins rank nothing and the image is admitted.
    """
    is_robust = ~state.is_successful
    progress = (best_margins - clean_margins).nan_to_num(0, 0, 0).clamp_min(0)
    gaps = -best_margins / progress.maximum(progress[is_robust].nanmedian())
    return mask_to_indices(is_robust & ((gaps <= max_gap) | (progress == 0)))


def use_full_precision_search(state: AttackState[Any]) -> None:
    state.search_model = replace(state.search_model, bf16=False)
