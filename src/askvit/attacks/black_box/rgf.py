"""RGF and P-RGF (Cheng, Dong, Pang, Su and Zhu, 2019): ascent along a gradient that is estimated from scores."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.attacks import losses
from askvit.attacks.base import Access, Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import ActiveSet, AttackState, get_shard_size
from askvit.threat_models.lp import L2, Linf, broadcast_per_sample, compute_norm, normalize_per_sample

# In multiples of eps, as in the original's settings for ImageNet.
LINF_STEP_SIZE = 0.1
L2_STEP_SIZE = 0.12
NORM_PROBE_COUNT = 10
SIGMA_GROWTH_FACTOR = 5
MAX_SIGMA_FACTOR = SIGMA_GROWTH_FACTOR**4
SUBSPACE_DOWNSCALE_FACTOR = 6


def compute_optimal_lambda(cosine: Tensor, probe_count: int, dimension: int, subspace: int | None = None) -> Tensor:
    """Return the optimal weight of a prior that has this `cosine` with the true gradient.

    `subspace` is the dimension of the subspace from which the probes are sampled, if any. `q` and `d` are the paper's.
    """
    alpha_squared = cosine.cpu().double().square()  # not every device has float64
    q = probe_count
    d = subspace or dimension
    normalizer = d + 2 * q - 2
    if subspace is None:
        lower_bound = 1 / normalizer
        upper_bound = (2 * q - 1) / normalizer
        numerator = (1 - alpha_squared) * (alpha_squared * normalizer - 1)
        denominator = 2 * alpha_squared * d * q - alpha_squared**2 * d * normalizer - 1
    else:
        energy = min(3.5 * d / dimension, 1)  # the fraction of the gradient that the paper assumes in the subspace
        lower_bound = energy / normalizer
        upper_bound = energy * (2 * q - 1) / d
        numerator = energy * (energy - alpha_squared * normalizer)
        denominator = energy**2 + alpha_squared**2 * d**2 - 2 * energy * alpha_squared * (q + d * q - 1)
    weight = (numerator / denominator).clamp(0, 1)
    return weight.where(alpha_squared > lower_bound, 0).where(alpha_squared < upper_bound, 1).to(cosine)


@register_attack
@dataclass(frozen=True, kw_only=True)
class RGF(Attack):
    """Random gradient-free estimation along directions with a root mean square of 1. Probes are not clipped."""

    queries: int = 10_000
    probes: int = 50
    sigma: float = 1e-4
    step_size: float | None = None  # in pixel units
    subspace: bool = False  # sample the directions at a lower resolution than the image's
    required_access = Access.SCORES
    supported_threat_models = (Linf, L2)
    supports_targets = True
    full_precision = True

    def run(self, state: AttackState) -> None:
        threat = state.threat
        relative_step_size = L2_STEP_SIZE if isinstance(threat, L2) else LINF_STEP_SIZE
        step_size = self.step_size or relative_step_size * threat.eps
        active = state.start()
        active.x = active.clean
        active.sigma = active.clean.new_full((len(active),), self.sigma)
        for step_index in itertools.count():
            logits = state.query(active.rows, active.x)
            active.loss = state.orient_loss(losses.log_odds_loss)(logits, active.goal)
            state.remove_verified(active, active.x, state.succeeds(logits, active.goal))
            is_exhausted = state.queries[active.rows] + self._get_max_queries(step_index) + 1 > self.queries
            state.finish(active.rows[is_exhausted], active.x[is_exhausted])
            active.remove(is_exhausted)
            if not active:
                return
            gradient = self._estimate_gradient(state, active, step_index).nan_to_num_(0, 0, 0)

            # Input quantization causes a zero estimate, which a larger sigma overcomes.
            is_zero = compute_norm(gradient, torch.inf) == 0
            increased_sigma = (active.sigma * SIGMA_GROWTH_FACTOR).clamp_max(self.sigma * MAX_SIGMA_FACTOR)
            active.sigma = increased_sigma.where(is_zero, active.sigma)
            active.x = threat.step(active.x, gradient, step_size, active.clean)

    def _get_max_queries(self, step_index: int) -> int:
        return self.probes

    def _estimate_gradient(self, state: AttackState, active: ActiveSet, step_index: int) -> Tensor:
        gradient = torch.zeros_like(active.x)
        for probe_count in _split_probe_count(active, self.probes):
            directions = self._sample_directions(state, active, probe_count)
            slopes = _estimate_slopes(state, active, directions)
            gradient += (slopes[:, None] @ directions.flatten(2)).view_as(directions[:, 0])
        return gradient

    def _get_noise_shape(self, active: ActiveSet) -> tuple[int, int, int]:
        channel_count, height, width = active.x.shape[1:]
        factor = SUBSPACE_DOWNSCALE_FACTOR if self.subspace else 1
        return channel_count, math.ceil(height / factor), math.ceil(width / factor)

    def _sample_directions(self, state: AttackState, active: ActiveSet, probe_count: int) -> Tensor:
        """Return directions (N, probe_count, C, H, W)."""
        noise = _sample_gaussian(state, len(active) * probe_count, *self._get_noise_shape(active))
        if self.subspace:
            noise = F.interpolate(noise, active.x.shape[2:])
        return _normalize_rms(noise.unflatten(0, (len(active), probe_count)))


@register_attack
@dataclass(frozen=True, kw_only=True)
class PRGF(RGF):
    """RGF with probes biased toward a surrogate's gradient, according to its estimated cosine with the true one."""

    required_access = Access.SURROGATE

    def _get_max_queries(self, step_index: int) -> int:
        return self.probes + 1 + NORM_PROBE_COUNT * _is_norm_estimate_due(step_index)

    def _estimate_gradient(self, state: AttackState, active: ActiveSet, step_index: int) -> Tensor:
        assert state.surrogate is not None
        dimension = active.x[0].numel()
        loss = state.orient_loss(losses.log_odds_loss)
        _, surrogate_gradient = state.surrogate.compute_gradient(active.x, loss, active.goal)
        prior = _normalize_rms(normalize_per_sample(surrogate_gradient))
        if _is_norm_estimate_due(step_index):
            active.squared_norm = _estimate_squared_norm(state, active)
        prior_slope = _estimate_slopes(state, active, prior[:, None])[:, 0]
        cosine = (prior_slope / (dimension * active.squared_norm).sqrt()).nan_to_num(0)
        active.prior = prior.where(broadcast_per_sample(cosine >= 0), -prior)
        subspace = math.prod(self._get_noise_shape(active)) if self.subspace else None
        active.prior_weight = compute_optimal_lambda(cosine, self.probes, dimension, subspace)
        gradient = active.prior.clone()
        needs_probes = active.prior_weight < 1
        if needs_probes.any():
            gradient[needs_probes] = super()._estimate_gradient(state, active.select(needs_probes), step_index)
        return gradient

    def _sample_directions(self, state: AttackState, active: ActiveSet, probe_count: int) -> Tensor:
        noise = super()._sample_directions(state, active, probe_count)
        prior = active.prior[:, None]
        prior_weight = broadcast_per_sample(active.prior_weight)[:, None]
        prior_component = (noise.flatten(2) @ prior.flatten(2).mT / prior[0].numel())[..., None, None]
        orthogonal_noise = _normalize_rms(noise.addcmul_(prior_component, prior, value=-1))
        return orthogonal_noise.mul_((1 - prior_weight).sqrt()).add_(prior_weight.sqrt() * prior)


