"""Tables as Markdown, LaTeX and CSV, in which users' text stays text."""

import re
from collections.abc import Iterator
from itertools import chain, groupby, zip_longest

import pandas as pd

from salcheck.report import agreement, findings, measures, scorecard
from salcheck.report.matrix import Matrix
from salcheck.report.matrix import matrices as all_matrices
from salcheck.report.sheet import Entry, Sheet
from salcheck.report.tables import RunTables
from salcheck.report.wording import OUTCOMES, interval, number, printable

# About as many small characters as fit beside the labels in the text of an article.
LATEX_WIDTH = 80
_MARKDOWN = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {c: f"\\{c}" for c in "\\`*[]|$~#"}
_LATEX = (
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*`"}  # After `\\`, a bracket or star would be its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "†": r"\dag{}"}
)


def as_markdown(result: RunTables, matrices: list[Matrix]) -> str:
    parts = list(map(_markdown_table, _sheets(result, matrices)))
    return "\n".join(parts or [_markdown(findings.without_verdicts(result)) + "\n"])


def scorecard_as_markdown(result: RunTables) -> str:
    return _markdown_table(scorecard.for_a_paper(result))


def scorecard_as_latex(result: RunTables) -> str:
    """One table with one line a row, which shrinks to the width of the text."""
    sheet = scorecard.for_a_paper(result)
    caption = sheet.caption.replace("Brackets hold", "Small numbers are the ends of", 1)
    head = ["explainer", "view", *(heading.text for heading in sheet.headings)]
    lines = [
        r"% Needs \usepackage{booktabs, graphicx}",
        r"\begin{table*}",
        r"\centering\footnotesize\tabcolsep=4pt\belowcaptionskip=4pt",
        rf"\caption{{\footnotesize {_latex(f'{sheet.title}. {caption}')}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(head)}}}",
        r"\toprule",
        rf"{' & '.join(head)} \\",
    ]
    # A rule parts the tiers, the rows that are out, and the controls.
    for _, rows in groupby(sheet.rows.items(), lambda item: item[1][0].text):
        lines.append(r"\midrule")
        for (explainer, view), entries in rows:
            name = _latex(explainer)
            name = rf"\textbf{{{name}}}" if entries[0].text == "1" else name
            lines.append(rf"{' & '.join([name, view, *map(_on_one_line, entries)])} \\[2pt]")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table*}"]) + "\n"


def as_latex(result: RunTables, matrices: list[Matrix]) -> str:
    parts = []
    for whole in _sheets(result, matrices):
        entries = chain(whole.headings, *whole.rows.values())
        widest = max(len(line) for e in entries for line in (e.text, e.interval, *e.notes))
        for index, sheet in enumerate(whole.split(max(1, LATEX_WIDTH // (widest + 4)))):
            caption = f"{sheet.title}, continued." if index else f"{sheet.title}. {sheet.caption}"
            lines = [
                r"\begin{table}",
                r"\centering\footnotesize\tabcolsep=4pt\belowcaptionskip=4pt",
            ]
            lines += [rf"\caption{{{_latex(caption)}}}"]
            lines += [rf"\begin{{tabular}}{{l{'c' * len(sheet.headings)}}}", r"\toprule"]
            lines += [*_latex_lines([Entry("explainer"), *sheet.headings]), r"\midrule"]
            for (explainer, view), row in sheet.rows.items():
                lines += _latex_lines([Entry(explainer, notes=(view,)), *row])
                lines[-1] += "[2pt]"
            parts.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"]))
    parts = parts or [_latex(findings.without_verdicts(result))]
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *parts]) + "\n"


def table_files(result: RunTables) -> dict[str, str]:
    found, files = all_matrices(result), {}
    if not result.scorecard.empty:
        files["scorecard.md"] = scorecard_as_markdown(result)
        files["scorecard.tex"] = scorecard_as_latex(result)
    return files | {"matrix.md": as_markdown(result, found), "matrix.tex": as_latex(result, found)}


def as_csv(table: pd.DataFrame) -> bytes:
    return str(table.map(_inert).to_csv(index=False, lineterminator="\r\n")).encode()


def _inert(value: object) -> object:
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def _sheets(result: RunTables, matrices: list[Matrix]) -> list[Sheet]:
    own = [_of_matrix(result, matrix) for matrix in matrices]
    return [*own, *measures.sheets(result, matrices), *agreement.instead_of(result, matrices)]


def _of_matrix(result: RunTables, matrix: Matrix) -> Sheet:
    rows = {
        names: [
            Entry(
                f"{number(cell.retained)} {OUTCOMES[cell.verdict]}".rstrip(),
                interval(cell.retained_low, cell.retained_high),
                notes=(f"{cell.undefined} undefined",) * bool(cell.undefined),
            )
            for cell in cells
        ]
        for names, cells in matrix.rows.items()
    }
    rule = findings.rule(result.run)
    judged = [findings.RETAINED, rule, findings.CAVEAT] if matrix.judged else []
    caption = " ".join(
        [matrix.description, f"Brackets hold {matrix.level} intervals.", *judged]
    ).lstrip()
    title = f"Retained under {matrix.randomization} {matrix.scope}"
    return Sheet(title, caption, list(map(Entry, matrix.metrics)), rows)


def _markdown_table(sheet: Sheet) -> str:
    head = ["explainer", "view", *map(_in_markdown, sheet.headings)]
    body = ([*map(_markdown, k), *map(_in_markdown, row)] for k, row in sheet.rows.items())
    lines = [f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body)]
    return f"**{_markdown(sheet.title)}.** {_markdown(sheet.caption)}\n\n{''.join(lines)}"


def _on_one_line(entry: Entry) -> str:
    """The ends of an interval stand as a subscript and a superscript."""
    text = _latex(": ".join([entry.text, *entry.notes]))
    low, _, high = entry.interval.strip("[]").partition(", ")
    return rf"{text}\,$_{{\mathrm{{{low}}}}}^{{\mathrm{{{high}}}}}$" if entry.interval else text


def _in_markdown(entry: Entry) -> str:
    text = _markdown(entry.text + entry.mark)
    notes = f"({_markdown('; '.join(entry.notes))})" if entry.notes else ""
    is_best = entry.mark == measures.BEST
    return " ".join(filter(None, [f"**{text}**" if is_best else text, entry.interval, notes]))


def _latex_lines(entries: list[Entry]) -> Iterator[str]:
    """Intervals and notes go below their values, in small type."""
    columns = []
    for entry in entries:
        text = _latex(entry.text + entry.mark)
        below = map(_latex, filter(None, [entry.interval, *entry.notes]))
        first = rf"\textbf{{{text}}}" if entry.mark == measures.BEST else text
        columns.append([first, *(rf"{{\scriptsize {line}}}" for line in below)])
    for line in zip_longest(*columns, fillvalue=""):
        yield rf"{' & '.join(line)} \\"


def _markdown(text: str) -> str:
    escaped = printable(text).translate(str.maketrans(_MARKDOWN))
    # An underscore between letters is no emphasis, and most labels have one.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", escaped)


def _latex(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))
    return re.sub(r"(?:^|(?<= )|(?<=\{\[\}))-(?=\d)", "$-$", escaped)
