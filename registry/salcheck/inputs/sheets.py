"""Tables as people save them."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from salcheck.errors import SalcheckError, suggest
from salcheck.inputs.names import fold, is_number
from salcheck.inputs.paths import decoding, reading

if TYPE_CHECKING:
    from pandas import DataFrame, Series

SHEET_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*SHEET_SUFFIXES, ".xlsx", ".parquet")
# The comma comes last: in a tie, it is the decimal mark.
SEPARATORS = "\t;|,"
_SAMPLED_LINES = 200
OTHER_ENCODING = (
    'Save it again as UTF-8, or name its encoding in [data]: encoding = "cp1252" for the plain CSV '
    'of a Western Excel, "utf-16" for its Unicode Text.'
)


@dataclass
class Sheet:
    """A table and its origin. The frame's index holds line numbers, for messages."""

    frame: DataFrame
    origin: str
    separator: str | None = None
    """Only for text files. In other tables, a number is stored as a number."""

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    def find(self, *names: str) -> str | None:
        """The column that has the first of these names to occur, in any spelling."""
        spelled = {fold(column): column for column in self.columns}
        found = (name if name in self.frame else spelled.get(fold(name)) for name in names)
        return next((column for column in found if column is not None), None)

    def require(self, name: str) -> str:
        if (column := self.find(name)) is None:
            raise SalcheckError(
                f"{self.origin} has no column {name!r}. {suggest(name, self.columns)}"
            )
        return column

    def text(self, column: str) -> NDArray[Any]:
        """A column as strings; an empty cell is an empty string."""
        cells: NDArray[Any] = _tidy(self.frame[column]).to_numpy(dtype=object)
        return cells

    def place(self, row: int) -> str:
        return f"{self.origin}, line {self.frame.index[row]}"


def read_sheet(
    path: Path,
    encoding: str,
    worksheet: str | None = None,
    header: bool | None = None,
    is_text: Callable[[str], bool] = lambda name: True,
) -> Sheet:
    """Read a table. In a CSV file, columns for which `is_text` is false may become numbers."""
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(path, worksheet, header)
    if worksheet:
        raise SalcheckError(f"{path.name} has no worksheets. Remove ':{worksheet}'.")
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    if path.suffix.lower() in (".xls", ".xlsm", ".xlsb", ".ods"):
        raise SalcheckError(f"{path.name} is not read. Save it as .xlsx or as CSV.")
    return _read_csv(path, encoding, header, is_text)


def as_sheet(columns: Any, origin: str) -> Sheet:
    """A DataFrame or a dict of columns, without its index."""
    import pandas as pd

    frame = pd.DataFrame(columns).rename(columns=str)
    return with_distinct_names(Sheet(frame.set_axis(range(1, len(frame) + 1)), origin))


def _read_parquet(path: Path) -> Sheet:
    import pandas as pd

    with decoding(f"{path.name} as a {path.suffix} file", "Save it again."):
        frame = pd.read_parquet(path)
    if frame.empty:
        raise SalcheckError(f"{path.name} is empty.")
    # The index becomes the columns that to_csv would write for it.
    names = ["" if name is None else name for name in frame.index.names]
    if names != [""] or not frame.index.equals(pd.RangeIndex(len(frame))):
        levels = [at for at, name in enumerate(names) if name not in frame]
        frame = frame.rename_axis(names).reset_index(levels, allow_duplicates=True)
    return as_sheet(frame, path.name)


