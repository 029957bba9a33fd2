"""Maps that were made elsewhere, as arrays or in files."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salcheck.data.arrays import RowReader, as_tensor
from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import Array, as_array, open_array
from salcheck.inputs.paths import decoding, find_entry
from salcheck.inputs.rows import held_or_streamed


def open_maps(given: Any, base: Path = Path()) -> dict[str, Array]:
    if not isinstance(given, Mapping) or not all(isinstance(k, str) and k.strip() for k in given):
        raise SalcheckError('maps: expected names with their maps, as in {"theirs": array}.')
    return {label: open_one(source, f"maps.{label}", base) for label, source in given.items()}


def open_one(source: Any, name: str, base: Path = Path()) -> Array:
    with located(name):
        return _open(source, base)


def map_reader(array: Array, name: str, rows: Indices | None = None) -> RowReader:
    """Of all maps, or of some. One that holds NaN is undefined, as an explainer's would be."""
    if array.dtype.kind not in "biuf" or not len(array):
        raise SalcheckError(f"{name}: expected maps of numbers, not {len(array)} of {array.dtype}.")
    chosen = held_or_streamed(
        partial(_read, array), np.arange(len(array)) if rows is None else rows
    )
    return RowReader(chosen, name, floating=False, finite=False)


def _open(source: Any, base: Path) -> Array:
    if not isinstance(source, str | Path):
        return as_array(list(map(as_array, source)) if isinstance(source, list) else source)
    path, entry = find_entry(source, base)
    if path.suffix.lower() not in (".pt", ".pth"):
        return open_array(path, entry, ("maps", "attributions"))
    with decoding(path.name, "Save one tensor with torch.save, or an array with numpy.save."):
        stored = torch.load(path, "cpu", weights_only=True)
        return as_array(torch.as_tensor(stored[entry] if entry else stored))


def _read(array: Array, rows: Indices) -> Tensor:
    return as_tensor(array[rows])
