"""NumPy array files."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from salcheck.errors import SalcheckError, suggest
from salcheck.inputs.paths import reading

ARRAY_SUFFIXES = (".npy", ".npz")
MAX_UNPACKED_BYTES = 4 * 2**30
_USE_NPY = "Save the array with numpy.save: a .npy file is read a batch at a time."


@dataclass(frozen=True)
class MappedArray:
    """A .npy file that is mapped for each read: it pickles as a path and holds no pages."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        return np.asarray(np.load(self.path, mmap_mode="r")[rows])


Array = NDArray[Any] | MappedArray


def open_array(path: Path, entry: str | None, usual_names: Sequence[str] = ()) -> Array:
    """The array in a .npy file, or in a .npz file the named, the only or the usual one."""
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise SalcheckError(f"{path.name} is not a .npy or .npz file. Write one with numpy.save.")
    try:
        with reading(path):
            stored = np.load(path, mmap_mode="r", allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return MappedArray(path, as_array(stored).shape, stored.dtype)
            with stored:
                name = _choose(stored.files, entry, usual_names, path.name)
                _check_unpacked_size(stored.zip, name, path.name)
                return as_array(stored[name])
    except MemoryError:
        raise SalcheckError(f"{path.name} does not fit into memory. {_USE_NPY}") from None
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise SalcheckError(
            f"{path.name} is damaged or holds Python objects, which salcheck never unpickles. "
            "Save an array of numbers or strings: numpy.save(file, array, allow_pickle=False)."
        ) from error


def _choose(names: list[str], entry: str | None, usual_names: Sequence[str], file: str) -> str:
    if entry:
        if entry not in names:
            raise SalcheckError(f"{file} has no array {entry!r}. {suggest(entry, names)}")
        return entry
    usual = [name for name in names if name.lower() in usual_names] or names
    if len(usual) != 1:
        raise SalcheckError(
            f"{file} holds the arrays {', '.join(names)}. Name one, as in "
            f'"{file}:{names[0] if names else "name"}".'
        )
    return usual[0]


def _check_unpacked_size(archive: ZipFile, name: str, file: str) -> None:
    size = max(m.file_size for m in archive.infolist() if m.filename in (name, f"{name}.npy"))
    if size > MAX_UNPACKED_BYTES:
        raise SalcheckError(
            f"the array {name!r} in {file} unpacks to {size:,} bytes, and the limit is "
            f"{MAX_UNPACKED_BYTES:,}. {_USE_NPY}"
        )


def as_array(values: Any) -> NDArray[Any]:
    """A tensor, a list or a column as an array with a row for each sample."""
    if isinstance(values, torch.Tensor):
        values = values.as_subclass(torch.Tensor).detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise SalcheckError("the samples differ in shape. Pad or cut them to one.") from error
    if not array.ndim:
        raise SalcheckError(f"expected a row for each sample, not {values!r:.60}.")
    return array
