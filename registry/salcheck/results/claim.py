"""Which folder a run gets, and whether it may write there."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from salcheck.engine.kept import is_map_file
from salcheck.engine.store import is_saved_work
from salcheck.errors import SalcheckError
from salcheck.inputs.suite_file import SuiteFile
from salcheck.results.folder import (
    DECISION,
    FILES,
    FORMAT,
    MAPS,
    WORK,
    holds_decisions,
    refuse_newer,
    remove_figures,
)
from salcheck.results.locking import BUSY, LOCK, FolderInUse, locked
from salcheck.results.ownership import FILE_LIST, OwnFiles
from salcheck.saving import checksum, read_record, write_atomically

RESULTS = Path("salcheck-results")
# All ablations claim a folder alike, so that each sees the others' looks at the test split.
ABLATION = {"commands": "ablate"}
ABLATION_FILES = (DECISION, "report.html")


def default_folder(file: SuiteFile, ending: str = "") -> Path:
    """The first suite file of a name gets that name, and others get a number after it."""
    owner = checksum(os.fsencode("ready" if file.is_ready else _place(file.path.resolve())))
    for number in count(1):
        name = file.path.stem + ending + (f"-{number}" if number > 1 else "")
        mark = RESULTS / f".{name}.suite"
        try:
            RESULTS.mkdir(exist_ok=True)
            if not mark.exists() and (number == 1 or not (RESULTS / name).exists()):
                with suppress(FileExistsError), mark.open("x", encoding="utf-8") as new:
                    new.write(owner)
            if mark.exists() and mark.read_text(encoding="utf-8") == owner:
                break
        except OSError as error:
            raise SalcheckError(
                f"cannot save to {RESULTS}: {error.strerror}. Pass --out."
            ) from error
    return RESULTS / name


def _place(path: Path) -> str:
    """Relative, so that a project keeps its folders when it moves."""
    try:
        return os.path.relpath(path, Path.cwd())
    except ValueError:  # On Windows, no relative path leads to another drive.
        return str(path)


class Claim:
    """A folder that one run holds. Nothing in it changes before `begin`."""

    def __init__(self, folder: Path, identity: dict[str, str], overwrite: bool) -> None:
        self.folder, self.work, self._identity = folder, folder / WORK, identity
        held = _hashes_in(self.work / "identity.json") or _hashes_in(folder / "run.json")
        if holds_decisions(folder) and identity != ABLATION:
            raise SalcheckError(
                f"{folder} holds an ablation and its record of looks at the test split, which not"
                " even --overwrite replaces. Choose another folder."
            )
        self._afresh = overwrite
        others = {path.name for path in folder.iterdir()} - {
            LOCK,
            BUSY,
            WORK,
            MAPS,
            FILE_LIST,
            ".DS_Store",
        }
        if not overwrite and held != identity and (held or others):
            what = "files that are not a salcheck result"
            if held == ABLATION:
                what = "an unfinished ablation"
            elif held and identity == ABLATION:
                what = "the work of `salcheck run`"
            elif held:
                what = "a result for other " + " and ".join(
                    part for part in identity if held.get(part) != identity[part]
                )
            raise SalcheckError(
                f"{folder} holds {what}. Choose another folder, or pass --overwrite"
                " (overwrite=True), which replaces only salcheck's own files."
            )
        if not overwrite:
            refuse_newer(folder / "run.json")
        OwnFiles(folder).refuse_others(ABLATION_FILES if identity == ABLATION else FILES)

    def begin(self) -> None:
        OwnFiles(self.folder).save()
        if self._afresh:
            remove_figures(self.folder)
            OwnFiles(self.folder).remove()
            for path in filter(is_map_file, (self.folder / MAPS).glob("*")):
                path.unlink()
            for path in self.work.glob("*"):
                # An ablation keeps each plan's work in a folder. Those with a decision stay.
                if re.fullmatch(r"[0-9a-f]{16}(-\d+)?", path.name) and path.is_dir():
                    if not (path / DECISION).exists():
                        shutil.rmtree(path)
                elif is_saved_work(path) or path.name == "budget.json":
                    path.unlink()
        self.work.mkdir(exist_ok=True)
        for folder in (self.folder, self.work, self.folder / MAPS):
            for draft in folder.glob(".*.salcheck-draft"):
                draft.unlink()
        record = {"format": FORMAT, "hashes": self._identity}
        write_atomically(self.work / "identity.json", json.dumps(record).encode())


def _hashes_in(path: Path) -> dict[str, str]:
    hashes = read_record(path).get("hashes")
    return hashes if isinstance(hashes, dict) else {}


@contextmanager
def claimed(folder: Path, identity: dict[str, str], overwrite: bool) -> Iterator[Claim]:
    """Hold a folder against other runs."""
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SalcheckError(
            f"cannot save to {folder}, which cannot be made a folder: {error.strerror}."
        ) from error
    try:
        if not (folder / LOCK).exists():
            Claim(folder, identity, overwrite)  # A stranger's folder is refused untouched.
        with locked(folder):
            yield Claim(folder, identity, overwrite)
    except FolderInUse:
        is_new = False
        raise
    except OSError as error:
        # Windows does not let a file be replaced while a spreadsheet shows it.
        denied = isinstance(error, PermissionError)
        close = " If another program has the file open, close it." if denied else ""
        raise SalcheckError(
            f"cannot save to {folder}: {error}.{close} Saved work is kept, and the same command"
            " goes on from there."
        ) from error
    finally:
        if is_new and folder.is_dir() and {path.name for path in folder.iterdir()} <= {LOCK}:
            shutil.rmtree(folder)
