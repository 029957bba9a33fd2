"""What the metadata says about the splits. No sample is read here."""

import hashlib
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from salcheck.digest import digest
from salcheck.errors import SalcheckError, located, suggest
from salcheck.inputs.data import DataTable, groups_by_split
from salcheck.inputs.metadata import Metadata, label_column
from salcheck.inputs.names import fold
from salcheck.inputs.paths import find_entry, reading
from salcheck.inputs.selection import split_names
from salcheck.inputs.sheets import SHEET_SUFFIXES
from salcheck.inputs.sources import Folder, open_source
from salcheck.inputs.text_files import JSON_SUFFIXES
from salcheck.saving import checksum


def looks_like_test(split: str | None) -> bool:
    name = fold(split or "")
    words = any(word.startswith("test") for word in name.split("_"))
    return words or name.replace("_", "").startswith(("holdout", "heldout"))


def file_hash(path: Path) -> str:
    """Of a file's bytes, which are not decoded. In a table, line ends are left out."""
    with reading(path), path.open("rb") as file:
        if path.suffix.lower() in SHEET_SUFFIXES:
            return checksum(b"\n".join(file.read().splitlines()))
        if path.suffix.lower() in JSON_SUFFIXES:
            return hashlib.sha256(file.read().replace(b"\r\n", b"\n")).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


class Splits:
    def __init__(self, table: DataTable, base: Path) -> None:
        self._table, self._base = table, base
        self._metadata = Metadata(open_source(table, base), table, base)
        self._rows = self._metadata.described()

    @cached_property
    def _of_rows(self) -> NDArray[np.object_]:
        if not self._metadata.has("split"):
            return np.full(len(self._rows), "", dtype=object)
        return split_names(self._metadata.column("split").values[self._rows])

    def require(self, key: str, split: str) -> None:
        if not (known := sorted(set(self._of_rows) - {""})):
            raise SalcheckError(
                "data: an ablation needs training, validation and test samples. Give the metadata"
                " a `split` column."
            )
        if split not in known:
            raise SalcheckError(
                f"{key}: no sample is in the split {split!r}. {suggest(split, known)}"
            )

    def refuse_leaks(self, pair: list[str]) -> None:
        """Only the two splits of `pair` may share groups."""
        groups = groups_by_split(self._table, self._base)
        for first, second in combinations(groups, 2):
            if {first, second} != set(pair) and (shared := groups[first] & groups[second]):
                more = f", as are {len(shared) - 1} more" if len(shared) > 1 else ""
                paired = looks_like_test(first) and looks_like_test(second)
                raise SalcheckError(
                    f"data.group: {self._table.group} {min(shared)!r} is in both {first!r} and"
                    f" {second!r}{more}. Keep each group in one split"
                    + (", or declare the pair as ablation.test and .corrupted." if paired else ".")
                )

    def hash(self, sealed: list[str]) -> str:
        """Of each sample's split, group and label, and of the files that hold `sealed` splits."""
        table, metadata = self._table, self._metadata
        with located("data"):
            groups = metadata.column(table.group, ("group", "groups")) if table.group else None
            columns = [each for each in (groups, label_column(metadata, table)) if each]
        described = [self._rows, self._of_rows, *(each.values[self._rows] for each in columns)]
        files = self._files(sealed) if sealed and table.inputs else []
        return digest([each.astype(str).tolist() for each in described], *map(file_hash, files))

    def _files(self, splits: list[str]) -> list[Path]:
        if isinstance(folder := self._metadata.source.inputs, Folder):
            rows = self._rows[np.isin(self._of_rows, splits)]
            return [folder.path / folder.names[row] for row in rows]
        return [find_entry(str(self._table.inputs), self._base)[0]]
