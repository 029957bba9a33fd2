"""The measures of single maps: on the trained model, and after each randomization."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from salcheck.report.facts import is_ranking
from salcheck.report.matrix import Matrix
from salcheck.report.sheet import Entry, Sheet
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import counted, interval, number, places_for, ranged, with_interval

LEVEL = 0.05
BEST, TIED, RIVAL = "*", "†", "!"
IN_SCORECARD = "faithfulness", "instability", "mass_in_mask"
ABSENT = Entry("n/a")
CONTROL = "A control is a map made without the model."
KEY = {
    "control": f"{CONTROL} An explainer should beat it.",
    BEST: f"{BEST} marks the best mean. Rows are tested against it, paired by sample, at"
    f" {LEVEL:.0%} with Holm's correction within a measure.",
    TIED: f"{TIED} marks a row that cannot be told from the best.",
    RIVAL: f"{RIVAL} marks a control that the best is not shown to beat.",
    ABSENT.text: f"{ABSENT.text}: the measure does not apply to this row, or was not computed.",
}


@dataclass(frozen=True)
class Measure:
    """`trained` has a row of `result.measures` by explainer and view; `marks` some of its keys."""

    label: str
    lower_is_better: bool
    trained: dict[tuple[str, str], Any]
    best: Any
    marks: dict[tuple[str, str], str]

    @property
    def heading(self) -> Entry:
        direction = "lower" if self.lower_is_better else "higher"
        return Entry(self.label, notes=(f"{direction} is better",))

    @cached_property
    def places(self) -> int:
        return places_for(row.mean for row in self.trained.values())

    def entry(self, row: Any, mark: str = "", *notes: str) -> Entry:
        if row.undefined:
            notes = f"{row.undefined} undefined", *notes
        places = self.places
        return Entry(
            number(row.mean, places), interval(row.ci_low, row.ci_high, places), mark, notes
        )


def all_measures(result: RunTables) -> list[Measure]:
    own = grouped(_at(result, "none", "trained"), "measure")
    tests, found = grouped(records(result.differences), "measure"), []
    for plugin in result.run["suite"]["measures"]:
        if rows := own.get(label := plugin["label"]):
            sign = -1 if plugin["lower_is_better"] else 1
            trained = {(row.explainer, row.view): row for row in rows}
            rivals = [r for r in rows if r.kind != "control" and not math.isnan(r.mean)]
            best = max(rivals, key=lambda row: sign * row.mean, default=None)
            marks = _marks(trained, best, tests[label], sign) if best and label in tests else {}
            found.append(Measure(label, plugin["lower_is_better"], trained, best, marks))
    return found


def sheets(result: RunTables, matrices: list[Matrix], briefly: bool = False) -> list[Sheet]:
    """The trained maps' sheet, then one for each of these randomizations. None without measures.

    `briefly` leaves out the measures that a scorecard sums up.
    """
    found = all_measures(result)
    if briefly and is_ranking(result.run):
        plugins = result.run["suite"]["measures"]
        own = {plugin["label"] for plugin in plugins if plugin["name"] not in IN_SCORECARD}
        found = [measure for measure in found if measure.label in own]
    if not found:
        return []
    return [_trained(result, found), *(_randomized(result, found, matrix) for matrix in matrices)]


def beaten_by(leader: tuple[str, str], tests: list[Any], sign: int = 1) -> set[tuple[str, str]]:
    """The rows that are significantly worse, by one measure's `differences`."""
    beaten = set()
    for test in (test for test in tests if test.p_adjusted < LEVEL):
        first, second = (test.explainer, test.view), (test.other, test.other_view)
        winner, loser = (first, second) if sign * test.difference > 0 else (second, first)
        if winner == leader:
            beaten.add(loser)
    return beaten


def _marks(
    trained: dict[tuple[str, str], Any], best: Any, tests: list[Any], sign: int
) -> dict[tuple[str, str], str]:
    leader = best.explainer, best.view
    beaten = beaten_by(leader, tests, sign)
    return {
        key: RIVAL if row.kind == "control" else TIED
        for key, row in trained.items()
        if key not in beaten and not math.isnan(row.mean)
    } | {leader: BEST}


def _trained(result: RunTables, found: list[Measure]) -> Sheet:
    columns = [
        {key: each.entry(row, each.marks.get(key, "")) for key, row in each.trained.items()}
        for each in found
    ]
    samples = counted(result.run["data"]["samples"], "sample")
    caption = f"Each map's own score: the mean over {samples}, with its 95% interval."
    return _sheet(result, "Measures of the trained maps", caption, found, columns)


def _randomized(result: RunTables, found: list[Measure], matrix: Matrix) -> Sheet:
    after = grouped(_at(result, matrix.randomization, matrix.stages[-1]), "measure")
    columns = []
    for each in found:
        column = {key: each.entry(r) for key, r in each.trained.items() if r.kind == "control"}
        for row in after.get(each.label, ()):
            ends = row.difference, row.difference_low, row.difference_high
            notes = [f"change {with_interval(*ends, each.places)}"]
            if matrix.has_twin:
                notes.append(f"twin {number(row.trained, each.places)}{_twins_gaps(result, row)}")
            column[row.explainer, row.view] = each.entry(row, "", *notes)
        columns.append(column)
    last = result.summary[result.summary["randomization"] == matrix.randomization]
    repeats = set(last.loc[last["stage"] == matrix.stages[-1], "repeats"]) or matrix.repeats
    stage = f" at stage {matrix.stages[-1]}" if len(matrix.stages) > 1 else ""
    caption = (
        f"The same scores for the maps{stage}, over {ranged(repeats, 'repeat')} of each"
        f" sample, with 95% intervals. The change from {matrix.reference} is taken over the pairs"
        " where both maps have a value. A score that stays owes nothing to what was randomized."
    )
    return _sheet(result, f"Measures after {matrix.randomization}", caption, found, columns)


def _sheet(
    result: RunTables,
    title: str,
    caption: str,
    found: list[Measure],
    columns: list[dict[tuple[str, str], Entry]],
) -> Sheet:
    rows, used = {}, set[str]()
    for kind, label, view in grouped(_at(result, "none", "trained"), "kind", "explainer", "view"):
        if any((label, view) in column for column in columns):
            entries = [column.get((label, view), ABSENT) for column in columns]
            rows[label if kind == "explainer" else f"{label} ({kind})", view] = entries
            used |= {kind, *(entry.mark or entry.text for entry in entries)}
    notes = (note for row in rows.values() for entry in row for note in entry.notes)
    gaps = "No map is undefined."
    if any(note.endswith("undefined") for note in notes):
        gaps = "Undefined maps have no score, as when they are constant: they are left out."
    key = [text for word, text in KEY.items() if word in used]
    return Sheet(title, " ".join([caption, gaps, *key]), [each.heading for each in found], rows)


def _twins_gaps(result: RunTables, row: Any) -> str:
    table = result.sample_measures
    table = table[(table["stage"] == "twin") & table["value"].isna()]
    for column in ("explainer", "view", "measure", "randomization"):
        table = table[table[column] == getattr(row, column)]
    return f", {len(table)} undefined" if len(table) else ""


def _at(result: RunTables, randomization: str, stage: str) -> list[Any]:
    table = result.measures
    return records(table[(table["randomization"] == randomization) & (table["stage"] == stage)])
