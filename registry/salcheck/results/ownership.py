"""Which files in a folder salcheck wrote. It replaces and removes no others."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import pandas as pd

from salcheck.errors import SalcheckError
from salcheck.report.markup import as_csv
from salcheck.saving import checksum, write_atomically

FILE_LIST = ".salcheck-files.csv"
_UNKNOWN = "0" * 16


class OwnFiles:
    """A list in the folder has a line for each file written: its checksum, then its name."""

    def __init__(self, folder: Path, list_name: str = FILE_LIST) -> None:
        self._folder, self._list = folder, folder / list_name
        if self._list.is_file():
            lines = self._list.read_text(encoding="utf-8", errors="replace").splitlines()
            self._written = {(line[:16], line[17:]) for line in lines}
        else:
            self._written = set(_without_a_list(folder))

    def refuse_others(self, names: Iterable[str]) -> None:
        """Stop if one of these names is taken by a file that salcheck never wrote."""
        known = {name for _, name in self._written}
        for path in (self._folder / name for name in names if name not in known):
            if path.exists() or path.is_symlink():
                raise SalcheckError(
                    f"{path} was not written by salcheck, so not even --overwrite replaces it."
                    " Move it away, or choose another folder."
                )

    def write_unless_taken(self, files: dict[str, bytes]) -> None:
        self.refuse_others(files)
        for name, content in files.items():
            self.write(name, content)

    def write(self, name: str, content: bytes) -> None:
        """A file that was edited or damaged, or has appeared during the run, is moved aside."""
        path = self._folder / name
        if (path.exists() or path.is_symlink()) and not self._is_as_written(name):
            spare = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
            kept = path.rename(next(each for each in spare if not each.exists()))
            warnings.warn(
                f"{name} is not as salcheck wrote it, and is kept as {kept.name}.", stacklevel=2
            )
        # Listed first, so that a run which is killed in between still knows the file.
        self._written.add((checksum(content), name))
        self.save()
        write_atomically(path, content)

    def remove(self, names: Iterable[str] | None = None) -> None:
        """Remove the named files, or all, unless they were edited."""
        for name in {name for _, name in self._written} if names is None else names:
            if self._is_as_written(name):
                (self._folder / name).unlink()
        self._written = {each for each in self._written if (self._folder / each[1]).exists()}
        self.save()

    def _is_as_written(self, name: str) -> bool:
        path = self._folder / name
        if path.parent != self._folder or path.is_symlink() or not path.is_file():
            return False
        return (checksum(path.read_bytes()), name) in self._written

    def save(self) -> None:
        lines = (f"{content},{name}\n" for content, name in sorted(self._written))
        write_atomically(self._list, "".join(lines).encode())


def _without_a_list(folder: Path) -> Iterator[tuple[str, str]]:
    """Version 0.1.0 kept no list, and a copy may lack it: the files then vouch for each other."""
    if (folder / "salcheck-work" / "identity.json").is_file():  # The record may be damaged.
        for path in folder.iterdir():
            if re.fullmatch(
                r"(run|decision)\.json|summary\.csv|report\.html|\w+\.parquet", path.name
            ):
                yield _UNKNOWN, path.name
    for name, mark in (("run.json", "files"), ("decision.json", "other_looks")):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            record = json.loads(content := (folder / name).read_bytes())
            if mark not in record or "salcheck" not in record["versions"]:
                continue
            yield checksum(content), name
            yield from ((sum_, table) for table, sum_ in record.get("files", {}).items())
            with suppress(OSError):
                page = (folder / "report.html").read_bytes()
                if b"salcheck" in page.partition(b"</title>")[0] and b"default-src 'none'" in page:
                    yield checksum(page), "report.html"
            if name == "run.json":
                yield _UNKNOWN, "summary.csv"  # The name is salcheck's, even if the table is lost.
                yield checksum(as_csv(pd.read_parquet(folder / "summary.parquet"))), "summary.csv"
