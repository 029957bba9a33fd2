"""The columns of a table that are the model's features, as numbers."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from salcheck.data.arrays import LABEL_NAMES
from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, suggest
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.names import fold, is_unnamed, words
from salcheck.inputs.numerals import read_numbers
from salcheck.inputs.sheets import Sheet

_NEVER_FEATURES = ("index", "id", "split")
_DOUBTFUL = re.compile(r"(.*_)?(id|idx|index|label|labels|target|split)|group|fold|subject|patient")


def is_bookkeeping(column: str, table: DataTable) -> bool:
    """Whether a column says something about the sample, and so is not a feature."""
    claimed = [name for name in (*_label_columns(table), table.group) if name]
    return is_unnamed(column) or fold(column) in (*_NEVER_FEATURES, *map(fold, claimed))


def _label_columns(table: DataTable) -> list[str]:
    return [name.removeprefix(f"{table.inputs}:") for name in table.label_names]


def feature_columns(sheet: Sheet, table: DataTable) -> list[str]:
    """The columns to feed to the model, in its order."""
    if table.features:
        columns = [sheet.require(name) for name in table.features]
        if taken := [name for name in _label_columns(table) if sheet.find(name) in columns]:
            raise SalcheckError(f"{taken[0]!r} holds the labels. Take it out of `features`.")
        return columns
    ignored = [sheet.require(name) for name in table.ignore or []]
    columns = [c for c in sheet.columns if c not in ignored and not is_bookkeeping(c, table)]
    for column in columns:
        name = words(column)
        is_coordinate = name == "y" and sheet.find("x") and table.labels
        if _DOUBTFUL.fullmatch(name) or (name in LABEL_NAMES and not is_coordinate):
            raise SalcheckError(
                f"the column {column!r} of {sheet.origin} does not look like a feature. Name it as "
                f'`labels` or `group`, leave it out with ignore = ["{column}"], or list the '
                "model's columns in `features`."
            )
    if not columns:
        raise SalcheckError(f"{sheet.origin} has no columns left to use as features.")
    return columns


def training_order(training: list[str], explained: list[str]) -> list[int] | None:
    """For each explained feature, its place among the training features. None if no move is due."""
    if training == explained:
        return None
    spell: Callable[[str], str] = fold if len(set(map(fold, explained))) == len(explained) else str
    have, need = [spell(name) for name in training], [spell(name) for name in explained]
    if sorted(have) == sorted(need) and len(set(have)) == len(have):
        return [have.index(name) for name in need]
    if any(names == [str(at) for at in range(len(names))] for names in (training, explained)):
        return None  # pandas numbers the columns that have no names.
    if missing := [name for name in explained if spell(name) not in have]:
        raise SalcheckError(
            f"it lacks the feature {missing[0]!r} of the explained samples. "
            f"{suggest(missing[0], training)} Give both the same columns."
        )
    if extra := [name for name in training if spell(name) not in need]:
        raise SalcheckError(
            f"its column {extra[0]!r} is not a feature of the explained samples. Remove it, name "
            "it as `labels` or `group` in [training], or list the model's `features` in [data]."
        )
    twice = Counter(have + need).most_common(1)[0][0]
    raise SalcheckError(f"two features are named {twice!r}, so they cannot be matched. Rename one.")


def read_features(
    sheet: Sheet, columns: list[str], rows: Indices, decimal: str | None
) -> NDArray[np.float64]:
    """These rows and columns as numbers. The first cell that is not a number is an error."""
    numbers, decimal = read_numbers(sheet, columns, rows, decimal)
    for row, column in np.argwhere(~np.isfinite(numbers))[:1]:
        cell = str(sheet.frame[columns[column]].iloc[rows[row]])
        found = f"holds {cell!r}, which is not a finite number" if cell else "is empty"
        mark = " (this file has decimal commas)" if decimal == "," and "." in cell else ""
        is_text = cell and not mark and np.isnan(numbers[:, column]).all()
        remedy = "Name it as `labels` or `group`" if is_text else "Correct the cell"
        raise SalcheckError(
            f"{sheet.place(rows[row])}: the column {columns[column]!r} {found}{mark}. {remedy}, "
            f'or set ignore = ["{columns[column]}"] if the model does not take this column.'
        )
    return numbers
