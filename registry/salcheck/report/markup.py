"""Tables as Markdown, LaTeX and CSV, in which users' text stays text."""

import re
from collections.abc import Callable

import pandas as pd

from salcheck.report.findings import CAVEAT, NOTHING, RETAINED
from salcheck.report.matrix import Matrix
from salcheck.report.wording import number, printable

_MARKDOWN = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {c: f"\\{c}" for c in "\\`*[]|$~#"}
_LATEX = (
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*`"}  # After `\\`, a bracket or star would be its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def as_markdown(matrices: list[Matrix]) -> str:
    parts = []
    for matrix in matrices:
        head, *body = _rows(matrix, _markdown, str)
        lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
        parts += [f"**{_markdown(matrix.randomization)}** {_markdown(matrix.caption)}"]
        parts += ["\n".join(lines)]
    return "\n\n".join([*parts, f"{RETAINED} {CAVEAT}" if matrices else NOTHING]) + "\n"


def as_latex(matrices: list[Matrix]) -> str:
    parts = []
    for matrix in matrices:
        rows = _rows(matrix, _latex, lambda text: re.sub(r"^-(?=\d)", "$-$", text))
        head, *body = (f"{' & '.join(row)} \\\\" for row in rows)
        judged = [RETAINED, CAVEAT] if matrix.judged else []
        caption = " ".join([f"{matrix.randomization} {matrix.caption}", *judged])
        lines = [
            *(
                r"\begin{table}",
                r"\centering\footnotesize\tabcolsep=4pt",
                rf"\caption{{{_latex(caption)}}}",
            ),
            rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{table}"),
        ]
        parts.append("\n".join(lines))
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *(parts or [NOTHING])]) + "\n"


def as_csv(table: pd.DataFrame) -> bytes:
    return str(table.map(_inert).to_csv(index=False, lineterminator="\r\n")).encode()


def _inert(value: object) -> object:
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def _rows(
    matrix: Matrix, label: Callable[[str], str], figure: Callable[[str], str]
) -> list[list[str]]:
    rows = [["explainer", "view", *map(label, matrix.metrics)]]
    for (explainer, view), cells in matrix.rows.items():
        texts = (f"{number(cell.retained)} {cell.verdict}".rstrip() for cell in cells)
        rows.append([label(explainer), view, *map(figure, texts)])
    return rows


def _markdown(text: str) -> str:
    escaped = printable(text).translate(str.maketrans(_MARKDOWN))
    # An underscore between letters is no emphasis, and most labels have one.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", escaped)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))
