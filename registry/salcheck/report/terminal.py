"""A result in the terminal."""

import io
from collections.abc import Iterator
from itertools import accumulate

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from salcheck.report import agreement, facts, findings, measures, scorecard
from salcheck.report.matrix import Matrix, matrices
from salcheck.report.sheet import Entry, Sheet
from salcheck.report.tables import RunTables
from salcheck.report.text import STYLES, bullets, console, listing, plain, print_all, section, table
from salcheck.report.wording import OUTCOMES, number

LABEL_WIDTH, VIEW_WIDTH, CELL_WIDTH, ENTRY_WIDTH = 30, 11, 20, 40
MARK_STYLES = {measures.BEST: "bold blue", measures.TIED: "blue", measures.RIVAL: "dark_orange"}


def as_text(result: RunTables) -> str:
    text = io.StringIO()
    show(result, console(file=text, force_jupyter=False, force_terminal=False))
    # The text may go to any file, and those of Windows have no character for a rule.
    return text.getvalue().rstrip().replace("─", "-")


def show(result: RunTables, out: Console) -> None:
    print_all(_parts(result, out.width), out)


def outcome_cell(retained: float, outcome: str) -> Text:
    return plain(f"{number(retained):>5} {outcome:9}", STYLES.get(outcome, ""))


def _parts(result: RunTables, width: int) -> Iterator[RenderableType]:
    found = matrices(result)
    yield plain(facts.headline(result.run), "bold")
    for index, line in enumerate(findings.answer(result, found)):
        yield plain(line, "" if index else "bold")
    if note := facts.reuse_note(result.run):
        yield plain(note)
    if plan := findings.plan(result.run):
        yield from section("Plan", listing(plan))
    if not result.scorecard.empty:
        yield from _scorecard(result, width)
    if found:
        premise = plain(f"{findings.PREMISE} {findings.RETAINED}")
        yield from section(findings.title(result, found), premise)
    if terms := findings.glossary(result, found):
        yield from ("", listing(terms))
    if found:
        yield from ("", listing(findings.by_explainer(result, found)))
    for matrix in found:
        tables = _tables(matrix, width)
        yield from section(matrix.randomization, *tables, caption=f" {matrix.caption}")
    for sheet in measures.sheets(result, found[:1], briefly=True) + agreement.instead_of(
        result, found
    ):
        yield from section(sheet.title, *_sheet_tables(sheet, width), caption=f". {sheet.caption}")
    listed, summed_up = findings.not_computed(result)
    problems = [f"{p.plugin} {p.status}: {p.reason}" for p in listed] + summed_up
    failed = (result.problems["status"] == "failed").any()
    for title, lines, style in (
        ("Notes", findings.remarks(result, found), ""),
        ("Warnings", result.run["warnings"], "yellow"),
        ("Not computed", problems, "red" if failed else ""),
        ("Requirements", [f"Not met: {line}" for line in result.unmet], "red"),
    ):
        if lines:
            yield from section(title, bullets(lines, style))
    yield from ("", plain(findings.caveat(result), "italic"))


def _scorecard(result: RunTables, width: int) -> Iterator[RenderableType]:
    """One line a row. The last criteria decide nothing, and are left out where there is no room."""
    sheet = scorecard.whole(result)
    lines = [["explainer", "view", *(heading.text for heading in sheet.headings)]]
    for names in map(scorecard.key, scorecard.leading(result)):
        entries = zip(lines[0][2:], sheet.rows[names], strict=True)
        lines.append(
            [
                *names,
                *(f"{e.text} {e.interval * (h == 'faithfulness')}".rstrip() for h, e in entries),
            ]
        )
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    count = max(6, sum(end - 2 <= width for end in accumulate(each + 2 for each in widths)))
    rows = (
        [plain(text, "bold" if line[2] == "1" else "") for text in line[:count]]
        for line in lines[1:]
    )
    made = table(lines[0][:count], rows)
    made.columns[0].max_width = max(12, width - sum(each + 2 for each in widths[1:count]))
    caption = ". Brackets hold 95% intervals; a dash is not computed. The page has every row."
    yield from section(sheet.title, made, caption=caption)
    if folded := scorecard.folded(result):
        yield from ("", listing(folded))
    yield from ("", listing(scorecard.terms(result, sheet.headings[: count - 2])))


def _tables(matrix: Matrix, width: int) -> Iterator[Table]:
    """As many metrics side by side as fit."""
    label = min(LABEL_WIDTH, max(cell_len(explainer) for explainer, _ in matrix.rows))
    across = max(1, (width - label - VIEW_WIDTH) // CELL_WIDTH)
    for start in range(0, len(matrix.metrics), across):
        shown = slice(start, start + across)
        rows = (
            [
                *map(plain, names),
                *(outcome_cell(c.retained, OUTCOMES[c.verdict]) for c in row[shown]),
            ]
            for names, row in matrix.rows.items()
        )
        made = table(["explainer", "view", *matrix.metrics[shown]], rows)
        made.columns[0].max_width = LABEL_WIDTH
        for column in made.columns[2:]:
            column.max_width = CELL_WIDTH - 2
        yield made


def _sheet_tables(sheet: Sheet, width: int) -> Iterator[RenderableType]:
    label = min(LABEL_WIDTH, max((cell_len(name) for name, _ in sheet.rows), default=0))
    entries = (entry for row in (sheet.headings, *sheet.rows.values()) for entry in row)
    widest = max(cell_len(line) for entry in entries for line in _entry(entry).plain.splitlines())
    widest = min(widest, ENTRY_WIDTH)
    for part in sheet.split(max(1, (width - max(label, 9) - VIEW_WIDTH) // (widest + 2))):
        rows = ([*map(plain, names), *map(_entry, row)] for names, row in part.rows.items())
        made = table(["explainer", "view", *map(_entry, part.headings)], rows)
        made.columns[0].max_width = LABEL_WIDTH
        for column in made.columns[2:]:
            column.max_width = widest
        yield from ("", made)


def _entry(entry: Entry) -> Text:
    text = (
        f"{entry.text} {entry.interval} {entry.mark}" if entry.interval else entry.text + entry.mark
    )
    first = plain(text.rstrip(), MARK_STYLES.get(entry.mark, ""))
    return Text("\n").join([first, *(plain(note, "dim") for note in entry.notes)])
