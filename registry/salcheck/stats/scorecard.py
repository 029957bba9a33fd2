"""Which explainer to use: who is eligible, and in which tier."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from salcheck.stats.differences import paired
from salcheck.stats.intervals import Estimate, estimate, mean_of
from salcheck.stats.measures import compared
from salcheck.stats.overview import verdicts, worst_stages
from salcheck.stats.verdicts import FAILING, LEAST_GROUPS
from salcheck.values import SHORTCUT, TRAINED, Comparison, Computed, Named, Values

if TYPE_CHECKING:  # A saved result opens without torch.
    from salcheck.experiment import Ranking

SCORECARD = [
    *("explainer", "view", "eligible", "reason", "tier", "sanity", "retained"),
    *(
        f"{name}{end}"
        for name in ("faithfulness", "shortcut", "instability")
        for end in ("", "_low", "_high")
    ),
    *("localization", "seconds", "kind", "stage", "passes", "same_as", "failed"),
]
SIGNIFICANT, SAME_MAP = 0.05, 0.999
_NOTHING = Estimate(math.nan, math.nan, math.nan, np.empty(0), 0)

Cell = dict[str, Any]


@dataclass(eq=False)
class Row:
    """An explainer in one view. It `failed` at the first criterion that it does not meet.

    `is_near` says that it failed only by the width of an interval.
    """

    subject: Named
    view: str
    values: Values
    faithfulness: Estimate
    shortcut: Estimate = _NOTHING
    cells: list[Cell] = field(default_factory=list)
    is_tested: bool = False
    failed: str = ""
    reason: str = ""
    is_near: bool = False
    tier: int | None = None


class Scorecard:
    """`rows` go from the most faithful down. `cells` are the rows of the summary so far."""

    def __init__(
        self, run: Computed, cells: list[Cell], ranking: Ranking, has_no_shortcut: bool
    ) -> None:
        self._run, self._ranking = run, ranking
        self._stages = {each.name for each in run.stages if each.randomization == ranking.cascading}
        rows = []
        for subject in run.subjects:
            for view in run.shown_views(subject):
                values = self._measured(subject, view, ranking.faithfulness)
                rows.append(row := Row(subject, view, values, estimate(values, run.groups)))
                names = subject.label, view, ranking.cascading
                own = (c for c in cells if (c["explainer"], c["view"], c["randomization"]) == names)
                row.cells = list(own) if subject in run.explainers else []
                shortcut = self._shortcut(subject, view)
                row.shortcut = _NOTHING if shortcut is None else shortcut
                row.is_tested = self._is_whole(row) and (shortcut is not None or has_no_shortcut)
        self._controls = [row for row in rows if row.subject in run.controls]
        self._p = {frozenset((n[:2], n[2:])): p for n, _, p in compared(run, ranking.faithfulness)}
        self.rows = sorted(rows, key=lambda row: -np.nan_to_num(row.faithfulness.mean, nan=-np.inf))
        for row in self.rows:
            row.failed, row.reason, row.is_near = next(self._faults(row), ("", "", False))
        self._give_tiers()

    @property
    def contenders(self) -> list[Row]:
        """The rows that may still end in tier 1."""
        standing = [row for row in self.rows if not row.failed]
        return [row for row in standing if not self._is_below(row, standing[0])]

    def table(self) -> pd.DataFrame:
        def place(row: Row) -> tuple[Any, ...]:
            found = round(float(np.nan_to_num(row.shortcut.mean)), 4)
            within = (-found, row.subject.passes, list(self._run.subjects).index(row.subject))
            return (0, row.tier, *within) if row.tier else (1 + (row in self._controls),)

        rows = sorted(self.rows, key=place)
        lines = [self._line(row, rows[:index]) for index, row in enumerate(rows)]
        return pd.DataFrame(lines, columns=SCORECARD).astype({"tier": "Int64", "eligible": bool})

    def facts(self) -> dict[str, Any]:
        standing = [row for row in self.rows if not row.failed]
        winners = {}
        for fill, label in self._ranking.fills.items():
            means = [mean_of(self._measured(row.subject, row.view, label)) for row in standing]
            if not np.isnan(means).all():
                best = standing[int(np.nanargmax(np.round(means, 6)))]
                winners[fill] = [best.subject.label, best.view]
        return {
            "fill_winners": winners,
            "more_samples_may_help": any(row.is_near for row in self.rows),
        }

    def _faults(self, row: Row) -> Iterator[tuple[str, str, bool]]:
        run, own = self._run, row.faithfulness
        if row in self._controls:
            yield "control", "it is a control, made without the model.", False
        if 2 * np.isnan(row.values).sum() > len(row.values):
            yield "undefined", "over half of its maps have no faithfulness.", False
        if own.groups < LEAST_GROUPS:
            yield "samples", f"it takes {LEAST_GROUPS} samples or groups, not {own.groups}.", True
        if failing := [cell for cell in row.cells if cell["verdict"] in FAILING]:
            first = failing[0]
            how = "stay the same" if first["verdict"] == "unchanged" else "stay alike"
            yield (
                "sanity",
                f"its maps {how} when the weights down to {first['stage']} are redrawn.",
                False,
            )
        gaps = {"zero": own} | {
            f"that of the control {each.subject.label}": estimate(
                paired(row.values, each.values), run.groups
            )
            for each in self._controls
            if each.faithfulness.groups
        }
        if unbeaten := {name: gap for name, gap in gaps.items() if not gap.low > 0}:
            name = min(unbeaten, key=lambda name: unbeaten[name].mean)
            is_near = all(gap.high > 0 for gap in unbeaten.values())
            how = "cannot be told from" if unbeaten[name].high > 0 else "is no higher than"
            yield "faithfulness", f"its faithfulness {how} {name}.", is_near
        if row.subject in run.imported:
            yield (
                "imported",
                "its maps were made elsewhere, so they cannot be tested further.",
                False,
            )
        if self._is_whole(row) and all(cell["verdict"] == "undefined" for cell in row.cells):
            yield "undefined", "the cascade of randomized models gives it no verdict.", False
        if row.shortcut.low <= 0:
            yield "shortcut", "it is not shown to find a planted shortcut.", row.shortcut.high > 0

    def _give_tiers(self) -> None:
        left, tier = [row for row in self.rows if not row.failed and row.is_tested], 0
        while left:
            best, tier = left[0], tier + 1
            for row in left:
                row.tier = None if self._is_below(row, best) else tier
            left = [row for row in left if row.tier is None]

    def _is_below(self, row: Row, best: Row) -> bool:
        pair = frozenset((each.subject.label, each.view) for each in (row, best))
        return self._p.get(pair, 1) < SIGNIFICANT

    def _line(self, row: Row, earlier: list[Row]) -> dict[str, Any]:
        subject, ranking, failed, reason = row.subject, self._ranking, row.failed, row.reason
        if not failed and not row.tier:
            best = next(each for each in self.rows if not each.failed).subject.label
            failed = "outranked"
            reason = f"it is less faithful than {best}, and was not tested further."
        same = (each.subject.label for each in earlier if self._are_the_same(row, each))
        line = {
            "explainer": subject.label,
            "view": row.view,
            "kind": self._run.subjects[subject],
            "eligible": not failed,
            "failed": failed,
            "reason": reason,
            "tier": row.tier,
            "localization": mean_of(self._measured(subject, row.view, ranking.localization)),
            "seconds": subject.seconds,
            "passes": subject.passes,
            "same_as": next(same, ""),
            **self._sanity(row),
        }
        moves = estimate(self._measured(subject, row.view, ranking.instability), self._run.groups)
        figures = {"faithfulness": row.faithfulness, "shortcut": row.shortcut, "instability": moves}
        for name, found in figures.items():
            line |= {name: found.mean, f"{name}_low": found.low, f"{name}_high": found.high}
        return line

    def _sanity(self, row: Row) -> dict[str, Any]:
        """The top stages alone can give a failure, but no other verdict."""
        if not row.cells:
            return {"sanity": None, "retained": math.nan, "stage": None}
        worst = worst_stages(pd.DataFrame(row.cells), {self._ranking.cascading: len(self._stages)})
        joint = verdicts(worst).iloc[0]
        is_known = self._is_whole(row) or FAILING.intersection(worst["verdict"])
        sanity = joint["verdict"] if is_known else None
        return {"sanity": sanity, "retained": joint["retained"], "stage": joint["stage"]}

    def _is_whole(self, row: Row) -> bool:
        return {cell["stage"] for cell in row.cells} == self._stages

    def _are_the_same(self, row: Row, other: Row) -> bool:
        first, second = sorted((row.subject.key, other.subject.key))
        found = self._run.values.get(Comparison(first, TRAINED, second), {})
        similar = (found.get((row.view, m.key)) for m in self._run.metrics if not m.is_distance)
        means = [mean_of(values) for values in similar if values is not None]
        return row.view == other.view and bool(means) and all(mean >= SAME_MAP for mean in means)

    def _measured(self, subject: Named, view: str, label: str | None) -> Values:
        keys = [measure.key for measure in self._run.measures if measure.label == label]
        found = self._run.trained(subject.key).get((view, keys[0])) if keys else None
        return np.full(len(self._run.ids), math.nan) if found is None else found

    def _shortcut(self, subject: Named, view: str) -> Estimate | None:
        """The two copies' roles cancel in their mean. None if the test was not taken."""
        run = self._run
        pairs = [[Comparison(subject.key, TRAINED, key) for key in keys] for keys in run.shortcuts]
        if not pairs or pairs[0][0] not in run.values:
            return None
        values = np.array([[run.values[each][view, SHORTCUT] for each in pair] for pair in pairs])
        return estimate(values.mean(1), run.groups)
