"""What `inputs` or `factory` offers, before any sample is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from salcheck.data.arrays import INPUT_NAMES, unpack_item
from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, located, suggest, user_code
from salcheck.inputs.arrays import ARRAY_SUFFIXES, Array, as_array, open_array
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.factories import call_factory
from salcheck.inputs.features import is_bookkeeping
from salcheck.inputs.folders import Folder, Pictures, Volumes, open_folder
from salcheck.inputs.names import fold
from salcheck.inputs.paths import find_entry
from salcheck.inputs.sheets import SHEET_SUFFIXES, TABLE_SUFFIXES, Sheet, as_sheet, read_sheet
from salcheck.inputs.text_files import JSON_SUFFIXES, read_texts
from salcheck.inputs.volumes import is_volume

__all__ = ["Folder", "Items", "Source", "open_source"]

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


@dataclass(frozen=True)
class Items:
    """A user's Dataset or list. An item is an input, a tuple (input, label, ...) or a dict."""

    dataset: Any
    labelled: bool = True

    def __len__(self) -> int:
        with user_code("asking the data set for its length failed"):
            return len(self.dataset)

    def attribute(self, name: str) -> Any:
        """One that data sets often have, or None."""
        with user_code(f"asking the data set for its `{name}` failed"):
            return getattr(self.dataset, name, None)

    def __getitem__(self, row: int) -> Any:
        return self.pair(row)[0]

    def pair(self, row: int) -> tuple[Any, Any]:
        """An item's input, and its label or None."""
        with user_code(f"reading item {row} failed"):
            item = self.dataset[int(row)]
        return unpack_item(item)


@dataclass
class Source:
    """The samples and what came with them. A factory's mapping has these keys."""

    inputs: Array | Pictures | Volumes | Items | Sheet
    labels: Any = None
    masks: Any = None
    valid: Any = None
    metadata: Sheet | None = None
    extra_inputs: dict[str, Any] = field(default_factory=dict)
    names: list[str] | None = None
    class_names: list[str] | None = None
    feature_names: list[str] | None = None

    def called(self, rows: Indices) -> list[str]:
        """How messages name these samples."""
        return [self.names[row] if self.names else str(row) for row in rows]


def open_source(table: DataTable, base: Path) -> Source:
    """Open the table's `inputs`, or call its `factory`."""
    if table.factory:
        with located("data.factory"):
            return _from_factory(call_factory(table.factory, table.arguments, base))
    with located("data.inputs"):
        path, entry = find_entry(str(table.inputs), base)
        if path.is_dir():
            return _from_folder(path, table, base)
        if is_volume(path.name):
            return Source(Volumes(path.parent, [path.name]), names=[path.name])
        if table.text and path.suffix.lower() in (*SHEET_SUFFIXES, *JSON_SUFFIXES):
            return Source(read_texts(path, table.encoding, table.text_columns))
        if path.suffix.lower() in JSON_SUFFIXES:
            raise SalcheckError(
                f'{path.name} is read only for texts. Name their key: text = "...".'
            )
        if path.suffix.lower() in TABLE_SUFFIXES:
            is_text = partial(is_bookkeeping, table=table)
            return Source(read_sheet(path, table.encoding, entry, table.header, is_text))
        if path.suffix.lower() in ARRAY_SUFFIXES:
            return Source(open_array(path, entry, INPUT_NAMES))
        raise SalcheckError(
            f"{path.name} is not a .npy, .npz, .csv, .xlsx, .parquet or NIfTI file, nor a folder "
            "of pictures. Convert it, or read it in a function of yours and name that as `factory`."
        )


def _from_folder(path: Path, table: DataTable, base: Path) -> Source:
    """The folders above a picture are its split, if they are named like splits, then its class."""
    folder = open_folder(path, [find_entry(n, base)[0] for n in (table.masks, table.valid) if n])
    source = Source(folder, names=folder.names)
    folders = [name.split("/")[:-1] for name in folder.names]
    tops = {fold(each[0]) for each in folders if each}
    if all(folders) and tops & _SPLIT_NAMES and all(t.split("_")[0] in _SPLIT_NAMES for t in tops):
        source.metadata = as_sheet({"split": [each.pop(0) for each in folders]}, path.name)
    if any(folders) and not table.labels:
        source.labels = [each[0] if each else "" for each in folders]
    return source


def _from_factory(made: Any) -> Source:
    if isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], Tensor | np.ndarray):
        made = {"inputs": made[0], "labels": made[1]}
    given = dict(made) if isinstance(made, Mapping) else {"inputs": made}
    keys = [each.name for each in fields(Source)]
    for key in given:
        if key not in keys:
            raise SalcheckError(f"it returned the unknown key {key!r}. {suggest(key, keys)}")
    inputs = given.get("inputs")
    inputs = inputs.dataset if isinstance(inputs, DataLoader) else inputs
    if hasattr(inputs, "columns") and hasattr(inputs, "iloc"):
        given["inputs"] = as_sheet(inputs, "the factory's table")
    elif isinstance(inputs, Tensor | np.ndarray):
        given["inputs"] = as_array(inputs)
    elif isinstance(inputs, IterableDataset | str) or not hasattr(inputs, "__len__"):
        raise SalcheckError(
            f"its inputs are a {type(inputs).__name__}. Return a Dataset with __len__ and "
            "__getitem__, or a dict whose 'inputs' are a Dataset, an array or a list of pictures."
        )
    else:
        given["inputs"] = Items(inputs)
        if isinstance(classes := given["inputs"].attribute("classes"), list):
            given.setdefault("class_names", classes)
    if given.get("metadata") is not None:
        given["metadata"] = as_sheet(given["metadata"], "the factory's metadata")
    for key in ("names", "class_names", "feature_names"):
        if given.get(key) is not None:
            given[key] = [str(name) for name in given[key]]
    return Source(**given)
