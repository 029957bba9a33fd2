"""What a cell's values are read against: the metric's levels, and the change in the model."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from salcheck.stats.intervals import mean_of
from salcheck.values import (
    BLIND,
    CHANCE,
    ITSELF,
    RERUN,
    RESAMPLED,
    SCORE_COLUMNS,
    SCORE_MOMENTS,
    SCORES,
    Computed,
    Named,
    Stage,
    Values,
    chance_views,
)

LEAST_RERUN = 0.1


@dataclass(frozen=True)
class Levels:
    """What a metric gives for the trained maps: against themselves, a rerun, and by chance."""

    perfect: float
    rerun: float
    resampled: float
    chance: float
    distance: bool
    chance_draws: Values = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, run: Computed, subject: str, stage: Stage, view: str, metric: Named) -> Levels:
        perfect, rerun, resampled = (
            mean_of(run.baseline(subject, stage, against)[view, metric.key])
            for against in (ITSELF, RERUN, RESAMPLED)
        )
        drawn = run.baseline(subject, stage, CHANCE)
        draws = np.stack([drawn[draw, metric.key] for draw in chance_views(view, run.chance_draws)])
        return cls(perfect, rerun, resampled, mean_of(draws), metric.is_distance, draws)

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


@dataclass(frozen=True)
class Change:
    """What a stage did to the model itself. `blind` and `still` have an entry for each repeat.

    A blind model's output no longer varies with the input; a still one's score has not moved.
    """

    model_retained: float
    blind: NDArray[np.bool_]
    still: NDArray[np.bool_]
    fitted: bool = True
    is_judged: bool = True

    @classmethod
    def of(cls, run: Computed, stage: Stage) -> Change:
        noted = {name: run.repeats(SCORES, stage, (SCORES, name)) for name in SCORE_COLUMNS}
        size_a, size_b = (np.sqrt(noted[name].max(1)) for name in ("aa", "bb"))
        varies = np.ptp(noted["blend_a"], axis=1) > BLIND * size_a
        blind = varies & (np.ptp(noted["blend_b"], axis=1) <= BLIND * size_b)
        # One shift for all samples, as from a redrawn bias, leaves the score the same function.
        moves = noted["moved"]
        moved = np.where(varies & stage.redraws, np.ptp(moves, axis=1), np.abs(moves).max(1))
        return cls(
            _correlation(*(noted[name] for name in SCORE_MOMENTS)) if stage.redraws else math.nan,
            blind | noted["blind"].any(1),
            moved <= 1e-6 * np.maximum(size_a, size_b),
            stage.is_fitted,
            stage.is_judged,
        )

    @property
    def mostly_blind(self) -> bool:
        return bool(self.blind.mean() > 0.5)


def _correlation(a: Values, b: Values, aa: Values, bb: Values, ab: Values) -> float:
    """Pearson's r of all scores, from each sample's moments `[repeats, samples]`; their mean."""
    a, b, aa, bb, ab = (moment.mean(1) for moment in (a, b, aa, bb, ab))
    spread_a, spread_b = aa - a * a, bb - b * b
    varied = (spread_a > 1e-14 * aa) & (spread_b > 1e-14 * bb)
    if not varied.any():
        return math.nan
    r = (ab - a * b)[varied] / np.sqrt(spread_a[varied] * spread_b[varied])
    return float(r.clip(-1, 1).mean())
