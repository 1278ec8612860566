"""What a classifier provides at each level of access. `ModuleClassifier` provides every level."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from askvit.classifiers.counting import PassCounter

# Maps logits (N, classes) and per-image tensors (N, ...) to losses (N,) or (N, K).
type LossFunction = Callable[..., Tensor]


class ScoreClassifier(Protocol):
    """Black-box access: images in, logits out."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def num_classes(self) -> int: ...

    @property
    def batch_size(self) -> int:
        """The maximum number of images in one pass."""

    @property
    def eot_samples(self) -> int:
        """The number of passes that the logits are averaged over: 1 unless the model is stochastic."""

    @property
    def pass_counter(self) -> PassCounter: ...

    def to_device(self, images: Tensor) -> Tensor:
        """Return `images` as floats in [0, 1], on `device` and in `dtype`."""

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits (N, classes) of any number of `images` (N, C, H, W)."""


class GradientClassifier(ScoreClassifier, Protocol):
    """White-box access: gradients with respect to the input as well."""

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits (N, classes) of one batch, attached to the autograd graph."""

    def compute_gradient(self, images: Tensor, loss: LossFunction, *loss_arguments: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the gradient of `loss(logits, *loss_arguments)` with respect to `images`.

        A loss of shape (N,) gives a gradient (N, C, H, W). One of shape (N, K) gives (N, K, C, H, W) from a single
        forward pass. Non-finite entries are replaced by 0.
        """
