"""Confidence intervals and hypothesis tests."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)
SIGNIFICANCE_LEVEL = 0.05


def compute_wilson_interval(success_count: float, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the proportion `success_count / trial_count`."""
    center = success_count + Z**2 / 2
    half_width = Z * sqrt(success_count * (trial_count - success_count) / trial_count + Z**2 / 4)
    denominator = trial_count + Z**2
    lower_bound = max((center - half_width) / denominator, 0.0)
    upper_bound = min((center + half_width) / denominator, 1.0)
    return lower_bound, upper_bound


def compute_mcnemar_p_value(only_first_count: int, only_second_count: int) -> float:
    """Return McNemar's exact two-sided p-value, from the number of images on which each model alone is correct."""
    discordant_count = only_first_count + only_second_count
    if not discordant_count:
        return 1.0
    from scipy.stats import binomtest  # slow to import, and only tables need it

    return float(binomtest(only_first_count, discordant_count).pvalue)


def compute_welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's t-test, or 1 if a sample has under two values or both are constant."""
    from scipy.stats import ttest_ind_from_stats

    if min(len(first), len(second)) < 2 or stdev(first) == stdev(second) == 0:
        return 1.0
    first_statistics = (fmean(first), stdev(first), len(first))
    second_statistics = (fmean(second), stdev(second), len(second))
    return float(ttest_ind_from_stats(*first_statistics, *second_statistics, equal_var=False).pvalue)
