"""Confidence bounds on vote probabilities that hold at any stopping time.

Votes are analyzed at sample counts that are fixed in advance, and each analysis spends a part of alpha on an exact
Clopper-Pearson bound. By the union bound, all of an image's bounds hold together with probability 1 - alpha. So any
rule may decide when to stop, and one bound serves every radius.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import bdtrc, betaincinv, ndtri
from torch import Tensor

FIRST_SAMPLE_COUNT = 32
SAMPLE_GROWTH_FACTOR = 1.5  # at most, between two analyses
FINAL_ALPHA_FRACTION = 0.5  # the last analysis decides the images nearest to a radius, so it gets the largest part
FUTILITY_LEVEL = 0.02  # it affects how many certificates are missed, and not whether they are true


@dataclass(frozen=True)
class Analysis:
    sample_count: int  # the votes for an image so far
    alpha: float

    def compute_radius(self, label_votes: Tensor, sigma: float) -> Tensor:
        """Return the L2 radii (N,) that `label_votes` (N,) prove, or 0 where they prove no majority for the label."""
        lower_bounds = _compute_lower_bound(label_votes.numpy(), self.sample_count, self.alpha)
        return torch.from_numpy(sigma * ndtri(lower_bounds)).clamp_min(0)

    def is_majority_significant(self, votes: Tensor) -> Tensor:
        """Return (N,) whether a two-sided binomial test separates the top two classes of `votes` (N, num_classes)."""
        top_votes, runner_up_votes = votes.topk(2).values.T.numpy()
        p_values = 2 * bdtrc(top_votes - 1, top_votes + runner_up_votes, 0.5)
        return torch.from_numpy(p_values <= self.alpha)


def plan_analyses(max_sample_count: int, alpha: float, early_stop: bool = True) -> list[Analysis]:
    """Return analyses at geometrically growing sample counts, whose alphas sum to `alpha`."""
    if not early_stop or max_sample_count <= FIRST_SAMPLE_COUNT:
        return [Analysis(max_sample_count, alpha)]
    interim_count = math.ceil(math.log(max_sample_count / FIRST_SAMPLE_COUNT, SAMPLE_GROWTH_FACTOR))
    sample_counts = np.geomspace(FIRST_SAMPLE_COUNT, max_sample_count, interim_count, endpoint=False)
    interim_alpha = alpha * (1 - FINAL_ALPHA_FRACTION) / interim_count
    interim_analyses = [Analysis(round(sample_count), interim_alpha) for sample_count in sample_counts]
    return [*interim_analyses, Analysis(max_sample_count, alpha * FINAL_ALPHA_FRACTION)]


def estimate_attainable_radius(label_votes: Tensor, sample_count: int, final: Analysis, sigma: float) -> Tensor:
    """Return the radii (N,) that the `final` analysis would prove if the vote frequency rose to its upper bound."""
    upper_bounds = 1 - _compute_lower_bound(sample_count - label_votes.numpy(), sample_count, FUTILITY_LEVEL)
    return final.compute_radius(torch.from_numpy(upper_bounds * final.sample_count), sigma)


def _compute_lower_bound(success_counts: np.ndarray, trial_count: int, alpha: float) -> np.ndarray:
    """Return the one-sided Clopper-Pearson bounds on the success probabilities."""
    bounds = betaincinv(success_counts, trial_count - success_counts + 1, alpha)
    return np.where(success_counts > 0, bounds, 0)