def _is_norm_estimate_due(step_index: int) -> bool:
    return step_index == 3 or step_index % 10 == 0


def _split_probe_count(active: ActiveSet, probe_count: int) -> list[int]:
    """Split `probe_count` into chunks that fill a shard, so that batches stay full when few images remain."""
    max_chunk_size = max(get_shard_size(active.x.shape[1:], active.x.device) // len(active), 1)
    chunk_count = math.ceil(probe_count / max_chunk_size)
    return [len(chunk) for chunk in torch.arange(probe_count).tensor_split(chunk_count)]


def _sample_gaussian(state: AttackState, *shape: int) -> Tensor:
    return state.images.new_empty(shape).normal_(generator=state.generator)


def _normalize_rms(directions: Tensor) -> Tensor:
    """Scale each of `directions` (..., C, H, W) in place to a root mean square of 1."""
    scale = directions.shape[-3:].numel() ** 0.5 / compute_norm(directions).clamp_min(1e-12)
    return directions.mul_(scale[..., None, None, None])


def _estimate_slopes(state: AttackState, active: ActiveSet, directions: Tensor) -> Tensor:
    """Return the forward differences (N, K) of the loss along `directions` (N, K, C, H, W)."""
    probe_count = directions.shape[1]
    probes = torch.addcmul(active.x[:, None], broadcast_per_sample(active.sigma)[:, None], directions).flatten(0, 1)
    logits = state.query(active.rows.repeat_interleave(probe_count), probes)
    probe_losses = state.orient_loss(losses.log_odds_loss)(logits, active.goal.repeat_interleave(probe_count))
    return (probe_losses.view(-1, probe_count) - active.loss[:, None]) / active.sigma[:, None]


def _estimate_squared_norm(state: AttackState, active: ActiveSet) -> Tensor:
    """Return an estimate (N,) of the squared L2 norm of the true gradient."""
    slopes = []
    for probe_count in _split_probe_count(active, NORM_PROBE_COUNT):
        noise = _sample_gaussian(state, len(active), probe_count, *active.x.shape[1:])
        slopes.append(_estimate_slopes(state, active, _normalize_rms(noise)))
    return torch.cat(slopes, 1).square().mean(1)
