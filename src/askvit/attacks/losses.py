"""Losses that attacks maximize. Each takes logits (N, num_classes) and class indices (N,)."""

from collections.abc import Callable

import torch
from torch import Tensor

type Loss = Callable[..., Tensor]


def gather_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each image's logit (N,) of its entry in `classes`."""
    return logits.gather(1, classes[:, None])[:, 0]


def mask_label_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `logits` with each label's entry set to minus infinity."""
    return logits.scatter(1, labels[:, None], -torch.inf)


def log_odds_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log-odds (N,) against the label.

    Cross-entropy is its softplus, so both rank points identically and their gradients are parallel. The gradient of
    cross-entropy underflows to zero on a confident model, and this one does not.
    """
    return mask_label_logits(logits, labels).logsumexp(1) - gather_logits(logits, labels)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the largest incorrect logit minus the label's (N,), which is positive for a misclassified image."""
    return mask_label_logits(logits, labels).max(1).values - gather_logits(logits, labels)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the target's logit minus the label's (N,)."""
    return gather_logits(logits, targets) - gather_logits(logits, labels)


def class_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each logit minus the label's (N, num_classes), with minus infinity for the label itself."""
    return mask_label_logits(logits, labels) - gather_logits(logits, labels)[:, None]


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the difference-of-logits ratio (N,), or the margin for two classes."""
    if logits.shape[1] < 3:
        return margin(logits, labels)
    top_logits = logits.topk(3).values
    return margin(logits, labels) / (top_logits[:, 0] - top_logits[:, 2] + 1e-12)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the targeted difference-of-logits ratio (N,), or the targeted margin for fewer than four classes."""
    if logits.shape[1] < 4:
        return targeted_margin(logits, labels, targets)
    top_logits = logits.topk(4).values
    spread = top_logits[:, 0] - (top_logits[:, 2] + top_logits[:, 3]) / 2 + 1e-12
    return targeted_margin(logits, labels, targets) / spread


LOSSES: dict[str, Loss] = {"ce": log_odds_loss, "margin": margin, "dlr": dlr}
