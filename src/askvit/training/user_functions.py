"""The user's own `loss` and `transform`: how they are loaded, called, and recognized when a run resumes.

A function is recognized by its outputs on fixed inputs. Its source would miss a changed closure, global or helper.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from askvit.classifiers.module import ModuleClassifier
from askvit.errors import InputError, format_option, get_first_line
from askvit.runtime.plugins import import_plugin, is_plugin
from askvit.runtime.rng import fork_all_rngs, make_generator
from askvit.threat_models.user_function import get_function_name

logger = logging.getLogger(__name__)

type Fingerprint = list[float]

PROBE_SEED_COUNT = 32  # so that a rarely taken random branch is probed too
FINGERPRINT_TOLERANCE = 1e-4
# Noise and color jitter leave [0, 1] slightly, and are clipped. Pixels in another unit leave it by more, on average.
MAX_MEAN_CLIPPING = 0.1


@dataclass(frozen=True)
class UserFunction:
    name: str  # as in run.json
    function: Callable[..., Any]
    option_name: ClassVar[str]

    @classmethod
    def load(cls, source: Any) -> Self | None:
        """Return the function that `source` is, or names as `file.py:function`. None stays None.

        Raises:
            InputError: If `source` is neither.
        """
        if source is None:
            return None
        if callable(source):
            name = get_function_name(source)
            function = source
        elif is_plugin(name := str(source)):
            function = import_plugin(name)
        else:
            raise InputError(f"{format_option(cls.option_name, name)} must be a function or file.py:function.")
        if isinstance(function, type):
            function = cls(name, function).call_function()
        return cls(name, function)

    def call_function(self, *arguments: Tensor, **keywords: Tensor) -> Any:
        try:
            return self.function(*arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self.make_error(f"fails with {type(error).__name__}: {get_first_line(error)}") from error

    def make_error(self, problem: str) -> InputError:
        return InputError(f"{format_option(self.option_name, self.name)} {problem.rstrip('.')}.")


class UserLoss(UserFunction):
    """`function(logits, labels)`, optionally with a parameter `clean_logits`. It returns a mean, or (N,) losses."""

    option_name = "loss"

    @cached_property
    def takes_clean_logits(self) -> bool:
        try:
            return "clean_logits" in inspect.signature(getattr(self.function, "forward", self.function)).parameters
        except ValueError:  # a built-in function has no signature
            return False

    def compute_sum(self, logits: Tensor, labels: Tensor, clean_logits: Tensor | None) -> Tensor:
        """Return the loss summed over the batch of `logits` (N, num_classes)."""
        keywords = {}
        if self.takes_clean_logits and clean_logits is not None:
            keywords["clean_logits"] = clean_logits
        losses = self.call_function(logits, labels, **keywords)
        if not isinstance(losses, Tensor) or losses.numel() not in (1, len(logits)):
            raise self.make_error(f"must return a scalar tensor or one loss for each image, got {_describe(losses)}")
        if logits.requires_grad and not losses.requires_grad:
            raise self.make_error("returns a tensor without a gradient. Do not detach the logits")
        return losses.mean() * len(logits)


class UserTransform(UserFunction):
    """`function(images)`, which maps pixels (N, C, H, W) in [0, 1] to pixels of the same shape."""

    option_name = "transform"

    def transform_images(self, images: Tensor) -> Tensor:
        # torchvision's transforms sample one set of parameters for all images of a call.
        if type(self.function).__module__.startswith("torchvision."):
            return torch.stack([self._transform_tensor(image) for image in images])
        return self._transform_tensor(images)

    def _transform_tensor(self, pixels: Tensor) -> Tensor:
        output = self.call_function(pixels.clone())  # it may work in place
        if not isinstance(output, Tensor) or output.shape != pixels.shape or not output.is_floating_point():
            raise self.make_error(f"must return a float tensor of shape {tuple(pixels.shape)}, got {_describe(output)}")
        return output.detach().to(pixels)


@dataclass(frozen=True)
class UserFunctions:
    loss: UserLoss | None = None
    transform: UserTransform | None = None

    def get_names(self) -> dict[str, str]:
        return {function.option_name: function.name for function in (self.loss, self.transform) if function}

    def compute_fingerprints(
        self, classifier: ModuleClassifier, images: Tensor, has_soft_labels: bool
    ) -> dict[str, Fingerprint]:
        """Return the fingerprint of each function that is repeatable, by option name. `images` are (N, C, H, W).

        Raises:
            InputError: If a function fails or returns an invalid value.
        """
        probes: dict[str, Callable[[], list[Tensor]]] = {}
        if loss := self.loss:
            probes["loss"] = lambda: _probe_loss(loss, classifier, has_soft_labels)
        if transform := self.transform:
            probes["transform"] = lambda: _probe_transform(transform, images)
        fingerprints = {}
        for option_name, probe in probes.items():
            fingerprint = _compute_fingerprint(probe, classifier.device)
            if _is_same_fingerprint(_compute_fingerprint(probe, classifier.device), fingerprint):
                fingerprints[option_name] = fingerprint
            else:
                logger.warning(
                    "%s has a state or a random generator of its own. A resumed run cannot repeat it exactly or detect "
                    "a change to it. Sample from the global generator of torch, NumPy or random instead.",
                    format_option(option_name),
                )
        return fingerprints


def verify_fingerprints(actual: dict[str, Fingerprint], expected: dict[str, Fingerprint], run_name: str) -> None:
    """Raise InputError if a function no longer has the fingerprint that the checkpoint of `run_name` stored."""
    for option_name, fingerprint in expected.items():
        if option_name not in actual or not _is_same_fingerprint(actual[option_name], fingerprint):
            raise InputError(
                f"{format_option(option_name)} is not the function that {run_name} started with: its outputs on probe "
                f"inputs differ. Restore that function to resume, or choose another {format_option('out')}."
            )


def _compute_fingerprint(probe: Callable[[], list[Tensor]], device: torch.device) -> Fingerprint:
    """Return a fixed random projection of each output of `probe`, under each of several seeds."""
    fingerprint = []
    for seed in range(PROBE_SEED_COUNT):
        with fork_all_rngs(seed, device):
            for output in probe():
                direction = torch.randn(output.shape, generator=make_generator(seed), dtype=torch.float64)
                fingerprint.append(float((output.detach().cpu() * direction).sum() / direction.norm()))
    return fingerprint


def _is_same_fingerprint(actual: Fingerprint, expected: Fingerprint) -> bool:
    tolerance = FINGERPRINT_TOLERANCE * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).mean()
    return bool(np.allclose(actual, expected, rtol=FINGERPRINT_TOLERANCE, atol=tolerance, equal_nan=True))


@torch.enable_grad()
def _probe_loss(loss: UserLoss, classifier: ModuleClassifier, has_soft_labels: bool) -> list[Tensor]:
    """Return the loss of random logits, and its gradient."""
    all_logits = (3 * torch.randn(2, 8, classifier.num_classes)).to(classifier.device, classifier.dtype)
    labels = torch.randint(classifier.num_classes, (8,))
    if has_soft_labels:
        labels = torch.randn(8, classifier.num_classes).softmax(1).to(classifier.dtype)
    logits, clean_logits = all_logits.requires_grad_().clone().unbind()
    total = loss.compute_sum(logits, labels.to(classifier.device), clean_logits)
    (gradient,) = torch.autograd.grad(total, all_logits, materialize_grads=True)
    return [total, gradient]


def _probe_transform(transform: UserTransform, images: Tensor) -> list[Tensor]:
    output = transform.transform_images(images)
    if not (output - output.clamp(0, 1)).abs().mean() <= MAX_MEAN_CLIPPING:
        raise transform.make_error(
            f"must return pixels in [0, 1], got min={float(output.min()):.3g}, max={float(output.max()):.3g}. The "
            "model normalizes its input itself, so remove any normalization, or else clamp the result"
        )
    return [output]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
