"""All the rules for verdicts: of one cell, of a signed view, and of several metrics together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from salcheck.stats.intervals import Estimate, estimate
from salcheck.stats.scales import Change, Levels
from salcheck.values import LOOKS, Values

UNCHANGED = 0.999
LEAST_REPEATS = 3
LEAST_GROUPS = 5
# A cell does not pass if pairs that retain this much are commoner than by chance by this share.
MOSTLY_KEPT, EXCESS_SHARE = 0.9, 0.25

GO_ON = "more repeats may decide"

WORST_FIRST = ["unchanged", "insensitive", "undefined", "inconclusive", "sensitive"]
FAILING = {"unchanged", "insensitive"}


class Verdict(NamedTuple):
    verdict: str | None
    reason: str = ""


@dataclass(frozen=True)
class Evidence:
    """One cell: its pairs `[repeats, samples]`, their mean, and the scales to read it on.

    The samples' `groups` are given if the repeats are chosen as the run goes.
    """

    pairs: Values
    found: Estimate
    levels: Levels
    change: Change
    threshold: float
    groups: NDArray[np.int64] | None = None

    @property
    def retained_interval(self) -> list[float]:
        return sorted(map(self.levels.retained, (self.found.low, self.found.high)))


def verdict_of(cell: Evidence) -> Verdict:
    """The first rule that fits decides."""
    pairs, levels, change, threshold = cell.pairs, cell.levels, cell.change, cell.threshold
    undefined, repeats = int(np.isnan(pairs).sum()), len(cell.found.repeat_means)
    moved = cell.found.repeat_means
    if change.still.any():
        moved = estimate(pairs[~change.still], np.arange(pairs.shape[1])).repeat_means
    if not change.is_judged:
        return Verdict(None, "this shows repeatability, and gets no verdict")
    if change.mostly_blind:
        return Verdict("undefined", "the randomized model's output ignores the input")
    if 2 * undefined > pairs.size:
        count = f"{undefined} of {pairs.size} pairs"
        return Verdict("undefined", f"{count} have no value: a map is constant or not finite")
    if levels.flaw:
        return Verdict("undefined", levels.flaw)
    if not len(moved):
        return _inconclusive("the stage did not move the model's own score")
    if max(map(levels.retained, np.quantile(moved, (0.05, 0.95)))) >= UNCHANGED:
        return Verdict("unchanged")
    if repeats < LEAST_REPEATS:
        goes_on = f"; {GO_ON}" * (cell.groups is not None and len(pairs) < LOOKS[-1])
        return _inconclusive(f"a verdict needs {LEAST_REPEATS} repeats, not {repeats}{goes_on}")
    if (groups := cell.found.groups) < LEAST_GROUPS:
        return _inconclusive(f"a verdict needs {LEAST_GROUPS} samples or groups, not {groups}")
    if not change.fitted:
        return _inconclusive("the random labels were not fitted: train for more epochs")
    low, high = cell.retained_interval
    if low > threshold and change.model_retained > threshold:
        return _inconclusive("the stage left the model's own scores mostly as they were")
    if low > threshold:
        return Verdict("insensitive")
    if not high < threshold:
        return _inconclusive(f"the interval includes the threshold of {threshold:g}{_advice(cell)}")
    share = _share_kept(pairs, levels)
    if share - _share_kept(levels.chance_draws, levels) >= EXCESS_SHARE:
        kept = f"{share:.0%} of the pairs retain over {MOSTLY_KEPT}"
        return _inconclusive(f"the mean is low, yet {kept}")
    return Verdict("sensitive")


def beside_magnitude(signed: Verdict, magnitudes: Iterable[str | None]) -> Verdict:
    """A signed cell, given the verdicts on the same maps' magnitude under every metric."""
    if signed.verdict == "sensitive" and set(magnitudes) == {"unchanged"}:
        return _inconclusive("only the sign moved: the magnitude is unchanged under every metric")
    return signed


def joint_verdict(verdicts: Iterable[object]) -> str | None:
    """One word for several metrics' verdicts. `sensitive` needs them all."""
    found = {verdict for verdict in verdicts if isinstance(verdict, str)}
    if len(found) < 2:
        return next(iter(found), None)
    if found & FAILING:
        return "mixed" if "sensitive" in found else "insensitive"
    return "inconclusive"


def _advice(cell: Evidence) -> str:
    """What would decide a cell whose interval includes the threshold."""
    if cell.groups is None:
        return ""
    found, count, most = cell.found, len(cell.pairs), LOOKS[-1]
    if count >= most and found.by_repeats > found.by_groups:
        return f"; the random models differ so much that it would take over {most} repeats"
    # Repeats average away the noise of single pairs, but not what the samples bring themselves.
    single = np.mean([estimate(row, cell.groups, len(LOOKS)).by_groups ** 2 for row in cell.pairs])
    lasting = max(0.0, (count * found.by_groups**2 - single) / (count - 1))
    narrowest = np.sqrt(lasting + max(0.0, single - lasting) / most)
    scale = abs(cell.levels.rerun - cell.levels.chance)
    gap = abs(cell.levels.retained(found.mean) - cell.threshold) * scale
    if count < most and gap + estimate(cell.pairs, cell.groups).by_repeats > narrowest:
        return f"; {GO_ON}"
    return "; more repeats cannot decide, but more samples may"


def _inconclusive(reason: str) -> Verdict:
    return Verdict("inconclusive", reason)


def _share_kept(values: Values, levels: Levels) -> float:
    kept = (values - levels.chance) / (levels.rerun - levels.chance) > MOSTLY_KEPT
    return int(kept.sum()) / max(1, int(np.isfinite(values).sum()))
