"""A ranking's explainers against its criteria, shaped once for every kind of output."""

import math
from collections.abc import Iterator
from typing import Any

from salcheck.report import facts
from salcheck.report.sheet import Entry, Sheet
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import OUTCOMES, interval, joined, number, places_for

# With the answer above it and the folded rows below, a table of this many rows fits one screen.
LEAST_ROWS, MOST_ROWS = 3, 8
OUT, BLANK = "out", Entry("-")
# By the column `failed`: the word in a table, and the heading of the rows that are folded.
CAUSES = {
    "sanity": ("sanity", "fails sanity"),
    "shortcut": ("shortcut", "not shown to find the shortcut"),
    "outranked": ("outranked", "outranked"),
    "faithfulness": ("faithfulness", "not shown to beat the controls"),
    "undefined": ("undefined", "undefined"),
    "samples": ("samples", "too few samples"),
    "imported": ("imported", "imported, so not testable"),
}
TERMS = {
    "view": "a map's absolute values (magnitude), or its values with their signs (signed).",
    "tier": "1 holds the eligible rows that cannot be told from the most faithful of them, 2 the"
    " next. A row is eligible, and not out, if its faithfulness is above 0 and above every"
    " control's, it does not fail sanity, and its shortcut, if there is one, is above 0.",
    "faithfulness": "how much further the explained score falls when the parts that the map ranks"
    " highest are removed, rather than its lowest. Higher is better; a random map has 0.",
    "sanity": "the randomization check: a map must change when the weights are redrawn from the"
    " output down. The number is the share retained at the worst stage: 1 if nothing changed, 0"
    " by chance. A row passes below {threshold:g} and fails above, is mixed if the metrics"
    " disagree, and is otherwise undecided.",
    "shortcut": "whether the map finds a planted mark that a fine-tuned copy of the model relies"
    " on, rather than one that it ignores: 1 at best, 0 for a map that ignores the model. It"
    " concerns that copy and a local, known signal.",
    "localization": "the share of the map inside the given masks. It decides nothing.",
    "instability": "how much the map changes under slight noise. Lower is better. It decides"
    " nothing.",
    "seconds": "the time for one map.",
    "outranked": "significantly less faithful than an eligible row, so not tested further.",
    "control": "a map made without the model, which an explainer must beat.",
}


def whole(result: RunTables) -> Sheet:
    """Every row. A criterion that no explainer has a value for is left out."""
    rows = records(result.scorecard)
    columns = {
        "tier": [_tier(row) for row in rows],
        "faithfulness": _estimates(rows, "faithfulness"),
        "sanity": list(_sanity(result, rows)),
        "shortcut": _estimates(rows, "shortcut", 2),
        "localization": [Entry(number(row.localization)) for row in rows],
        "instability": _estimates(rows, "instability"),
        "seconds": [Entry(_seconds(row.seconds)) for row in rows],
    }
    tried = [index for index, row in enumerate(rows) if row.kind != "control"] or [0]
    columns = {name: own for name, own in columns.items() if any(own[i] != BLANK for i in tried)}
    lines = {key(row): [own[i] for own in columns.values()] for i, row in enumerate(rows)}
    caption = "Brackets hold 95% intervals"
    if "sanity" in columns and (level := facts.level(result.run, cascading(result))) != "95%":
        caption += f" ({level} for sanity)"
    caption += "; a dash is not computed."
    return Sheet("Scorecard", caption, list(map(Entry, columns)), lines)


def leading(result: RunTables) -> list[Any]:
    """The rows that got furthest, and the best control as the bar to clear."""
    kinds = grouped(records(result.scorecard), "kind")
    rows = [row for row in records(result.scorecard) if row.kind != "control"]
    late = [row for row in rows if row.failed in ("", "sanity", "shortcut")][:MOST_ROWS]
    early = [row for row in rows if row.failed not in ("", "sanity", "shortcut")]
    shown = set(map(key, [*late, *early[: max(0, LEAST_ROWS - len(late))]]))
    return [row for row in rows if key(row) in shown] + kinds.get("control", [])[:1]


