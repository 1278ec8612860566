"""L1 and L0: the threat models whose strongest perturbations change few values, each as far as [0, 1] allows."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from askvit.errors import InputError, format_option
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.lp import IMAGE_DIMS, LpThreatModel
from askvit.threat_models.registry import register_threat_model

BISECTION_STEPS = 20
# The image sizes at which the literature has a conventional eps.
CIFAR_PIXEL_COUNT = 32 * 32
IMAGENET_PIXEL_COUNT = 224 * 224
IMAGENET_L1_EPS = 255
IMAGENET_L0_EPS = 200


class SparseThreatModel(LpThreatModel):
    """Its steps are taken toward `maximize_linear`, since the ascent direction alone would leave [0, 1] at once."""

    dual_order = torch.inf

    @abstractmethod
    def maximize_linear(self, gradient: Tensor, clean: Tensor) -> Tensor:
        """Return the feasible images (N, C, H, W) that have the largest inner product with `gradient`."""

    def get_ascent_direction(self, gradient: Tensor) -> Tensor:
        """Return the sign of the largest absolute entry of `gradient`, and 0 for all others."""
        values = gradient.flatten(1)
        indices = values.abs().argmax(1, keepdim=True)
        return torch.zeros_like(values).scatter_(1, indices, values.gather(1, indices).sign_()).view(gradient.shape)


@register_threat_model
class L1(SparseThreatModel):
    norm = "l1"
    order = 1
    default_eps = 12.0
    description = "the changes to all pixel values of an image may add up to that much, on a scale of 0 to 1"

    @classmethod
    def get_default_settings(cls, shape: Shape) -> dict[str, Any]:
        return {"eps": _interpolate_eps(math.prod(shape) / 3, cls.default_eps, IMAGENET_L1_EPS)}

    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        """Shrink all changes by one threshold and clip them to [0, 1], which is the Euclidean projection."""
        delta = x - clean
        magnitudes = delta.abs()
        max_changes = x.clamp(0, 1).sub_(clean).abs_()
        zero = x.new_zeros(())
        changes = self._spend_eps(lambda threshold: (magnitudes - threshold).clamp_(zero, max_changes), magnitudes)
        return changes.copysign_(delta).add_(clean).clamp_(0, 1)

    def maximize_linear(self, gradient: Tensor, clean: Tensor) -> Tensor:
        """Move the values to 0 or 1, by descending absolute gradient, until `eps` is spent."""
        max_changes = _get_corners(gradient, clean).sub_(clean).abs_()
        magnitudes = gradient.abs().mul_(max_changes.sign())
        changes = self._spend_eps(lambda threshold: (magnitudes - threshold).gt_(0).mul_(max_changes), magnitudes)
        return changes.copysign_(gradient).add_(clean).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        """Return a Frank-Wolfe step: the fraction `size / eps` of the way from `x` to `maximize_linear`.

        If `x` is beyond `eps`, as it is while a relaxed eps decays, the perturbation is then scaled down.
        """
        weight = (x.new_ones(()) * size / self.eps).clamp_max(1)
        delta = x.lerp(self.maximize_linear(gradient, clean), weight).sub_(clean)
        changes = delta.abs()
        scale = self._get_usable_eps(changes) / changes.sum(IMAGE_DIMS, keepdim=True)
        return delta.mul_(scale.nan_to_num_(0).clamp_(0, 1)).add_(clean).clamp_(0, 1)

    def _get_usable_eps(self, changes: Tensor) -> Tensor:
        """Return `eps` (N, 1, 1, 1) minus what rounding can add to the norm of the non-negative `changes`."""
        return self.eps - changes.sign().sum(IMAGE_DIMS, keepdim=True) * (torch.finfo(changes.dtype).eps / 4)

    def _spend_eps(self, compute_changes: Callable[[Tensor], Tensor], magnitudes: Tensor) -> Tensor:
        """Return `compute_changes(threshold)` (N, C, H, W) for each image's lowest threshold that is within `eps`.

        The changes are non-negative and decrease to 0 as the threshold rises to the maximum of `magnitudes`. Bisection
        needs no sorting, and interpolating between the ends of its last interval spends `eps` even if values are tied.
        """
        upper = magnitudes.amax(IMAGE_DIMS, keepdim=True)
        lower = torch.zeros_like(upper)
        for _ in range(BISECTION_STEPS):
            middle = lower.lerp(upper, 0.5)
            exceeds_eps = compute_changes(middle).sum(IMAGE_DIMS, keepdim=True) > self.eps
            lower = middle.where(exceeds_eps, lower)
            upper = upper.where(exceeds_eps, middle)
        large_changes = compute_changes(lower)
        small_changes = compute_changes(upper)
        small_norm = small_changes.sum(IMAGE_DIMS, keepdim=True)
        large_norm = large_changes.sum(IMAGE_DIMS, keepdim=True)
        weight = (self._get_usable_eps(large_changes) - small_norm) / (large_norm - small_norm)
        return small_changes.lerp_(large_changes, weight.nan_to_num_(0).clamp_(0, 1))


@register_threat_model
class L0(SparseThreatModel):
    """`eps` counts pixels: all channels of a pixel together count once. A fractional `eps` is rounded down."""

    norm = "l0"
    order = 0
    default_eps = 20.0
    description = "that many pixels of an image may change, each to any color"

    @classmethod
    def get_default_settings(cls, shape: Shape) -> dict[str, Any]:
        return {"eps": _interpolate_eps(math.prod(shape[1:]), cls.default_eps, IMAGENET_L0_EPS)}

    def __str__(self) -> str:
        return f"L0 {self.eps:g} {'pixel' if self.eps == 1 else 'pixels'}"

    def validate(self, shape: Shape) -> None:
        if self.eps % 1:
            raise InputError(f"L0 counts pixels, so {format_option('eps')} must be an integer, got {self.eps:g}.")

    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        return get_changed_pixels(parameters, clean).sum(IMAGE_DIMS, dtype=clean.dtype)

    def select_pixels(self, scores: Tensor, max_count: float | Tensor = math.inf) -> Tensor:
        """Return the mask (N, 1, H, W) of each image's `eps` highest `scores` (N, 1, H, W), or of `max_count`."""
        flat_scores = scores.flatten(1)
        indices = flat_scores.topk(min(int(self.eps), flat_scores.shape[1])).indices
        is_selected = torch.ones_like(indices).cumsum(1) <= max_count
        return torch.zeros_like(flat_scores, dtype=torch.bool).scatter_(1, indices, is_selected).view(scores.shape)

    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        """Keep the pixels whose clipped change reduces the Euclidean distance to `x` the most."""
        clipped = x.clamp(0, 1)
        reductions = ((clipped - clean) * (2 * x - clipped - clean)).sum(1, keepdim=True)
        return clipped.where(self.select_pixels(reductions), clean)

    def maximize_linear(self, gradient: Tensor, clean: Tensor) -> Tensor:
        return self.step(clean, gradient, self.eps, clean)

    def step(self, x: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        """Return the linear maximum among the images that replace at most `size` (rounded up) of the pixels of `x`."""
        corners = _get_corners(gradient, clean)
        gains = (corners - clean).mul_(gradient).sum(1, keepdim=True)
        is_changed = get_changed_pixels(x, clean)
        is_kept = is_changed & self.select_pixels(gains.where(is_changed, -1), self.eps - size)
        return corners.where(self.select_pixels(gains.masked_fill(is_kept, torch.inf)), clean)

    def sample_perturbation(self, like: Tensor, generator: torch.Generator) -> Tensor:
        noise = like.new_empty(like.shape).uniform_(-1, 1, generator=generator)
        scores = like.new_empty(like[:, :1].shape).uniform_(generator=generator)
        return noise.mul_(self.select_pixels(scores))

    def quantize_perturbation(self, levels: Tensor) -> Tensor:
        return levels.round()


def get_changed_pixels(x: Tensor, clean: Tensor) -> Tensor:
    """Return the mask (N, 1, ...) of the pixels at which `x` (N, C, ...) differs from `clean` in any channel."""
    return (x - clean).abs_().sum(1, keepdim=True) != 0


def _get_corners(gradient: Tensor, clean: Tensor) -> Tensor:
    """Return 1 where `gradient` is positive, 0 where it is negative, and `clean` where it is zero."""
    return gradient.sign().add_(clean).clamp_(0, 1)


def _interpolate_eps(pixel_count: float, cifar_eps: float, imagenet_eps: float) -> float:
    """Return the power law through the two conventional budgets at `pixel_count`, as a positive integer."""
    exponent = math.log(imagenet_eps / cifar_eps, IMAGENET_PIXEL_COUNT / CIFAR_PIXEL_COUNT)
    return float(max(round(cifar_eps * (pixel_count / CIFAR_PIXEL_COUNT) ** exponent), 1))
