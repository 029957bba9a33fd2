"""How alike the trained maps of different explainers are."""

import math

from salcheck.report.measures import ABSENT
from salcheck.report.sheet import Entry, Sheet
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import interval, number

KINDS = {"explainer": "closest explainer", "control": "closest control"}


def distances(result: RunTables) -> list[str]:
    return [metric["label"] for metric in result.run["suite"]["metrics"] if metric["distance"]]


def sheets(result: RunTables) -> list[Sheet]:
    """What each map is most like, by the first metric. None if nothing was compared."""
    pairs = [pair for pair in records(result.agreement) if not math.isnan(pair.mean)]
    if not pairs:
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
    return [Sheet("Agreement", caption, [Entry(KINDS[kind]) for kind in kinds], rows)]
