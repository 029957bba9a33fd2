"""Tables of texts. A text stays as it is written, since masks count its characters."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from salcheck.errors import SalcheckError, suggest
from salcheck.inputs.names import fold
from salcheck.inputs.paths import reading
from salcheck.inputs.sheets import OTHER_ENCODING, SEPARATORS, Sheet, with_distinct_names

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HEADER_LINES = 20


def read_texts(path: Path, encoding: str, columns: list[str]) -> Sheet:
    """A CSV or JSON Lines file whose texts are in these columns."""
    import pandas as pd

    with reading(path, OTHER_ENCODING, encoding):
        content = path.read_bytes().decode("utf-8-sig" if encoding == "utf-8" else encoding)
    lines, separator = list(io.StringIO(content, newline="")), None
    if path.suffix.lower() in JSON_SUFFIXES:
        rows = _json_rows(lines, path.name)
    else:
        start, separator = _header(lines, columns[0], path.name)
        rows = _csv_rows(lines, start, separator, columns, path.name)
    if not rows:
        raise SalcheckError(f"{path.name} holds no texts.")
    frame = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    return Sheet(frame, path.name, separator)


def _json_rows(lines: list[str], origin: str) -> dict[int, Any]:
    rows = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                rows[number] = row = json.loads(line)
            except json.JSONDecodeError as error:
                row = error
            if not isinstance(row, dict):
                cause = f" ({row.msg})" if isinstance(row, json.JSONDecodeError) else ""
                raise SalcheckError(
                    f"{origin}, line {number} is not a JSON object{cause}. JSON Lines has one on"
                    ' each line, as {"text": "A fine film.", "label": 1}.'
                )
    return rows


def _header(lines: list[str], column: str, origin: str) -> tuple[int, str]:
    """The line that names the texts' column, and its separator. Texts may hold any of them."""
    known: list[str] = []
    for start, line in enumerate(lines[:_HEADER_LINES]):
        by_separator = {
            separator: next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            for separator in SEPARATORS[::-1]
        }
        separator = max(by_separator, key=lambda each: len(by_separator[each]))
        if fold(column) in map(fold, names := by_separator[separator]):
            return start, separator
        known = known or [name.strip()[:40] for name in names if name.strip()]
    raise SalcheckError(f"{origin} has no column {column!r}. {suggest(column, known)}")


def _csv_rows(
    lines: list[str], start: int, separator: str, texts: list[str], origin: str
) -> dict[int, Any]:
    import pandas as pd

    # Strictly, or one stray quote would swallow the rows after it.
    is_spaced = f"{separator} " in lines[start]
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=is_spaced, strict=True)
    rows, number = {}, start + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[number] = cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise SalcheckError(
            f"{origin}, line {number} is not regular CSV: {error}. Put a text that holds quotes"
            " between quotes, and double its own; or use JSON Lines."
        ) from error
    names = [name.strip() for name in rows.pop(start + 1)]
    kept = [at for at, name in enumerate(names) if name or not at]
    with_distinct_names(Sheet(pd.DataFrame(columns=[names[at] for at in kept]), origin))
    for number, cells in rows.items():
        for at in (at for at, cell in enumerate(cells) if cell.strip() and at not in kept):
            raise SalcheckError(
                f"{origin}, line {number} has a value in column {at + 1}, which has no name. Name"
                f" it, or put quotes around texts that hold {separator!r}."
            )
        cells += [""] * (len(names) - len(cells))
    read = [str if fold(name) in map(fold, texts) else str.strip for name in names]
    return {n: {names[at]: read[at](cells[at]) for at in kept} for n, cells in rows.items()}
