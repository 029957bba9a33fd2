"""The numbers in a table, whichever marks they have for decimals and thousands."""

from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError
from salcheck.inputs.sheets import Sheet

if TYPE_CHECKING:
    from pandas import Series


def read_numbers(
    sheet: Sheet, columns: list[str], rows: Indices, decimal: str | None
) -> tuple[NDArray[np.float64], str | None]:
    """These cells, with NaN for those that hold no number, and the decimal mark that was used."""
    import pandas as pd

    frame = sheet.frame[columns]
    if frame.select_dtypes(exclude=["number", "bool"]).empty:
        return frame.iloc[rows].to_numpy(dtype=np.float64, na_value=np.nan), decimal
    stored, cells = _cells(sheet, columns)
    decimal = decimal or _proven_mark(cells) or _usual_mark(cells, sheet)
    cells = cells.iloc[np.arange(len(cells)).reshape(frame.shape)[rows].ravel()]
    thousands = "," if decimal == "." else "."
    grouped = cells.str.fullmatch(_grouped(thousands + " '", decimal))
    cells = cells.mask(grouped, cells.str.replace(f"[{thousands} ']", "", regex=True))
    cells = cells.mask(cells.str.contains(thousands, regex=False), "")
    cells = cells.str.replace(decimal, ".").replace({"true": "1", "false": "0"})
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isnan(stored[rows]), values.reshape(len(rows), -1), stored[rows]), decimal


def decimal_mark(sheet: Sheet, column: str) -> str | None:
    """The mark that the column proves, or else the usual one if the whole table fits that."""
    cells = _cells(sheet, [column])[1]
    if not cells.str.contains("[.,]").any():
        return None
    return _proven_mark(cells) or _usual_mark(_cells(sheet, sheet.columns)[1], sheet)


def _cells(sheet: Sheet, columns: list[str]) -> tuple[NDArray[np.float64], Series]:
    """What is stored as a number, and so has no mark to misread; and the text of other cells."""
    import pandas as pd

    frame = sheet.frame[columns]
    stored = np.full(frame.shape, np.nan)
    if sheet.separator is None:
        stored[:] = frame.astype(object).map(lambda x: x if isinstance(x, Real) else np.nan)
    texts = np.where(np.isnan(stored), frame.astype("string").fillna(""), "")
    cells = pd.Series(texts.ravel(), dtype="string")
    return stored, cells.str.normalize("NFKC").str.replace("\u2212", "-").str.lower()


def _grouped(thousands: str, decimal: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{decimal}]\d*)?"


def _numbers_with(mark: str, cells: Series) -> Series:
    numbers = cells[cells.str.fullmatch(r"[-+]?[\d.,' ]*\d(?:e[-+]?\d+)?")]
    return numbers[numbers.str.contains(mark, regex=False)]


def _proven_mark(cells: Series) -> str | None:
    """The mark that some cell proves, as 1,5 does and 1,234 does not."""
    proofs = {
        mark: (~_numbers_with(mark, cells).str.fullmatch(_grouped(mark, other))).sum()
        for mark, other in (".,", ",.")
    }
    return max(proofs, key=lambda mark: proofs[mark]) if any(proofs.values()) else None


def _usual_mark(cells: Series, sheet: Sheet) -> str:
    """Where semicolons part the cells, the comma is the custom; elsewhere the point is."""
    usual, unusual = (",", ".") if sheet.separator == ";" else (".", ",")
    if len(doubtful := _numbers_with(unusual, cells)):
        raise SalcheckError(
            f"{sheet.origin}: the {unusual!r} in {doubtful.iloc[0]!r} may mark decimals or "
            'thousands. Set decimal = "," or decimal = ".".'
        )
    return usual
