"""The mean of values `[repeats, samples]`, with a 95% interval over both repeats and groups."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    """`repeat_means` and `groups` count only what holds a defined value.

    `by_repeats` and `by_groups` are the half-widths that each source would give alone.
    """

    mean: float
    low: float
    high: float
    repeat_means: NDArray[np.float64]
    groups: int
    by_repeats: float = 0.0
    by_groups: float = 0.0


def estimate(values: NDArray[np.float64], groups: NDArray[Any], looks: int = 1) -> Estimate:
    """NaN is left out. `groups` numbers each sample's group from 0.

    Resampling the repeats and the groups gives the mean two variances. Both have a closed form,
    and each is widened by Student's t for the number of its units. If the values are looked at
    several times as they grow, each of the `looks` gets its share of the 5%.
    """
    values = np.atleast_2d(values)
    defined = ~np.isnan(values)
    used = defined.any(1)
    if not used.any():
        return Estimate(math.nan, math.nan, math.nan, np.empty(0), 0)
    values, defined = np.where(defined, values, 0)[used], defined[used]
    repeats, weights = len(values), defined / defined.sum(1, keepdims=True)
    repeat_means = (values * weights).sum(1)
    mean = float(repeat_means.mean())
    by_repeats, by_groups, quantile = 0.0, 0.0, 1 - 0.025 / looks
    if repeats > 1:
        by_repeats = stdtrit(repeats - 1, quantile) * math.sqrt(repeat_means.var(ddof=1) / repeats)
    count = int(np.count_nonzero(np.bincount(groups, defined.any(0))))
    if count > 1:
        pulls = ((values - repeat_means[:, None]) * weights).mean(0)
        variance, freedom = over_groups(pulls, weights.mean(0), groups)
        by_groups = stdtrit(freedom, quantile) * math.sqrt(variance)
    seen, half = values[defined], math.hypot(by_repeats, by_groups)
    low, high = mean - half, mean + half
    if looks == 1:  # Among several looks, a few values too often lie on one side by chance.
        low, high = max(low, seen.min()), min(high, seen.max())
    return Estimate(
        mean,
        min(float(low), mean),
        max(float(high), mean),
        repeat_means,
        count,
        by_repeats,
        by_groups,
    )


def over_groups(
    pulls: NDArray[np.float64], shares: NDArray[np.float64], groups: NDArray[Any]
) -> tuple[float, float]:
    """A mean's variance and degrees of freedom, from each sample's share in it and pull on it."""
    pull, share = np.bincount(groups, pulls), np.bincount(groups, shares)
    # A large group hides its own deviation, and groups of unequal size count as fewer.
    return float((pull**2 / (1 - share)).sum()), max(1.0, 1 / float((share**2).sum()) - 1)


def mean_of(values: NDArray[np.float64]) -> float:
    """The mean of what is not NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan
