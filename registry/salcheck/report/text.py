"""Terminal output within 100 columns, in which users' text is never read as markup."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from salcheck.report.wording import printable

WIDTH = 100
STYLES = {"passes": "blue", "fails": "dark_orange"}
IN_ASCII = {"²": "^2", "†": "+", "×": "x", "…": "..."}  # noqa: RUF001


def console(**options: Any) -> Console:
    made = Console(markup=False, highlight=False, emoji=False, **options)
    made.width = min(made.width, WIDTH) if made.is_terminal else WIDTH
    return made


def plain(value: object, style: str = "") -> Text:
    return Text("".join(map(_encodable, printable(value))), style)


def _encodable(character: str) -> str:
    """Spelled out if standard output lacks it. That comes before the layout, which it widens."""
    try:
        character.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return IN_ASCII.get(character) or character.encode("ascii", "backslashreplace").decode()
    return character


def table(headings: Iterable[str | Text], rows: Iterable[Iterable[str | Text]] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(heading if isinstance(heading, Text) else plain(heading), overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return made


def section(title: str, *body: RenderableType, caption: str = "") -> list[RenderableType]:
    return ["", plain(title, "bold") + plain(caption), *body]


def listing(rows: Mapping[str, str | list[str]]) -> Table:
    """Terms, each beside its wrapped text or lines."""
    made = Table.grid(padding=(0, 2))
    made.add_column(overflow="fold", max_width=32)
    made.add_column(overflow="fold")
    for term, text in rows.items():
        lines = map(plain, [text] if isinstance(text, str) else text)
        made.add_row(plain(term, STYLES.get(term, "bold")), Text("\n").join(lines))
    return made


def bullets(lines: Iterable[str], style: str = "") -> Table:
    made = Table.grid(padding=(0, 1))
    made.add_column(no_wrap=True)
    made.add_column(overflow="fold")
    for line in lines:
        made.add_row("-", plain(line, style))
    return made


def print_all(parts: Iterable[RenderableType], out: Console) -> None:
    """Print without the spaces that pad the ends of lines."""
    for part in parts:
        for segments in out.render_lines(part, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            out.print(line, soft_wrap=True)