def folded(result: RunTables) -> dict[str, str]:
    """The eligible rows that are not `leading` by their tier, then who is out by the cause."""
    rows, shown = records(result.scorecard), set(map(key, leading(result)))
    rest = grouped((row for row in rows if row.eligible and key(row) not in shown), "tier")
    causes = grouped(rows, "failed")
    groups = {f"also in tier {tier}": own for tier, own in rest.items()}
    groups |= {heading: causes[cause] for cause, (_, heading) in CAUSES.items() if cause in causes}
    return {heading: ", ".join(names(result, own)) for heading, own in groups.items()}


def terms(result: RunTables, headings: list[Entry]) -> dict[str, str]:
    """Those of a table with these headings. The criteria that decide are always explained."""
    used = {"view", "tier", "faithfulness", "sanity", "shortcut", *result.scorecard["failed"]}
    used |= {heading.text for heading in headings}
    return {term: TERMS[term].format_map(result.run["suite"]) for term in TERMS if term in used}


def for_a_paper(result: RunTables) -> Sheet:
    """With a caption that stands alone."""
    sheet = whole(result)
    meanings = (
        f"{term.capitalize()}: {text}" for term, text in terms(result, sheet.headings).items()
    )
    notes = [*same_maps(records(result.scorecard)), *no_shortcut(result)]
    title = f"Explainers of {facts.headline(result.run)}"
    return Sheet(title, " ".join([sheet.caption, *meanings, *notes]), sheet.headings, sheet.rows)


def key(row: Any) -> tuple[str, str]:
    return row.explainer, row.view


def names(result: RunTables, rows: list[Any]) -> list[str]:
    """With the view, unless all of an explainer's views are meant."""
    views = result.scorecard["explainer"].value_counts()
    return [
        label if len(own) == views[label] else f"{label} ({joined(row.view for row in own)})"
        for label, own in grouped(rows, "explainer").items()
    ]


def same_maps(rows: list[Any]) -> Iterator[str]:
    found = dict[tuple[str, ...], list[str]]()
    for (first, view), same in grouped((r for r in rows if r.same_as), "same_as", "view").items():
        found.setdefault((first, *(row.explainer for row in same)), []).append(view)
    for labels, views in found.items():
        yield (
            f"{joined(labels)} give the same {joined(views)} maps on the trained model: count them"
            " as one."
        )


def no_shortcut(result: RunTables) -> Iterator[str]:
    if reason := result.run["ranking"]["no_shortcut"]:
        yield f"The shortcut test gave no result, and decided nothing: {reason.rstrip('.')}."


def cascading(result: RunTables) -> str:
    """The label of the randomization that decides sanity."""
    plugins = result.run["suite"]["randomizations"]
    return str(next(plugin["label"] for plugin in plugins if plugin["name"] == "cascading"))


def worst_cells(result: RunTables) -> dict[tuple[str, str], Any]:
    """For each row that has a sanity, the cell of the summary that its `retained` comes from."""
    own = result.summary[result.summary["randomization"] == cascading(result)]
    cells = grouped(records(own), "explainer", "view", "stage")
    return {
        key(row): min(cells[*key(row), row.stage], key=lambda c: _gap(c.retained, row.retained))
        for row in records(result.scorecard)
        if isinstance(row.sanity, str)
    }


def _gap(first: float, second: float) -> float:
    return 0 if math.isnan(first) and math.isnan(second) else min(math.inf, abs(first - second))


def _tier(row: Any) -> Entry:
    if row.eligible:
        return Entry(str(row.tier))
    return Entry("control") if row.kind == "control" else Entry(OUT, notes=CAUSES[row.failed][:1])


def _estimates(rows: list[Any], name: str, places: int | None = None) -> list[Entry]:
    values = [[getattr(row, name + end) for end in ("", "_low", "_high")] for row in rows]
    places = places_for(mean for mean, *_ in values) if places is None else places
    return [Entry(number(mean, places), interval(low, high, places)) for mean, low, high in values]


def _sanity(result: RunTables, rows: list[Any]) -> Iterator[Entry]:
    worst = worst_cells(result)
    for row in rows:
        if cell := worst.get(key(row)):
            text = f"{OUTCOMES.get(row.sanity, row.sanity)} {number(cell.retained)}"
            yield Entry(text.removesuffix(" -"), interval(cell.retained_low, cell.retained_high))
        else:
            yield BLANK


def _seconds(value: float) -> str:
    """One digit, or two from a second up: it is a rough figure."""
    return (
        "<0.001" if value < 0.001 else number(value, max(0, places_for([value]) - 2 + (value > 1)))
    )
