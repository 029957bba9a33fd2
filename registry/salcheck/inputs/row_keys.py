"""Which row of a table belongs to which sample, by the ids and row numbers that it carries."""

import re
from collections.abc import Sequence

import numpy as np

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError
from salcheck.inputs.names import is_unnamed, whole_number, words
from salcheck.inputs.sheets import Sheet

Placed = tuple[Sheet, Indices]
"""A table and, for each sample, its row in it or -1."""

_USE_INDEX = "Give it a column `index` with each sample's row in the inputs, counted from 0."


def by_shared_key(sheet: Sheet, known: Sequence[Placed], inputs: object) -> Indices | None:
    """Match by a column that a table of the samples has too, if there is one."""
    for other, other_rows in known:
        if (column := sheet.find("id")) and (shared := other.find("id")):
            return _joined(sheet, column, other, _keys(other, shared, other_rows))
    if not isinstance(inputs, Sheet):
        return None
    # A table of features keeps the row numbers of the table that it was drawn from.
    everyone = np.arange(len(inputs))
    for column, shared in (
        (sheet.find("index"), inputs.find("index")),
        (_unnamed(sheet), _unnamed(inputs)),
    ):
        if column is None or shared is None or _counts_up(keys := _keys(inputs, shared, everyone)):
            continue
        own = _keys(sheet, column, np.arange(len(sheet)))
        if len(own) > len(keys) or not _counts_up(own):
            return _joined(sheet, column, inputs, keys)
        if set(own) == set(keys):
            raise SalcheckError(
                f"{sheet.origin} and {inputs.origin} have the same row numbers in another order. "
                "To match by them, name that column `id` in both. To match by order, remove it."
            )
    return None


def by_row_numbers(sheet: Sheet, count: int, inputs: object) -> Indices | None:
    """Match by the column that holds the samples' rows, if there is one."""
    if column := sheet.find("index"):
        rows = [whole_number(cell) for cell in sheet.text(column)]
        for at, row in enumerate(rows):
            if row is None or not 0 <= row < count:
                raise SalcheckError(
                    f"{sheet.place(at)}: the index {sheet.text(column)[at]!r} is not a row of the "
                    f"inputs, which are counted from 0 to {count - 1}."
                )
        return inverted(np.array(rows), count, sheet, column)
    found = _numberings(sheet, count)
    if not found:
        return None
    (column, samples), *others = found.items()
    for other, other_samples in others:
        if not np.array_equal(samples, other_samples):
            raise SalcheckError(
                f"in {sheet.origin}, {_called(column)} and {_called(other)} both look like row "
                "numbers, but they disagree. Name the one that holds each sample's row `index` "
                "(counted from 0)."
            )
    in_order = np.arange(count)
    if isinstance(inputs, Sheet) and not np.array_equal(samples, in_order):
        # Features that were shuffled too: the numbers are those of a table that both came from.
        for other, numbers in _numberings(inputs, count).items():
            if np.array_equal(numbers, samples):
                return in_order
            if not np.array_equal(numbers, in_order):
                raise SalcheckError(
                    f"{_called(column)} of {sheet.origin} may hold rows of {inputs.origin}, or "
                    f"values of {_called(other)} there. For rows (counted from 0), name it "
                    "`index`; for values, name both columns `id`."
                )
    return inverted(samples, count, sheet, column)


def inverted(samples: Indices, count: int, sheet: Sheet, column: str) -> Indices:
    """From the sample of each row to the row of each sample."""
    sheet_rows = np.full(count, -1)
    for at, sample in enumerate(samples):
        if sheet_rows[sample] >= 0:
            raise _repeated(sheet, column, at, sheet_rows[sample])
        sheet_rows[sample] = at
    return sheet_rows


def check_agreement(sheet: Sheet, sheet_rows: Indices, known: Sequence[Placed]) -> None:
    """Refuse a match that gives a sample one `*_id` here and another in an earlier table."""
    for other, other_rows in known:
        for column in sheet.columns:
            if not words(column).endswith("_id") or not (shared := other.find(column)):
                continue
            own, theirs = _keys(sheet, column, sheet_rows), _keys(other, shared, other_rows)
            present = set(theirs)
            for row, mine, their in zip(sheet_rows, own, theirs, strict=True):
                if mine and their and mine != their and mine in present:
                    raise SalcheckError(
                        f"{sheet.place(row)} has the {column} {mine!r}, but its sample has "
                        f"{their!r} in {other.origin}. Put both in one order, or give both a "
                        "column `id` to match by."
                    )


