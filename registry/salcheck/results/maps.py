"""Kept maps: the table of their files, and reading them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from salcheck.data.text import rolled
from salcheck.engine.kept import read_map_file
from salcheck.errors import SalcheckError, suggest
from salcheck.values import MAP_FILES, TRAINED, Computed


def map_files(run: Computed) -> pd.DataFrame:
    rows = [
        (subject.label, view, *where, file.start, file.stop, file.name)
        for subject in run.subjects
        for *where, comparison in run.sets_of_maps(subject)
        for file in run.map_files.get(comparison, ())
        for view in file.views
    ]
    return pd.DataFrame(rows, columns=MAP_FILES).drop_duplicates(ignore_index=True)


def chosen_files(files: pd.DataFrame, **wanted: Any) -> pd.DataFrame:
    """Without a randomization or stage, the trained maps. Without a stage, the last one."""
    if files.empty:
        raise SalcheckError('this run kept no maps. Run it with keep_maps="trained" or "all".')
    randomized = files["randomization"][files["randomization"] != "none"].unique()
    if wanted["randomization"] is None:
        is_trained = wanted["stage"] in (None, TRAINED)
        if not is_trained and len(randomized) > 1:
            raise SalcheckError(f"name the randomization too: {', '.join(randomized)}.")
        wanted["randomization"] = "none" if is_trained else next(iter(randomized), "")
    if wanted["randomization"] != "none" and not len(randomized):
        raise SalcheckError('this run kept no randomized maps. Run it with keep_maps="all".')
    for column, name in wanted.items():
        known = list(files[column].unique())
        name = known[-1] if name is None else name
        if name not in known:
            hint = suggest(name, map(str, known))
            raise SalcheckError(f"no maps are kept for the {column} {name!r}. {hint}")
        files = files[files[column] == name]
    return files


def read_maps(files: pd.DataFrame, folder: Path, rows: Any, shifts: list[int] | None) -> Tensor:
    """Only the files that hold these rows are read. `shifts` put left padding back."""
    count = int(files["stop"].max())
    try:
        rows = np.atleast_1d(np.arange(count)[slice(None) if rows is None else rows])
    except IndexError:
        raise SalcheckError(f"rows: the run has {count}, from 0 to {count - 1}.") from None
    if not len(rows):
        raise SalcheckError("rows: none is chosen.")
    maps, left = None, np.ones(len(rows), bool)
    for file in files.itertuples():
        if (here := left & (file.start <= rows) & (rows < file.stop)).any():
            if (views := read_map_file(folder / Path(file.file).name)) is None:
                raise SalcheckError(
                    f"{folder / file.file} is missing or damaged. Remove it, and run the suite"
                    " into this folder again."
                )
            found = views[file.view][rows[here] - file.start]
            maps = found.new_empty(len(rows), *found.shape[1:]) if maps is None else maps
            maps[torch.from_numpy(here)], left = found.to(maps), left & ~here
    assert maps is not None and not left.any()
    return maps if shifts is None else rolled(maps, torch.tensor(shifts)[rows])
