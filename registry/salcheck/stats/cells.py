"""From one cell's pairs to its row of the summary."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.stats.intervals import estimate
from salcheck.stats.scales import Change, Levels
from salcheck.stats.verdicts import Evidence, verdict_of
from salcheck.values import LOOKS, Values


def cell(
    pairs: Values,
    groups: NDArray[Any],
    levels: Levels,
    control: Values | None,
    change: Change,
    threshold: float,
    is_auto: bool = False,
) -> dict[str, Any]:
    """The summary's columns for pairs `[repeats, samples]`."""
    found = estimate(pairs, groups, len(LOOKS) if is_auto else 1)
    evidence, means = (
        Evidence(pairs, found, levels, change, threshold, groups if is_auto else None),
        found.repeat_means,
    )
    p05, median, p95 = np.quantile(means, (0.05, 0.5, 0.95)) if len(means) else [math.nan] * 3
    low, high = evidence.retained_interval
    return {
        "mean": found.mean,
        "median": float(median),
        "p05": float(p05),
        "p95": float(p95),
        "ci_low": found.low,
        "ci_high": found.high,
        "pairs": pairs.size,
        "undefined": int(np.isnan(pairs).sum()),
        "repeats": len(pairs),
        "undefined_repeats": len(pairs) - len(means),
        "groups": found.groups,
        "rerun": levels.rerun,
        "resampled": levels.resampled,
        "chance": levels.chance,
        "retained": levels.retained(found.mean),
        "retained_low": low,
        "retained_high": high,
        "model_retained": change.model_retained,
        **verdict_of(evidence)._asdict(),
        **_beside_control(pairs, control, groups, levels.direction),
    }


def _beside_control(
    pairs: Values, control: Values | None, groups: NDArray[Any], direction: int
) -> dict[str, Any]:
    if control is None or np.isnan(control).all():
        return {"control": math.nan, "versus_control": None}
    gap = estimate((pairs - control) * direction, groups)
    side = "above" if gap.low > 0 else "below" if gap.high < 0 else "level"
    return {
        "control": float(np.nanmean(control)),
        "versus_control": None if math.isnan(gap.mean) else side,
    }
