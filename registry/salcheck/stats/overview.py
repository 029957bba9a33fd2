"""Sums a summary up: worst stages, a verdict for each explainer, and what a suite demanded."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from salcheck.settings import Requirement
from salcheck.stats.verdicts import WORST_FIRST, joint_verdict


def worst_stages(summary: pd.DataFrame, stages: Mapping[str, int] | None = None) -> pd.DataFrame:
    """For each explainer, view, randomization and metric, the row of its worst stage.

    A ranking stops early for a row that cannot win, and it takes all the `stages` to pass.
    """
    keys = ["explainer", "view", "randomization", "metric"]
    ranked = summary.assign(
        _rank=summary["verdict"].map({verdict: i for i, verdict in enumerate(WORST_FIRST)}),
        _place=summary.groupby(keys, sort=False).ngroup(),
    ).sort_values(["_place", "_rank", "retained"], ascending=[True, True, False], kind="stable")
    worst = ranked.drop_duplicates("_place")[summary.columns].reset_index(drop=True)
    taken = np.bincount(ranked["_place"].to_numpy(int))
    wanted = np.array([(stages or {}).get(name, 0) for name in worst["randomization"]])
    for row in np.flatnonzero((taken < wanted) & (worst["verdict"] == "sensitive").to_numpy(bool)):
        reason = f"it took only {taken[row]} of {wanted[row]} stages"
        worst.loc[row, ["verdict", "reason"]] = "inconclusive", reason
    return worst


def verdicts(worst_cells: pd.DataFrame) -> pd.DataFrame:
    """A row for each explainer, view and randomization, with its worst metric and stage."""
    keys, rows = ["explainer", "view", "randomization"], []
    order = {verdict: i for i, verdict in enumerate(WORST_FIRST)}
    for names, cells in worst_cells.groupby(keys, sort=False):
        worst = min(cells.itertuples(), key=lambda c: (order.get(c.verdict, 0), -c.retained))
        verdict = joint_verdict(cells["verdict"])
        rows.append((*names, verdict, worst.metric, worst.stage, worst.retained, worst.reason))
    return pd.DataFrame(rows, columns=[*keys, "verdict", "metric", "stage", "retained", "reason"])


def metric_agreement(summary: pd.DataFrame) -> pd.DataFrame:
    """Kendall's tau between two metrics' rankings of the explainers, by worst-stage `retained`."""
    rows = []
    for names, cells in worst_stages(summary).groupby(["randomization", "view"], sort=False):
        table = cells.pivot(index="explainer", columns="metric", values="retained")
        for first, second in combinations(cells["metric"].unique(), 2):
            both = table[[first, second]].dropna().to_numpy()
            a, b = (np.sign(np.subtract.outer(column, column)) for column in both.T)
            if len(both) > 1 and a.any() and b.any():
                tau = (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
                rows.append((*names, first, second, float(tau), len(both)))
    return pd.DataFrame(
        rows, columns=["randomization", "view", "metric", "other", "tau", "explainers"]
    )


def unmet_requirements(
    summary: pd.DataFrame, scorecard: pd.DataFrame, requirements: Sequence[Requirement]
) -> list[str]:
    """A line for each cell that falls short. A requirement that matches no cell is not met."""
    lines: list[str] = []
    for index, wanted in enumerate(requirements):
        if wanted.is_of_ranking:
            lines += _unmet_in_ranking(scorecard, wanted)
        if not wanted.is_of_cells:
            continue
        cells = summary
        for column, name in wanted.cells().items():
            cells = cells[cells[column] == name]
        if wanted.randomization is None:
            cells = cells[cells["verdict"].notna()]
        if cells.empty:
            lines.append(f"require[{index}]: no cell was computed for {wanted.cells()}")
        for cell in cells.itertuples():
            name = f"{cell.explainer}, {cell.view}, {cell.randomization} at {cell.stage}"
            lines += [f"{name}, {cell.metric}: {fault}" for fault in _faults(cell, wanted)]
    return lines


def _unmet_in_ranking(scorecard: pd.DataFrame, wanted: Requirement) -> Iterator[str]:
    rows, name = scorecard[scorecard["kind"] != "control"], wanted.explainer or "no explainer"
    for column in {"explainer", "view"} & wanted.cells().keys():
        rows = rows[rows[column] == getattr(wanted, column)]
    eligible = rows[rows["eligible"].astype(bool)]
    if wanted.eligible is False and len(eligible):
        yield f"{eligible['explainer'].iloc[0]} is eligible, but must not be"
    elif wanted.eligible is not False and eligible.empty:
        why = "".join(f" In the view {row.view}: {row.reason}" for row in rows.itertuples())
        yield f"{name} is not eligible.{why}" if wanted.explainer else f"{name} is eligible"
    elif wanted.tier and len(eligible) and eligible["tier"].min() > wanted.tier:
        yield f"{name} is in tier {eligible['tier'].min()}, but tier {wanted.tier} is required"


def _faults(cell: Any, wanted: Requirement) -> Iterator[str]:
    if wanted.verdict not in (None, cell.verdict):
        yield f"{cell.verdict}, but {wanted.verdict} is required"
    if wanted.max_retained is not None and not cell.retained <= wanted.max_retained:
        yield f"retained {cell.retained:.3f}, but at most {wanted.max_retained} is required"
    if wanted.min_retained is not None and not cell.retained >= wanted.min_retained:
        yield f"retained {cell.retained:.3f}, but at least {wanted.min_retained} is required"
