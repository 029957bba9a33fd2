"""Files, found by the names that tables and other folders give them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from unicodedata import normalize

from salcheck.errors import SalcheckError
from salcheck.inputs.pictures import PICTURE_SUFFIXES
from salcheck.inputs.sheets import Sheet
from salcheck.inputs.volumes import VOLUME_SUFFIXES

_FILE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path"),
    *("image", "image_path", "image_name", "image_id"),
)
_SUFFIXES = PICTURE_SUFFIXES + VOLUME_SUFFIXES


class FileNames:
    """Finds a file by its path, by the end of its path, or without its extension."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.exact = {name: row for row, name in enumerate(names)}
        self.endings: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for row, name in enumerate(names):
            parts = _parts(name)
            for start in range(len(parts)):
                self.endings[parts[start:]].append(row)

    def matches(self, name: str) -> list[int]:
        """The files that share the longest ending with `name`, and do not contradict it."""
        if name in self.exact:
            return [self.exact[name]]
        parts = _parts(name)
        for start in range(len(parts)):
            rows = self.endings.get(parts[start:], [])
            if start:
                rows = [row for row in rows if _parts(self.names[row]) == parts[start:]]
            if rows:
                suffix = PurePosixPath(name).suffix.lower()
                return [
                    r for r in rows if suffix and self.names[r].lower().endswith(suffix)
                ] or rows
        return []

    def row(self, name: str, place: str) -> int:
        rows = self.matches(name)
        if not rows:
            raise SalcheckError(f"{place}: there is no file {name!r}. Add it or remove the row.")
        if len(rows) > 1:
            first, second = (self.names[row] for row in rows[:2])
            raise SalcheckError(f"{place}: {name!r} may be {first} or {second}. Give its path.")
        return rows[0]


def file_column(sheet: Sheet) -> str | None:
    """The column that names the samples' files."""
    by_content = [c for c in sheet.columns if sheet.text(c)[0].lower().endswith(_SUFFIXES)]
    # An `id` beside pictures is a file's name without its extension; row order would be a guess.
    return sheet.find(*_FILE_COLUMNS, *by_content, "name", "id")


def without_suffix(name: str) -> str:
    """`scan` for `scan.png` and `scan.nii.gz`."""
    return next((name[: -len(end)] for end in _SUFFIXES if name.lower().endswith(end)), name)


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(without_suffix(normalize("NFC", name).casefold().replace("\\", "/"))).parts
