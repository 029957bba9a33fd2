"""Numbers, lists and users' text, written the same way in every kind of output."""

import math
from collections.abc import Iterable

# A report has one word for each outcome. The tables' finer verdicts say why.
OUTCOMES = {
    "sensitive": "passes",
    "insensitive": "fails",
    "unchanged": "fails",
    "inconclusive": "undecided",
    "undefined": "undecided",
    "": "",
}


def printable(value: object) -> str:
    """One line, without the control characters that a terminal or a typesetter would obey."""
    return "".join(c if c.isprintable() else " " for c in str(value))


def number(value: float, places: int = 2) -> str:
    """A dash for NaN. An exponent where there would be too many digits."""
    if math.isnan(value):
        return "-"
    return f"{value:z.{places}f}" if abs(value) < 1e4 and places <= 5 else f"{value:z.2e}"


def places_for(values: Iterable[float]) -> int:
    """The decimals that give a column's larger values three digits."""
    sizes = sorted(abs(value) for value in values if 0 < abs(value) < math.inf)
    return max(0, 2 - math.floor(math.log10(sizes[len(sizes) // 2]))) if sizes else 2


def interval(low: float, high: float, places: int = 2) -> str:
    return "" if math.isnan(low + high) else f"[{number(low, places)}, {number(high, places)}]"


def with_interval(value: float, low: float, high: float, places: int = 2) -> str:
    return f"{number(value, places)} {interval(low, high, places)}".rstrip()


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending * (count != 1)}"


def ranged(counts: Iterable[int], noun: str) -> str:
    """`3 repeats`, or `3 to 10 repeats`."""
    least, *_, most = sorted(2 * list(counts))
    return f"{least} to " * (least < most) + counted(most, noun)


def joined(words: Iterable[str]) -> str:
    """`a, b and c`."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def shortened(label: str, length: int) -> str:
    """Both ends of a long label, since layers and options differ at the end."""
    label, head = printable(label), length // 3
    return label if len(label) <= length else f"{label[:head]}…{label[head + 1 - length :]}"
