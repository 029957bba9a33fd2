"""The retained share against stage, shaped once for the page and the figures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.report.matrix import matrices
from salcheck.report.tables import RunTables, grouped, records

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """A value for the reference map itself, then one for each stage."""

    retained: Values
    low: Values
    high: Values
    levels: dict[str, Values]


@dataclass(frozen=True)
class Curves:
    """Every explainer's curve for one randomization, view and metric, on a common scale."""

    randomization: str
    view: str
    metric: str
    stages: list[str]
    by_explainer: dict[str, Curve]

    @property
    def limits(self) -> tuple[float, float]:
        lines = [x for c in self.by_explainer.values() for x in (c.low, c.high, *c.levels.values())]
        values = np.concatenate([[0.0, 1.0], *lines])
        low, high = (float(end(values[np.isfinite(values)])) for end in (np.min, np.max))
        margin = 0.05 * (high - low) or 1
        return low - margin, high + margin


def all_curves(result: RunTables) -> list[Curves]:
    found, under = [], {matrix.randomization: matrix for matrix in matrices(result)}
    for names, cells in grouped(records(result.summary), "randomization", "view", "metric").items():
        randomization, view, metric = names
        matrix = under[randomization]
        threshold = result.run["suite"]["threshold"] if matrix.judged else np.nan
        taken = sorted(grouped(cells, "stage"), key=matrix.stages.index)
        curves = {
            k: _curve(row, taken, threshold) for k, row in grouped(cells, "explainer").items()
        }
        stages = ["twin" if matrix.has_twin else "trained", *taken]
        found.append(Curves(randomization, view, metric, stages, curves))
    return found


def legend(result: RunTables) -> dict[str, str]:
    """What the levels mean. The control is the first that ran."""
    controls = result.agreement.loc[result.agreement["kind"] == "control", "other"]
    meanings = {
        "threshold": "a map must stay below it",
        "chance": "the map against itself, with its positions moved",
    }
    if not controls.empty:
        meanings["control"] = f"the map against {controls.iloc[0]}"
    meanings["resampled"] = "the same model, another seed"
    return {level: f"{level}: {text}" for level, text in meanings.items()}


def retained(cell: Any, value: float) -> float:
    """One of the metric's own values, on this cell's scale from chance to no change."""
    if np.isnan(cell.retained):
        return np.nan
    return float((value - cell.chance) / (cell.rerun - cell.chance))


def _curve(cells: list[Any], stages: list[str], threshold: float) -> Curve:
    """It has a gap at each stage that this explainer did not take."""
    by_stage = {cell.stage: cell for cell in cells}
    placed = [by_stage.get(stage) for stage in stages]
    start = np.nan if all(np.isnan(cell.retained) for cell in cells) else 1
    shares, low, high = (
        np.array([start, *(getattr(cell, column, np.nan) for cell in placed)], float)
        for column in ("retained", "retained_low", "retained_high")
    )
    levels = {"threshold": np.full(len(shares), threshold), "chance": np.zeros(len(shares))}
    for level in ("control", "resampled"):
        levels[level] = np.array(
            [retained(c, getattr(c, level)) if c else np.nan for c in (cells[0], *placed)]
        )
    return Curve(shares, low, high, levels)
