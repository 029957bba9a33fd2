"""A result in the terminal."""

import io
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from salcheck.report import facts, findings, measures
from salcheck.report.matrix import Matrix, matrices
from salcheck.report.tables import RunTables
from salcheck.report.text import STYLES, bullets, console, listing, plain, print_all, section, table
from salcheck.report.wording import number

LABEL_WIDTH, VIEW_WIDTH, CELL_WIDTH = 28, 11, 20


def as_text(result: RunTables) -> str:
    text = io.StringIO()
    show(result, console(file=text, force_jupyter=False, force_terminal=False))
    return text.getvalue().rstrip()


def show(result: RunTables, out: Console) -> None:
    print_all(_parts(result, out.width), out)


def verdict_cell(retained: float, verdict: str) -> Text:
    return plain(f"{number(retained):>5} {verdict:12}", STYLES.get(verdict, ""))


def _parts(result: RunTables, width: int) -> Iterator[RenderableType]:
    found = matrices(result)
    yield plain(facts.headline(result.run), "bold")
    if note := facts.reuse_note(result.run):
        yield plain(note)
    if plan := findings.plan(result.run):
        yield from section("Plan", listing(plan))
    if found:
        yield from ("", plain(f"{findings.PREMISE} {findings.RETAINED}"), "")
        yield listing(findings.glossary(result))
    else:
        yield from ("", plain(findings.NOTHING))
    for matrix in found:
        tables = _tables(matrix, width)
        yield from section(matrix.randomization, *tables, caption=f" {matrix.caption}")
    for title, rows in measures.tables(result, found[0]).items() if found else ():
        caption = f": {measures.caption(found[0])}"
        yield from section(title, table(measures.HEADINGS, rows), caption=caption)
    yield from section(findings.title(found), listing(findings.by_explainer(result, found)))
    problems = [f"{p.plugin} {p.status}: {p.reason}" for p in result.problems.itertuples()]
    failed = (result.problems["status"] == "failed").any()
    for title, lines, style in (
        ("Notes", findings.remarks(result, found), ""),
        ("Warnings", result.run["warnings"], "yellow"),
        ("Not computed", problems, "red" if failed else ""),
        ("Requirements", [f"Not met: {line}" for line in result.unmet], "red"),
    ):
        if lines:
            yield from section(title, bullets(lines, style))
    yield from ("", plain(findings.CAVEAT, "italic"))


def _tables(matrix: Matrix, width: int) -> Iterator[Table]:
    """As many metrics side by side as fit."""
    label = min(LABEL_WIDTH, max(cell_len(explainer) for explainer, _ in matrix.rows))
    across = max(1, (width - label - VIEW_WIDTH) // CELL_WIDTH)
    for start in range(0, len(matrix.metrics), across):
        shown = slice(start, start + across)
        rows = (
            [*map(plain, names), *(verdict_cell(c.retained, c.verdict) for c in cells[shown])]
            for names, cells in matrix.rows.items()
        )
        made = table(["explainer", "view", *matrix.metrics[shown]], rows)
        made.columns[0].max_width = LABEL_WIDTH
        for column in made.columns[2:]:
            column.max_width = CELL_WIDTH - 2
        yield made
