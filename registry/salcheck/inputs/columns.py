"""What a table or an array says about each sample, such as its label or its group."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError
from salcheck.inputs.arrays import as_array
from salcheck.inputs.names import is_number
from salcheck.inputs.numerals import decimal_mark, read_numbers
from salcheck.inputs.sheets import Sheet


@dataclass
class Column:
    """A string for each sample, empty where there is none; or several numbers for each."""

    values: NDArray[Any]
    sheet: Sheet | None = None
    sheet_rows: Indices | None = None
    name: str | None = None
    one_hot: NDArray[Any] | None = None
    """The rows as written, where `values` holds the places of their ones."""

    def at(self, rows: Indices) -> Column:
        arrays = {key: getattr(self, key) for key in ("values", "sheet_rows", "one_hot")}
        return replace(self, **{key: a[rows] for key, a in arrays.items() if a is not None})

    def numbers(self, decimal: str | None) -> NDArray[Any]:
        """The values as numbers, with NaN for those that are none."""
        if self.one_hot is not None:
            return self.one_hot
        if self.values.ndim > 1:
            return self.values
        if self.sheet and self.sheet_rows is not None and self.name is not None:
            mark = decimal or decimal_mark(self.sheet, self.name)
            cells, _ = read_numbers(self.sheet, [self.name], self.sheet_rows, mark)
            return np.where(self.sheet_rows >= 0, cells[:, 0], np.nan)
        return np.array(
            [float(x.replace(",", ".")) if is_number(x) else np.nan for x in self.values]
        )

    def filled(self, samples: list[str], noun: str) -> NDArray[Any]:
        """The values, none of which may be empty. `samples` names them, for the message."""
        for at in np.flatnonzero(self.values == "")[:1]:
            raise SalcheckError(
                f"{self.place(int(at), samples)} has no {noun}. Give it one, or remove it."
            )
        return self.values

    def place(self, at: int, samples: list[str]) -> str:
        if self.sheet and self.sheet_rows is not None and self.sheet_rows[at] >= 0:
            return self.sheet.place(self.sheet_rows[at])
        return f"sample {samples[at]}"


def column_of_values(values: Any) -> Column:
    array = as_array(values)
    while array.ndim > 1 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1:
        text = (array.astype(int) if array.dtype == bool else array).astype(str).astype(object)
        return Column(np.where(array != array, "", text))
    if array.dtype.kind not in "biuf":
        raise SalcheckError(
            f"each sample has {list(array.shape[1:])} values of {array.dtype}. Give one value, or "
            "several numbers."
        )
    if array.ndim == 2:
        known = ~np.isnan(array).all(1)
        if np.isin(array[known], (0, 1)).all() and (array[known].sum(1) == 1).all():
            places = array.argmax(1).astype(str).astype(object)
            return Column(np.where(known, places, ""), one_hot=array)
    return Column(array)


def column_of(sheet: Sheet, column: str, sheet_rows: Indices) -> Column:
    values = np.where(sheet_rows >= 0, sheet.text(column)[sheet_rows], "")
    return Column(values, sheet, sheet_rows, column)
