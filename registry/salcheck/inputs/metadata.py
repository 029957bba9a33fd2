"""What is known about each sample: tables and files, lined up with the source's rows."""

import re
from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path

import numpy as np

from salcheck.data.arrays import LABEL_NAMES
from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, located, suggest
from salcheck.inputs.arrays import ARRAY_SUFFIXES, open_array
from salcheck.inputs.columns import Column, column_of, column_of_values
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.file_names import FileNames, file_column
from salcheck.inputs.folders import Folder
from salcheck.inputs.names import fold, is_number
from salcheck.inputs.paths import find_entry
from salcheck.inputs.row_keys import (
    Placed,
    by_row_numbers,
    by_shared_key,
    check_agreement,
    inverted,
)
from salcheck.inputs.sheets import TABLE_SUFFIXES, Sheet, read_sheet
from salcheck.inputs.sources import Source

_FILE = re.compile(rf".*({'|'.join(map(re.escape, ARRAY_SUFFIXES + TABLE_SUFFIXES))})(:.+)?", re.I)


class Metadata:
    """The tables that describe a source. Samples that one of them leaves out are not used."""

    def __init__(self, source: Source, table: DataTable, base: Path) -> None:
        self.source, self.base, self.encoding = source, base, table.encoding
        self.count = len(source.inputs)
        self.sheets: list[Placed] = []
        with located("data.metadata"):
            for own in (source.inputs, source.metadata):
                if isinstance(own, Sheet):
                    self.check_length(own, own.origin, in_file_order=False)
                    indexed = own is source.metadata and own.find("index")
                    self.sheets.insert(
                        0, (own, self._line_up(own) if indexed else np.arange(len(own)))
                    )
            if table.metadata:
                path, worksheet = find_entry(table.metadata, base)
                sheet = read_sheet(path, self.encoding, worksheet)
                self.sheets.insert(0, (sheet, self._line_up(sheet)))

    def described(self) -> Indices:
        """The rows of the source that every table has a row for."""
        listed = np.ones(self.count, dtype=bool)
        for _, sheet_rows in self.sheets:
            listed &= sheet_rows >= 0
        return np.flatnonzero(listed)

    def has(self, name: str) -> bool:
        return any(sheet.find(name) for sheet, _ in self.sheets)

    def column(self, name: str, usual_names: Sequence[str] = ()) -> Column:
        """A column of the tables, or the values in the file of this name."""
        for sheet, sheet_rows in self.sheets:
            if column := sheet.find(name):
                return column_of(sheet, column, sheet_rows)
        if _FILE.fullmatch(name):
            return self._from_file(*find_entry(name, self.base), usual_names)
        if not self.sheets:
            raise SalcheckError(
                f'there is no table with a column {name!r}. Add metadata = "metadata.csv".'
            )
        origins = " or ".join(sheet.origin for sheet, _ in self.sheets)
        known = [column for sheet, _ in self.sheets for column in sheet.columns if column]
        raise SalcheckError(f"there is no column {name!r} in {origins}. {suggest(name, known)}")

    def check_length(self, rows: Sized, origin: str, in_file_order: bool = True) -> None:
        """Refuse rows that cannot be paired with the samples by their order."""
        if len(rows) != self.count:
            raise SalcheckError(
                f"{origin} has {len(rows)} rows, but there are {self.count} samples."
            )
        if in_file_order:
            self._check_file_order(origin)

    def _check_file_order(self, origin: str) -> None:
        if isinstance(folder := self.source.inputs, Folder):
            natural = sorted(folder.names, key=_natural_order)
            for plain, counted in zip(folder.names, natural, strict=True):
                if plain != counted:
                    raise SalcheckError(
                        f"{origin} names no files, and their order is in doubt: is {plain} before "
                        f"{counted}? Use a CSV with a `file` column, or zero-padded names."
                    )

    def _from_file(self, path: Path, entry: str | None, usual_names: Sequence[str]) -> Column:
        if path.suffix.lower() in ARRAY_SUFFIXES:
            array = open_array(path, entry, usual_names)
            self.check_length(array, path.name)
            return column_of_values(array[:])
        bare = read_sheet(path, self.encoding, header=False)
        if entry is None and len(bare.columns) == 1:
            values = bare.text(bare.columns[0])
            above, headers = max(1, len(values) - self.count), set(usual_names) - {"y"}
            is_extra = len(values) == self.count + 1 and not is_number(values[0])
            if is_extra or fold(values[above - 1]) in headers:
                bare.frame = bare.frame.iloc[above:]
            self.check_length(bare, path.name)
            return column_of(bare, bare.columns[0], np.arange(self.count))
        sheet = read_sheet(path, self.encoding)
        column = sheet.require(entry) if entry else sheet.find(*usual_names)
        if column is None:
            raise SalcheckError(
                f"{path.name} has the columns {', '.join(sheet.columns[:20])}. Name one, as in "
                f'"{path.name}:{sheet.columns[-1]}".'
            )
        return column_of(sheet, column, self._line_up(sheet))

    def _line_up(self, sheet: Sheet) -> Indices:
        """For each row of the source, its row in the sheet, or -1."""
        if self.source.names and (column := file_column(sheet)) is not None:
            files = FileNames(self.source.names)
            rows = [files.row(name, sheet.place(at)) for at, name in enumerate(sheet.text(column))]
            return inverted(np.array(rows), self.count, sheet, column)
        sheet_rows = by_shared_key(sheet, self.sheets, self.source.inputs)
        if sheet_rows is None:
            self._check_file_order(sheet.origin)
            sheet_rows = by_row_numbers(sheet, self.count, self.source.inputs)
        if sheet_rows is None:
            self.check_length(sheet, sheet.origin)
            sheet_rows = np.arange(self.count)
        check_agreement(sheet, sheet_rows, self.sheets)
        return sheet_rows


def _natural_order(name: str) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in name.split("/")]


def label_column(metadata: Metadata, table: DataTable) -> Column | None:
    """The labels that the table names, or else those that came with the source."""
    columns = [metadata.column(name, LABEL_NAMES) for name in table.label_names]
    if len(columns) > 1:
        joined = column_of_values(np.column_stack([c.numbers(table.decimal) for c in columns]))
        return replace(joined, sheet=columns[0].sheet, sheet_rows=columns[0].sheet_rows)
    if columns:
        return columns[0]
    if metadata.source.labels is None:
        return None
    column = column_of_values(metadata.source.labels)
    metadata.check_length(column.values, "the factory's 'labels'", in_file_order=False)
    return column


def group_column(metadata: Metadata, table: DataTable) -> Column | None:
    groups = metadata.column(table.group, ("group", "groups")) if table.group else None
    if groups and groups.values.ndim > 1:
        raise SalcheckError(
            f"expected a value for each sample, not the shape {list(groups.values.shape)}."
        )
    return groups
