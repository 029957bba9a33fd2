"""Which cells moved between two runs."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from rich.console import RenderableType

from salcheck.report.facts import headline, is_ranking, task_of
from salcheck.report.findings import CAVEAT
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.terminal import outcome_cell
from salcheck.report.text import bullets, listing, plain, section, table
from salcheck.report.wording import OUTCOMES, counted, joined, number, places_for, with_interval

CELL = ["explainer", "view", "randomization", "stage", "metric"]
# Less than this does not show in two decimals. Rounding must not move an interval of no width.
LEAST_MOVE = 0.005
HEADINGS = "stage", "metric", "retained, first", "second", "change"
SECTIONS = {
    "moved": "Moved: the interval of the change leaves out 0",
    "defined": "Has a value in only one run",
    "verdict": "Another verdict, although the change is within its interval",
}


def changes(first: pd.DataFrame, second: pd.DataFrame, least: float = LEAST_MOVE) -> pd.DataFrame:
    """For the cells of both summaries: the change in `retained`, its interval, and a status."""
    a, b = (
        summary.set_index(CELL)[["retained", "retained_low", "retained_high", "verdict"]]
        for summary in (first, second)
    )
    shared = a.index[a.index.isin(b.index)]
    a, b = (cells.loc[shared].fillna({"verdict": ""}) for cells in (a, b))
    a, b = (cells.assign(verdict=cells["verdict"].map(OUTCOMES)) for cells in (a, b))
    change = b["retained"] - a["retained"]
    # The arms of two independent intervals add as variances do (Newcombe's method).
    low = change - np.hypot(b["retained"] - b["retained_low"], a["retained_high"] - a["retained"])
    high = change + np.hypot(b["retained_high"] - b["retained"], a["retained"] - a["retained_low"])
    differ = ~np.isclose(a["retained"], b["retained"], rtol=1e-4, atol=0)
    tests = {
        "moved": ((low > 0) | (high < 0)) & (change.abs() >= least) & differ,
        "defined": a["retained"].isna() != b["retained"].isna(),
        "verdict": a["verdict"] != b["verdict"],
    }
    columns = {"before": a["retained"], "after": b["retained"], "change": change}
    columns |= {"low": low, "high": high, "was": a["verdict"], "now": b["verdict"]}
    status = np.select(list(tests.values()), list(tests), "same")
    return pd.DataFrame(columns).assign(status=status).reset_index()


def parts(first: RunTables, second: RunTables) -> Iterator[RenderableType]:
    runs = {"first": first, "second": second}
    yield listing({name: f"{r.folder}: {headline(r.run)}" for name, r in runs.items()})
    yield bullets(_differences(first, second))
    one, other = (task_of(result.run)["name"] for result in (first, second))
    if one != other:
        yield plain(
            f"The runs have different tasks, {one} and {other}, so their maps explain different"
            " scores. A cell can move for that reason alone.",
            "dark_orange",
        )
    comparable = not (first.summary.empty or second.summary.empty)
    shared = records(changes(first.summary, second.summary)) if comparable else []
    by_status = grouped(shared, "status")
    for status, title in SECTIONS.items():
        if status in by_status:
            yield from section(title)
        for names, cells in grouped(by_status.get(status, ()), *CELL[:3]).items():
            yield from section(", ".join(names), table(HEADINGS, map(_row, cells)))
    known = grouped(shared, *CELL)
    for name, result in runs.items():
        if alone := [c for c in records(result.summary) if attrgetter(*CELL)(c) not in known]:
            title = f"Only in the {name} run: {counted(len(alone), 'cell')}"
            yield from section(title, bullets(_places(alone)))
    measured = list(_measures(first, second))
    yield from (*measured, "")
    if not shared:
        if not measured:
            yield plain("The runs have no cell in common, and no measure.", "bold")
        return
    moved, others = len(by_status.get("moved", ())), sum(c.was != c.now for c in shared)
    yield plain(
        f"{moved} of {counted(len(shared), 'shared cell')} moved;"
        f" {counted(others, 'verdict')} changed.",
        "bold",
    )
    if moved:
        yield plain("Each cell is tested alone, so up to one in twenty can move by chance.")
    if others or moved:
        yield plain(CAVEAT, "italic")


def _measures(first: RunTables, second: RunTables) -> Iterator[RenderableType]:
    """Those of the trained maps, set against each other as cells are."""
    names = {"measure": "metric", "mean": "retained"}
    names |= {"ci_low": "retained_low", "ci_high": "retained_high"}
    a, b = (
        result.measures.query("randomization == 'none'").rename(columns=names).assign(verdict="")
        for result in (first, second)
    )
    if a.empty or b.empty or not (shared := records(changes(a, b, least=0))):
        return
    rows = []
    for cell in (cell for cell in shared if cell.status != "same"):
        places = places_for([cell.before, cell.after])
        figures = number(cell.before, places), number(cell.after, places)
        change = with_interval(cell.change, cell.low, cell.high, places)
        rows.append([cell.explainer, cell.view, cell.metric, *figures, change])
    title = f"{len(rows)} of {counted(len(shared), 'shared measure')} of the trained maps moved."
    headings = "explainer", "view", "measure", "first", "second", "change"
    yield from section(title, *([table(headings, rows)] if rows else []))


def _row(cell: Any) -> list[Any]:
    figures = outcome_cell(cell.before, cell.was), outcome_cell(cell.after, cell.now)
    return [cell.stage, cell.metric, *figures, with_interval(cell.change, cell.low, cell.high)]


def _places(cells: list[Any]) -> Iterator[str]:
    for names, row in grouped(cells, *CELL[:3]).items():
        stages = dict[str, list[str]]()
        for stage, alike in grouped(row, "stage").items():
            stages.setdefault(joined(cell.metric for cell in alike), []).append(stage)
        where = (f"{metrics} at {joined(at)}" for metrics, at in stages.items())
        yield f"{', '.join(names)}: {'; '.join(where)}"


def _differences(first: RunTables, second: RunTables) -> Iterator[str]:
    """What differs in how the runs were made."""
    a, b = first.run, second.run
    yield ", ".join(
        f"{'same' if a['hashes'][part] == b['hashes'][part] else 'different'} {part}"
        for part in ("weights", "data")
    )
    if is_ranking(a) and is_ranking(b):
        was, now = (
            ", ".join(f"{k} ({view})" for k, view in r.recommended) for r in (first, second)
        )
        yield f"tier 1: {was or 'empty'}" + (
            " in both" if was == now else f"; then {now or 'empty'}"
        )
    for key in ("seed", "repeats", "threshold"):
        if a["suite"][key] != b["suite"][key]:
            yield f"{key}: {a['suite'][key]}, then {b['suite'][key]}"
    if task_of(a)["name"] == task_of(b)["name"]:
        yield from _other_options(task_of(a), task_of(b))
    for kind in ("explainers", "randomizations", "metrics", "measures"):
        earlier = {plugin["label"]: plugin for plugin in a["suite"][kind]}
        for plugin in b["suite"][kind]:
            yield from _other_options(earlier.get(plugin["label"], plugin), plugin)


def _other_options(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    before, after = ({"name": plugin["name"], **plugin["options"]} for plugin in (old, new))
    for key in before | after:
        if before.get(key) != after.get(key):
            yield f"{new['label']}, {key}: {before.get(key)}, then {after.get(key)}"
