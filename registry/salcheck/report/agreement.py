"""How alike the trained maps of different explainers are."""

import math
from typing import Any

from salcheck.report.matrix import Matrix
from salcheck.report.measures import ABSENT, CONTROL
from salcheck.report.sheet import Entry, Sheet
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import interval, number

# A similarity this near to 1, or a distance this near to 0, is that of equal maps.
SAME = 1e-3
KINDS = {"explainer": "closest explainer", "control": "closest control"}


def distances(result: RunTables) -> list[str]:
    return [metric["label"] for metric in result.run["suite"]["metrics"] if metric["distance"]]


def same_maps(result: RunTables) -> dict[tuple[str, ...], list[str]]:
    """Each set of explainers that no metric tells apart, with the views in which that holds."""
    apart, samples = distances(result), result.run["data"]["samples"]

    def are_same(values: list[Any]) -> bool:
        # A distance alone proves nothing, as it is small for any two faint maps.
        return any(value.metric not in apart for value in values) and all(
            abs(value.mean - (value.metric not in apart)) <= SAME and 2 * value.undefined <= samples
            for value in values
        )

    pairs = (pair for pair in records(result.agreement) if pair.kind == "explainer")
    found = dict[tuple[str, ...], list[str]]()
    for view, in_view in grouped(pairs, "view").items():
        taken = set[str]()
        for label, row in grouped(in_view, "explainer").items():
            same = [k for k, v in grouped(row, "other").items() if k not in taken and are_same(v)]
            if same and label not in taken:
                found.setdefault((label, *same), []).append(view)
                taken |= {label, *same}
    return found


def instead_of(result: RunTables, matrices: list[Matrix]) -> list[Sheet]:
    """What each map is most like, by the first metric, for a run that has no other outcome."""
    pairs = [pair for pair in records(result.agreement) if not math.isnan(pair.mean)]
    if not pairs or matrices or not result.scorecard.empty:
        return []
    metric, rows = pairs[0].metric, dict[tuple[str, str], list[Entry]]()
    pairs = [pair for pair in pairs if pair.metric == metric]
    kinds = [kind for kind in KINDS if kind in grouped(pairs, "kind")]
    closest, side = (min, "lower") if metric in distances(result) else (max, "higher")
    for names, row in grouped(pairs, "explainer", "view").items():
        entries = dict.fromkeys(kinds, ABSENT)
        for kind, alike in grouped(row, "kind").items():
            pair = closest(alike, key=lambda pair: pair.mean)
            note = pair.other + f", {pair.undefined} undefined" * bool(pair.undefined)
            figures = number(pair.mean), interval(pair.ci_low, pair.ci_high)
            entries[kind] = Entry(*figures, notes=(note,))
        rows[names] = list(entries.values())
    caption = f"What each map is most like, by {metric}, with 95% intervals: {side} is more alike."
    caption += f" {CONTROL}" * ("control" in kinds)
    return [Sheet("Agreement", caption, [Entry(KINDS[kind]) for kind in kinds], rows)]
