"""Whether two explainers differ under a measure: paired by sample, and tested over groups."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, stdtr

from salcheck.stats.intervals import over_groups
from salcheck.values import Values

# Two ways to the same map differ by rounding, and that can be one-sided.
ROUNDING = 1e-5


def paired(first: Values, second: Values) -> Values:
    return np.where(np.isclose(first, second, rtol=ROUNDING, atol=0), 0, first - second)


def p_value(gaps: Values, groups: NDArray[Any]) -> float:
    """Two-sided, for a mean gap of 0. NaN with fewer than two groups.

    It is Student's t. Where the groups' gaps differ only in sign, as hits and misses do, t would
    be too bold, and the sign test is exact.
    """
    defined = ~np.isnan(gaps)
    gaps, groups = gaps[defined], groups[defined]
    if len(np.unique(groups)) < 2:
        return math.nan
    sums = np.bincount(groups, gaps)
    sums = sums[sums != 0]
    if np.allclose(np.abs(sums), np.abs(sums[:1]), rtol=1e-9, atol=0):
        fewer = min((sums > 0).sum(), (sums < 0).sum())
        return min(1.0, 2 * float(bdtr(fewer, len(sums), 0.5)))
    shares = np.full(len(gaps), 1 / len(gaps))
    variance, freedom = over_groups((gaps - gaps.mean()) * shares, shares, groups)
    return 2 * float(stdtr(freedom, -abs(gaps.mean()) / math.sqrt(max(variance, 1e-300))))


def holm(p: Values) -> Values:
    """Holm's correction. NaN stays, and does not count as a test."""
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    adjusted = np.full(len(p), math.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
