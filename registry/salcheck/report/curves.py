"""Similarity against stage, shaped once for the page and the figures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.report.colours import LEVELS
from salcheck.report.tables import RunTables, grouped, records

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """A value for the trained model's rerun, then one for each stage."""

    mean: Values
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
        values = np.concatenate([[0.0], *lines])
        low, high = (float(end(values[np.isfinite(values)])) for end in (np.min, np.max))
        margin = 0.05 * (high - low) or 1
        return low - margin, high + margin


def all_curves(result: RunTables) -> list[Curves]:
    found = []
    for names, cells in grouped(records(result.summary), "randomization", "view", "metric").items():
        curves = {name: _curve(row) for name, row in grouped(cells, "explainer").items()}
        randomization, view, metric = names
        stages = ["trained", *grouped(cells, "stage")]
        found.append(Curves(randomization, view, metric, stages, curves))
    return found


def legend(result: RunTables) -> dict[str, str]:
    """What the levels mean. The control is the first that ran."""
    controls = result.agreement.loc[result.agreement["kind"] == "control", "other"]
    meanings = {"chance": "the map against itself, shifted"}
    if not controls.empty:
        meanings["control"] = f"the map against {controls.iloc[0]}"
    meanings["resampled"] = "the same model, another seed"
    return {level: f"{level}: {text}" for level, text in meanings.items()}


def _curve(cells: list[Any]) -> Curve:
    def line(column: str, start: str) -> Values:
        return np.array([getattr(cells[0], start), *(getattr(c, column) for c in cells)], float)

    mean, low, high = (line(column, "rerun") for column in ("mean", "ci_low", "ci_high"))
    return Curve(mean, low, high, {level: line(level, level) for level in LEVELS})
