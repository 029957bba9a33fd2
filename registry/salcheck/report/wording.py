"""Numbers, lists and users' text, written the same way in every kind of output."""

import math
from collections.abc import Iterable


def printable(value: object) -> str:
    """One line, without the control characters that a terminal or a typesetter would obey."""
    return "".join(c if c.isprintable() else " " for c in str(value))


def number(value: float) -> str:
    """Two decimals; a dash for NaN."""
    if math.isnan(value):
        return "-"
    return f"{value:z.2f}" if abs(value) < 1e4 else f"{value:.2e}"


def interval(low: float, high: float) -> str:
    return "" if math.isnan(low + high) else f"[{number(low)}, {number(high)}]"


def with_interval(value: float, low: float, high: float) -> str:
    return f"{number(value)} {interval(low, high)}".rstrip()


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending * (count != 1)}"


def joined(words: Iterable[str]) -> str:
    """`a, b and c`."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def shortened(label: str, length: int) -> str:
    """Both ends of a long label, since layers and options differ at the end."""
    label, head = printable(label), length // 3
    return label if len(label) <= length else f"{label[:head]}…{label[head + 1 - length :]}"
