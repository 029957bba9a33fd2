"""From one cell's pairs to its figures and its verdict."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.stats.intervals import Estimate, estimate

UNCHANGED = 0.999
LEAST_REPEATS = 3
LEAST_GROUPS = 5
LEAST_RERUN = 0.1
# A cell does not pass if pairs that retain this much are commoner than by chance by this share.
MOSTLY_KEPT, EXCESS_SHARE = 0.9, 0.25

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Levels:
    """What a metric gives for the trained maps: against themselves, a rerun, and by chance."""

    perfect: float
    rerun: float
    resampled: float
    chance: float
    distance: bool
    chance_draws: Values = field(default_factory=lambda: np.empty(0))

    @property
    def direction(self) -> int:
        return -1 if self.distance or self.perfect < self.chance else 1

    @property
    def flaw(self) -> str:
        """Why there is no scale from chance to rerun, if there is none."""
        if math.isnan(self.perfect + self.rerun + self.chance):
            return "the metric has no finite value for a trained map against itself or by chance"
        span = (self.perfect - self.chance) * self.direction
        if span <= 1e-6 * abs(self.perfect):
            return "the metric cannot tell a trained map from its shifted copies"
        if (self.rerun - self.chance) * self.direction < LEAST_RERUN * span:
            return "the explainer does not repeat its own map: it uses randomness with no seed"
        return ""

    def retained(self, value: float) -> float:
        return math.nan if self.flaw else (value - self.chance) / (self.rerun - self.chance)

    def share_kept(self, values: Values) -> float:
        """Of the defined values, the share that retain most of the map."""
        kept = (values - self.chance) / (self.rerun - self.chance) > MOSTLY_KEPT
        return float(kept.sum() / max(1, np.isfinite(values).sum()))


@dataclass(frozen=True)
class Change:
    """What a stage did to the model itself. `blind` and `still` have an entry for each repeat.

    A blind model's output no longer varies with the input; a still one's score has not moved.
    """

    model_retained: float
    blind: NDArray[np.bool_]
    still: NDArray[np.bool_]
    fitted: bool = True

    @property
    def mostly_blind(self) -> bool:
        return bool(self.blind.mean() > 0.5)


def cell(
    pairs: Values,
    groups: NDArray[Any],
    levels: Levels,
    control: Values | None,
    change: Change,
    threshold: float,
) -> dict[str, Any]:
    """The summary's columns for pairs `[repeats, samples]`."""
    found = estimate(pairs, groups)
    means = found.repeat_means
    p05, median, p95 = np.quantile(means, (0.05, 0.5, 0.95)) if len(means) else [math.nan] * 3
    low, high = sorted(map(levels.retained, (found.low, found.high)))
    undefined = int(np.isnan(pairs).sum())
    moved = estimate(pairs[~change.still], groups).repeat_means if change.still.any() else means
    if change.mostly_blind:
        verdict, reason = "undefined", "the randomized model's output ignores the input"
    elif 2 * undefined > pairs.size:
        verdict = "undefined"
        reason = f"{undefined} of {pairs.size} pairs have no value: a map is constant or not finite"
    elif levels.flaw:
        verdict, reason = "undefined", levels.flaw
    elif not len(moved):
        verdict, reason = "inconclusive", "the stage did not move the model's own score"
    elif max(map(levels.retained, np.quantile(moved, (0.05, 0.95)))) >= UNCHANGED:
        verdict, reason = "unchanged", ""
    else:
        verdict, reason = _by_interval(found, low, high, change, threshold)
    if verdict == "sensitive":
        share = levels.share_kept(pairs)
        if share - levels.share_kept(levels.chance_draws) >= EXCESS_SHARE:
            verdict = "inconclusive"
            reason = f"the mean is low, yet {share:.0%} of the pairs retain over {MOSTLY_KEPT}"
    return {
        "mean": found.mean,
        "median": float(median),
        "p05": float(p05),
        "p95": float(p95),
        "ci_low": found.low,
        "ci_high": found.high,
        "pairs": pairs.size,
        "undefined": undefined,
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
        "verdict": verdict,
        "reason": reason,
        **_beside_control(pairs, control, groups, levels.direction),
    }


def _by_interval(
    found: Estimate, low: float, high: float, change: Change, threshold: float
) -> tuple[str, str]:
    if (repeats := len(found.repeat_means)) < LEAST_REPEATS:
        return "inconclusive", f"a verdict needs {LEAST_REPEATS} repeats, not {repeats}"
    if found.groups < LEAST_GROUPS:
        return "inconclusive", (
            f"a verdict needs {LEAST_GROUPS} samples or groups, not {found.groups}"
        )
    if not change.fitted:
        return "inconclusive", "the random labels were not fitted: train for more epochs"
    if low > threshold and change.model_retained > threshold:
        return "inconclusive", "the stage left the model's own logits mostly as they were"
    if low > threshold:
        return "insensitive", ""
    if high < threshold:
        return "sensitive", ""
    return "inconclusive", f"the interval includes the threshold of {threshold:g}"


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


def logit_correlation(a: Values, b: Values, aa: Values, bb: Values, ab: Values) -> float:
    """Pearson's r of all logits, from each sample's moments `[repeats, samples]`; their mean."""
    a, b, aa, bb, ab = (moment.mean(1) for moment in (a, b, aa, bb, ab))
    spread_a, spread_b = aa - a * a, bb - b * b
    varied = (spread_a > 1e-14 * aa) & (spread_b > 1e-14 * bb)
    if not varied.any():
        return math.nan
    r = (ab - a * b)[varied] / np.sqrt(spread_a[varied] * spread_b[varied])
    return float(r.clip(-1, 1).mean())


def model_change(columns: dict[str, Values], redrawn: bool, fitted: bool, blind: float) -> Change:
    """From what was noted of the logits, each `[repeats, samples]`. `blind` is a share of them."""
    moments = [columns[name] for name in ("a", "b", "aa", "bb", "ab")]
    size_a, size_b = (np.sqrt(columns[name].max(1)) for name in ("aa", "bb"))
    varies = np.ptp(columns["blend_a"], axis=1) > blind * size_a
    is_blind = varies & (np.ptp(columns["blend_b"], axis=1) <= blind * size_b)
    # One shift for all samples, as from a redrawn bias, leaves the score the same function.
    moves = columns["moved"]
    moved = np.where(varies & redrawn, np.ptp(moves, axis=1), np.abs(moves).max(1))
    return Change(
        logit_correlation(*moments) if redrawn else math.nan,
        is_blind | columns["blind"].any(1),
        moved <= 1e-6 * np.maximum(size_a, size_b),
        fitted,
    )