def _numberings(sheet: Sheet, count: int) -> dict[str, Indices]:
    """The columns that hold row numbers."""
    columns = [c for c in sheet.columns if is_unnamed(c) or c == sheet.find("id")]
    return {c: rows for c in columns if (rows := _row_numbers(sheet, c, count)) is not None}


def _row_numbers(sheet: Sheet, column: str, count: int) -> Indices | None:
    """The column, counted from 0. None unless it holds distinct rows of the inputs."""
    numbers = [whole_number(cell) for cell in sheet.text(column)]
    distinct = {number for number in numbers if number is not None}
    if len(distinct) + numbers.count(None) < len(numbers) or 2 * len(distinct) <= len(numbers):
        return None
    low, high = min(distinct), max(distinct)
    starts = [start for start in (0, 1) if start <= low and high < start + count]
    if not starts:
        return None
    if None in numbers:
        if any(all(n in (None, at + start) for at, n in enumerate(numbers)) for start in starts):
            return None  # They are in order, so the gaps change nothing.
        at = numbers.index(None)
        raise SalcheckError(
            f"{sheet.place(at)}: {_called(column)} holds row numbers, but here "
            f"{sheet.text(column)[at]!r}. Correct the cell."
        )
    if len(numbers) < count:
        short = f"{sheet.origin} has {len(numbers)} rows for {count} samples, and {_called(column)}"
        if low <= 1 and high - low + 1 == len(numbers) and high < count:
            raise SalcheckError(f"{short} does not show which are left out. {_USE_INDEX}")
        if len(starts) > 1:
            raise SalcheckError(f"{short} may count them from 0 or from 1. {_USE_INDEX}")
    return np.array([n - starts[0] for n in numbers if n is not None])


def _joined(sheet: Sheet, column: str, other: Sheet, keys: list[str]) -> Indices:
    """For each sample's key, the row that has it. One table may cover more than the other."""
    own = _keys(sheet, column, np.arange(len(sheet)))
    if own == keys:
        return np.arange(len(own))
    row_of: dict[str, int] = {}
    for at, key in enumerate(own):
        if not key:
            raise SalcheckError(f"{sheet.place(at)}: {_called(column)} is empty. Fill it in.")
        if row_of.setdefault(key, at) != at:
            raise _repeated(sheet, column, at, row_of[key])
    strangers, present = [key for key in keys if key and key not in row_of], set(keys)
    if (unused := [key for key in own if key not in present]) and (strangers or not any(keys)):
        raise SalcheckError(
            f"{sheet.origin} is matched to {other.origin} by {_called(column)}, but only the first "
            f"has {unused[0]!r} and only the second has {(strangers or keys)[0]!r}. Correct them, "
            f"or remove that column from {sheet.origin} to match by order."
        )
    return np.array([row_of.get(key, -1) for key in keys])


def _keys(sheet: Sheet, column: str, rows: Indices) -> list[str]:
    """Spreadsheets and pandas turn 007 into 7 and 7.0. As floats, long ids would collide."""
    cells = np.where(rows >= 0, sheet.text(column)[rows], "")
    return [re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", cell) for cell in cells]


def _counts_up(keys: list[str]) -> bool:
    return any(keys == [str(start + at) for at in range(len(keys))] for start in (0, 1))


def _unnamed(sheet: Sheet) -> str | None:
    return next(filter(is_unnamed, sheet.columns), None)


def _called(column: str) -> str:
    return f"the column {column!r}" if column else "the unnamed first column"


def _repeated(sheet: Sheet, column: str, at: int, earlier: int) -> SalcheckError:
    return SalcheckError(
        f"{sheet.place(at)} repeats the {column or 'row'} {sheet.text(column)[at]!r} of line "
        f"{sheet.frame.index[earlier]}. Keep one row for each sample."
    )
