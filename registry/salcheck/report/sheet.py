"""A table of text, shaped once for the terminal, the page and the exports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Entry:
    """A heading or a value. The sheet's caption says what a `mark` means."""

    text: str
    interval: str = ""
    mark: str = ""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sheet:
    """`rows` has, for an explainer and view, an entry under each heading."""

    title: str
    caption: str
    headings: list[Entry]
    rows: dict[tuple[str, str], list[Entry]]

    def split(self, across: int) -> Iterator[Sheet]:
        """Into sheets of at most this many columns of values."""
        for start in range(0, len(self.headings), across):
            shown = slice(start, start + across)
            rows = {names: entries[shown] for names, entries in self.rows.items()}
            yield replace(self, headings=self.headings[shown], rows=rows)