def _read_workbook(path: Path, worksheet: str | None, header: bool | None) -> Sheet:
    import pandas as pd

    with (
        decoding(f"{path.name} as a {path.suffix} file", "Save it again."),
        # openpyxl warns of styles and extensions, which hold no values.
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        frames = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    filled = {name: frame for name, frame in frames.items() if not frame.empty}
    if worksheet and worksheet not in filled:
        raise SalcheckError(
            f"{path.name} has no worksheet {worksheet!r}. {suggest(worksheet, filled)}"
        )
    if not worksheet and len(filled) > 1:
        raise SalcheckError(
            f"{path.name} has the worksheets {', '.join(filled)}. Name one in `inputs` or "
            f'`metadata`, as in "{path.name}:{next(iter(filled))}".'
        )
    frame = filled[worksheet] if worksheet else next(iter(filled.values()), pd.DataFrame())
    rows = frame.head(_SAMPLED_LINES).apply(_tidy).to_numpy().tolist()
    start, names = _find_header(rows, header, path.name)
    frame = frame.iloc[start:].map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
    frame.index += 1
    return _without_padding(Sheet(frame, path.name), names)


def _read_csv(
    path: Path, encoding: str, header: bool | None, is_text: Callable[[str], bool]
) -> Sheet:
    import pandas as pd

    start, codec = 0, "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with reading(path, OTHER_ENCODING, encoding):
            with path.open(encoding=codec) as file:
                lines = list(islice(file, _SAMPLED_LINES))
            separator = max(SEPARATORS, key=lambda each: _evenness(_split(lines, each)))
            rows = _split(lines, separator)
            start, names = _find_header(rows, header, path.name)
            # Only with commas between the cells is it certain that 1.234 is not 1234.
            as_text = [at for at, name in enumerate(names) if separator != "," or is_text(name)]
            with path.open(encoding=codec) as file:
                for _ in islice(
                    csv.reader(file, delimiter=separator, skipinitialspace=True), start
                ):
                    pass
                frame = pd.read_csv(
                    file,
                    sep=separator,
                    names=range(len(names)),
                    dtype=dict.fromkeys(as_text, str),
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    low_memory=False,
                )
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + start), str(error))
        raise SalcheckError(f"{path.name} is not a regular table: {cause.strip()}") from error
    frame.index += start + 1
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = _tidy(frame[column])
    return _without_padding(Sheet(frame, path.name, separator), names)


def _split(lines: list[str], separator: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _evenness(rows: list[list[str]]) -> float:
    """How many rows have the most common number of cells. A single column counts half."""
    widths = Counter(len(row) for row in rows if any(row))
    return max((count if width > 1 else count / 2 for width, count in widths.items()), default=0)


def _find_header(rows: list[list[str]], header: bool | None, origin: str) -> tuple[int, list[str]]:
    """The number of rows above the data, and the names of the columns."""
    filled = [at for at, row in enumerate(rows) if any(row)]
    if not filled:
        raise SalcheckError(f"{origin} is empty.")
    width = max(len(row) for row in rows)
    if header is False:
        return filled[0], [str(column) for column in range(width)]
    uses = Counter(column for at in filled for column, cell in enumerate(rows[at]) if cell)
    # A title fills too few cells to be the header; pandas leaves the first name empty.
    needed = {column for column, count in uses.items() if column and 2 * count > len(filled)}
    full = (
        at for at in filled if needed <= {column for column, cell in enumerate(rows[at]) if cell}
    )
    at = next(full, filled[0])
    numbers = [cell for cell in rows[at] if is_number(cell)]
    counted = len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
    suspect = 2 * len(numbers) >= len(needed) + 1 or (numbers and at > filled[0])
    if header is None and suspect and not (counted and len(numbers) < len(needed) + 1):
        raise SalcheckError(
            f"{origin}, line {at + 1} should name the columns, but holds numbers such as "
            f"{numbers[0]}. Give every column a name; for `inputs`, you can instead set "
            "header = false if the line is data, or header = true if these are the names."
        )
    return at + 1, rows[at] + [""] * (width - len(rows[at]))


def _without_padding(sheet: Sheet, names: list[str]) -> Sheet:
    """Name the columns, and drop the empty rows and columns that spreadsheets leave."""
    frame = sheet.frame
    filled = frame.ne("")
    kept = [at for at, name in enumerate(names) if name or filled[at].any()]
    sheet.frame = frame = frame.loc[filled.any(axis=1), kept]
    if frame.empty:
        raise SalcheckError(f"{sheet.origin} has no rows below its header.")
    for at in kept[1:]:
        if not names[at]:
            quote = f", or put quotes around cells that hold {sheet.separator!r}"
            raise SalcheckError(
                f"{sheet.origin}, line {filled[at].idxmax()} has a value in column {at + 1}, which "
                f"has no name. Name it{quote if sheet.separator else ''}."
            )
    frame.columns = [names[at] for at in kept]
    first = frame.iloc[:, 0]
    if fold(first.iloc[-1]) in ("total", "totals", "sum") and first.eq(first.iloc[-1]).sum() == 1:
        raise SalcheckError(f"{sheet.place(-1)} is a row of totals, not a sample. Remove it.")
    return with_distinct_names(sheet)


def with_distinct_names(sheet: Sheet) -> Sheet:
    if twice := [name for name, count in Counter(sheet.columns).items() if count > 1]:
        raise SalcheckError(f"{sheet.origin} has two columns named {twice[0]!r}. Rename one.")
    return sheet


def _tidy(cells: Series) -> Series:
    return cells.astype("string").fillna("").str.normalize("NFC").str.strip()
