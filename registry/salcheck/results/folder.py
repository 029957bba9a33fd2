"""A result on disk: its files and their format."""

import io
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from salcheck.errors import SalcheckError
from salcheck.report.page import as_page
from salcheck.report.spreadsheet import as_csv
from salcheck.results.ownership import OwnFiles
from salcheck.results.result import Result
from salcheck.saving import checksum

FORMAT = 1
TABLES = ("summary", "pairs", "problems", "agreement", "measures", "pictures")
FILES = ("run.json", "summary.csv", "report.html", *(f"{name}.parquet" for name in TABLES))
WORK = "salcheck-work"
FIGURES = "figures"
FIGURE_LIST = ".salcheck-figures"
DECISION = "decision.json"


def save(result: Result, folder: Path) -> None:
    """Write the tables, then `run.json`, which vouches for them."""
    remove_figures(folder)
    own, files = OwnFiles(folder), {}
    for name in TABLES:
        table, content = getattr(result, name), io.BytesIO()
        (_packed(table) if name == "pictures" else table).to_parquet(content, index=False)
        own.write(f"{name}.parquet", content.getvalue())
        files[f"{name}.parquet"] = checksum(content.getvalue())
    result.run |= {"format": FORMAT, "files": files}
    result.folder = folder
    own.write("run.json", json.dumps(result.run, indent=1).encode())
    write_views(result, folder)


def write_views(result: Result, folder: Path) -> None:
    """The files for people, which can always be made again from the tables."""
    own = OwnFiles(folder)
    own.write("summary.csv", as_csv(result.summary))
    own.write("report.html", as_page(result))


def write_figures(files: Iterable[tuple[str, bytes]], folder: Path) -> int:
    """Write files that go when the result is replaced. Returns how many."""
    (folder / FIGURES).mkdir(exist_ok=True)
    own, made = OwnFiles(folder / FIGURES, FIGURE_LIST), dict(files)
    own.refuse_others(made)
    for name, content in made.items():
        own.write(name, content)
    return len(made)


def remove_figures(folder: Path) -> None:
    if (folder / FIGURES / FIGURE_LIST).is_file():
        OwnFiles(folder / FIGURES, FIGURE_LIST).remove()
        (folder / FIGURES / FIGURE_LIST).unlink()
        for draft in (folder / FIGURES).glob(".*.salcheck-draft"):
            draft.unlink()
        with suppress(OSError):
            (folder / FIGURES).rmdir()


def holds_decisions(folder: Path) -> bool:
    return any((folder / WORK).glob(f"*/{DECISION}"))


def load(folder: str | Path) -> Result:
    """Open a saved result."""
    result = load_tables(Path(folder))
    spreadsheet = Path(folder) / "summary.csv"
    if spreadsheet.exists() and len(spreadsheet.read_bytes().splitlines()) <= len(result.summary):
        raise SalcheckError(
            f"{spreadsheet} is damaged: rows are missing. `salcheck report` writes it again."
        )
    return result


def load_tables(folder: Path) -> Result:
    if not (folder / "run.json").is_file():
        if holds_decisions(folder):
            raise SalcheckError(
                f"{folder} holds an ablation, which has no matrix. See its {DECISION} and"
                " report.html."
            )
        if (folder / WORK).is_dir():
            raise SalcheckError(f"the run in {folder} is not finished. Run it again to go on.")
        raise SalcheckError(f"{folder} holds no result: there is no run.json.")
    run = _read_record(folder / "run.json")
    tables = {}
    for name in TABLES:
        path = folder / f"{name}.parquet"
        content = path.read_bytes() if path.is_file() else None
        if content is None or checksum(content) != run.get("files", {}).get(path.name):
            raise SalcheckError(
                f"{path} is {'missing' if content is None else 'damaged'}. Running the suite"
                " into this folder again restores it from the saved work."
            )
        tables[name] = pd.read_parquet(io.BytesIO(content))
    tables["pictures"] = _unpacked(tables["pictures"])
    return Result(**tables, run=run, folder=folder)


def _read_record(path: Path) -> dict[str, Any]:
    refuse_newer(path)
    try:
        record = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SalcheckError(f"{path} is damaged: {error}") from error
    if record.get("format") != FORMAT or not isinstance(record.get("files"), dict):
        raise SalcheckError(f"{path} is damaged, or is not salcheck's: it names no known format.")
    return record


def refuse_newer(path: Path) -> None:
    with suppress(ValueError, LookupError, TypeError):
        if (found := json.loads(path.read_bytes())["format"]) > FORMAT:
            raise SalcheckError(
                f"{path} has format version {found}, which is newer than the version {FORMAT}"
                " that this salcheck reads. Upgrade salcheck."
            )


def _packed(pictures: pd.DataFrame) -> pd.DataFrame:
    images = pictures["image"]
    return pictures.assign(
        image=[image.tobytes() for image in images],
        shape=[list(image.shape) for image in images],
        dtype=[image.dtype.str for image in images],
    )


def _unpacked(pictures: pd.DataFrame) -> pd.DataFrame:
    parts = zip(pictures["image"], pictures["dtype"], pictures["shape"], strict=True)
    images = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in parts]
    return pictures.drop(columns=["shape", "dtype"]).assign(image=pd.Series(images, dtype=object))
