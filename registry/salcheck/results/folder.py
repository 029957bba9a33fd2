"""A result on disk: its files and their format."""

import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from salcheck.errors import SalcheckError
from salcheck.report.markup import as_csv
from salcheck.report.page import as_page
from salcheck.results.ownership import OwnFiles
from salcheck.results.result import Result
from salcheck.saving import checksum, read_record

FORMAT = 2
_FIRST_TABLES = ("summary", "pairs", "problems", "agreement", "measures", "pictures")
TABLES = (*_FIRST_TABLES, "sample_measures", "differences", "map_files", "scorecard")
FILES = ("run.json", "summary.csv", "report.html", *(f"{name}.parquet" for name in TABLES))
WORK = "salcheck-work"
MAPS = "salcheck-maps"
FIGURES = "figures"
FIGURE_LIST = ".salcheck-figures"
DECISION = "decision.json"


def save(result: Result, folder: Path) -> None:
    """Write the tables, then `run.json`, which vouches for them."""
    remove_figures(folder)
    own, files = OwnFiles(folder), {}
    for name in TABLES:
        table = _packed(result.pictures) if name == "pictures" else getattr(result, name)
        own.write(f"{name}.parquet", content := table.to_parquet(index=False))
        files[f"{name}.parquet"] = checksum(content)
    result.run |= {"format": FORMAT, "files": files}
    result.folder = folder
    own.write("run.json", json.dumps(result.run, indent=1).encode())
    for name, view in views(result).items():
        own.write(name, view)


def views(result: Result) -> dict[str, bytes]:
    """The files for people, which can always be made again from the tables."""
    return {"summary.csv": as_csv(result.summary), "report.html": as_page(result)}


def write_figures(files: dict[str, bytes], folder: Path) -> None:
    """Write files that go when the result is replaced."""
    (folder / FIGURES).mkdir(exist_ok=True)
    OwnFiles(folder / FIGURES, FIGURE_LIST).write_unless_taken(files)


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
    if not (record := folder / "run.json").is_file():
        if holds_decisions(folder):
            raise SalcheckError(
                f"{folder} holds an ablation, which has no matrix. See its {DECISION} and"
                " report.html."
            )
        if (folder / WORK).is_dir():
            raise SalcheckError(f"the run in {folder} is not finished. Run it again to go on.")
        raise SalcheckError(f"{folder} holds no result: there is no run.json.")
    refuse_newer(record)
    run, tables = read_record(record), {}
    if run.get("format") not in (1, FORMAT) or not isinstance(run.get("files"), dict):
        raise SalcheckError(f"{record} is damaged, or is not salcheck's: it names no known format.")
    for name in _FIRST_TABLES if run["format"] == 1 else TABLES:
        path = folder / f"{name}.parquet"
        content = path.read_bytes() if path.is_file() else None
        if content is None or checksum(content) != run["files"].get(path.name):
            raise SalcheckError(
                f"{path} is {'missing' if content is None else 'damaged'}. Running the suite"
                " into this folder again restores it from the saved work."
            )
        tables[name] = pd.read_parquet(io.BytesIO(content))
    tables["pictures"] = _unpacked(tables["pictures"])
    return Result(**tables, run=run, folder=folder, maps_folder=(folder / MAPS).absolute())


def refuse_newer(path: Path) -> None:
    if isinstance(found := read_record(path).get("format"), int | float) and found > FORMAT:
        raise SalcheckError(
            f"{path} has format version {found}, which is newer than the version {FORMAT} that"
            " this salcheck reads. Upgrade salcheck."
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
