"""Lp balls: the geometry that depends on the norm."""

from typing import ClassVar

import torch
from torch import Tensor

from askvit.threat_models.base import GradientThreatModel
from askvit.threat_models.registry import register_threat_model

IMAGE_DIMS = (-3, -2, -1)
L2_PROJECTION_ITERATIONS = 2


def broadcast_per_sample(values: Tensor) -> Tensor:
    """Reshape `values` (N,) to (N, 1, 1, 1)."""
    return values.view(-1, 1, 1, 1)


def compute_norm(x: Tensor, order: float = 2) -> Tensor:
    """Return the norm of each image in `x` (..., C, H, W)."""
    # On a CPU, the two special cases are several times faster than vector_norm.
    if order == torch.inf:
        return x.abs().amax(IMAGE_DIMS)
    if order == 1:
        return x.abs().sum(IMAGE_DIMS)
    return torch.linalg.vector_norm(x, order, dim=IMAGE_DIMS)


def normalize_per_sample(x: Tensor, order: float = 2) -> Tensor:
    """Scale each image in `x` (N, C, H, W) to norm 1. An image of zeros is unchanged."""
    max_magnitudes = compute_norm(x, torch.inf).clamp_min(torch.finfo(x.dtype).tiny)
    x = x / broadcast_per_sample(max_magnitudes)  # prevents underflow in the norm of a tiny gradient
    return x.div_(broadcast_per_sample(compute_norm(x, order).clamp_min(1e-12)))


class LpThreatModel(GradientThreatModel):
    """The images in [0, 1] within distance `eps` of the clean image. The parameters are the perturbed images.

    A subclass sets the class attributes, and implements `get_ascent_direction` and `project`.

    Attributes:
        order: The p of the norm.
        dual_order: The q for which 1/p + 1/q = 1.
    """

    is_norm = True
    order: ClassVar[float]
    dual_order: ClassVar[float]

    def sample_parameters(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return self.project(clean + self.sample_perturbation(clean, generator), clean)

    def render_images(self, parameters: Tensor, clean: Tensor) -> Tensor:
        return parameters

    def compute_distance(self, parameters: Tensor, clean: Tensor) -> Tensor:
        return compute_norm(parameters - clean, self.order)

    def get_ascent_magnitudes(self, gradient: Tensor) -> Tensor:
        """Return the absolute values of the ascent direction."""
        return self.get_ascent_direction(gradient).abs_()

    def sample_perturbation(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Return a random perturbation with the shape of `like` and a norm of at most `eps`."""
        radii = like.new_empty(len(like)).uniform_(0, self.eps, generator=generator)
        noise = like.new_empty(like.shape).normal_(generator=generator)
        return normalize_per_sample(noise, self.order).mul_(broadcast_per_sample(radii))

    def quantize_perturbation(self, levels: Tensor) -> Tensor:
        """Round a feasible perturbation, given in units of 1/255, to integers that are still feasible.

        It is rounded toward zero, then away from zero for the largest remainders while the norm is within `eps`.
        """
        magnitudes = levels.abs().flatten(1).cpu().double()  # not every device has float64
        truncated = (magnitudes + 1e-3).floor()
        remainders, indices = (magnitudes - truncated).sort(descending=True)
        powers = truncated**self.order
        added_powers = ((truncated + 1) ** self.order - powers).gather(1, indices).cumsum(1)
        total_powers = added_powers + powers.sum(1, keepdim=True)
        is_rounded_up = (total_powers <= (255 * self.eps) ** self.order) & (remainders > 1e-3)
        rounded = truncated.scatter_add(1, indices, is_rounded_up.double())
        return rounded.view(levels.shape).to(levels) * levels.sign()


@register_threat_model
class Linf(LpThreatModel):
    norm = "linf"
    order = torch.inf
    dual_order = 1
    default_eps = 8 / 255
    description = "every pixel value may change by up to that much, on a scale of 0 to 1"

    def __str__(self) -> str:
        fraction = f"{self.eps * 255:.4g}/255"
        if "." in fraction:
            return f"Linf {self.eps:.4g} ({fraction})"
        return f"Linf {fraction}"

    def get_ascent_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        return (x - clean).clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1)

    def sample_perturbation(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return like.new_empty(like.shape).uniform_(-self.eps, self.eps, generator=generator)

    def quantize_perturbation(self, levels: Tensor) -> Tensor:
        max_level = int(self.eps * 255 + 1e-6)
        return levels.round().clamp_(-max_level, max_level)


@register_threat_model
class L2(LpThreatModel):
    norm = "l2"
    order = 2
    dual_order = 2
    default_eps = 0.5
    description = "the whole change to an image may have that Euclidean length, with pixels on a scale of 0 to 1"

    def get_ascent_direction(self, gradient: Tensor) -> Tensor:
        return normalize_per_sample(gradient)

    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        """Approximate the projection onto the intersection of the ball and [0, 1].

        Clipping after rescaling leaves part of `eps` unused, so each iteration scales the unclipped pixels up again.
        Every iterate is feasible.
        """
        delta = x - clean
        min_delta = -clean
        max_delta = 1 - clean
        scale = (self.eps / compute_norm(delta).clamp_min(1e-12)).clamp_max(1)
        for _ in range(L2_PROJECTION_ITERATIONS):
            scaled = delta * broadcast_per_sample(scale)
            clipped = scaled.clamp(min_delta, max_delta)
            unclipped_energy = compute_norm(delta * (scaled == clipped)).square().clamp_min(1e-24)
            unused_energy = (self.eps**2 - compute_norm(clipped).square()).clamp_min(0)
            scale = (scale.square() + unused_energy / unclipped_energy).sqrt().clamp_max(1)
        return delta.mul_(broadcast_per_sample(scale)).add_(clean).clamp_(0, 1)
