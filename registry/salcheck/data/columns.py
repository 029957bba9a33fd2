"""Values of which each sample has one: targets, labels and groups."""

from collections.abc import Hashable, Iterable
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from salcheck.errors import SalcheckError, located

Indices = NDArray[np.int64]
Labels = NDArray[Any]
"""A row for each sample: a class, a number, or several of either. Whole numbers are int64."""


def label_array(values: Any, count: int, name: str) -> Labels:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError:
        raise SalcheckError(f"{name}: the samples' labels differ in shape.") from None
    if array.ndim == 0 or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise SalcheckError(f"{name}: expected numbers for each sample, not {values!r:.60}.")
    check_length(len(array), count, name)
    array = array.reshape(-1) if array.size == len(array) else array
    return array.astype(np.float64 if (array % 1).any() else np.int64)


def are_classes(labels: Labels) -> bool:
    return labels.ndim == 1 and labels.dtype == np.int64


def class_indices(values: Any, count: int, name: str) -> Indices:
    """One class for each of `count` samples."""
    array = _column(values, count, name)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or (array % 1).any():
        raise SalcheckError(
            f"{name}: expected whole numbers, not {array[:3].tolist()}. Leave it out to explain"
            " the predictions. True values go in `labels`."
        )
    return array.astype(np.int64)


def check_range(numbers: Indices, count: int, name: str, noun: str) -> None:
    if len(outside := np.flatnonzero((numbers < 0) | (numbers >= count))):
        raise SalcheckError(
            f"{name}: sample {outside[0]} has {noun} {numbers[outside[0]]}, which is out of range:"
            f" the model has {count}, from 0 to {count - 1}."
        )


def group_codes(values: Any, count: int, name: str = "groups") -> Indices:
    """Groups numbered from 0. Without any, each sample is its own."""
    if values is None:
        return np.arange(count)
    codes: dict[Any, int] = {}
    listed = _column(values, count, name).tolist()
    for index, value in enumerate(listed):
        if value is None or str(value) in ("nan", "<NA>", "NaT"):
            raise SalcheckError(f"{name}: sample {index} has no group.")
    with located(name):
        check_spelling(listed)
    return np.array([codes.setdefault(value, len(codes)) for value in listed])


def _column(values: Any, count: int, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError:
        raise SalcheckError(f"{name}: expected one value a sample, not lists.") from None
    if array.ndim == 0 or array.size != len(array):
        raise SalcheckError(f"{name}: expected one value a sample, not shape {array.shape}.")
    check_length(len(array), count, name)
    return array.reshape(-1)


def check_length(length: int, count: int, name: str) -> None:
    if length != count:
        raise SalcheckError(f"{name}: its length is {length}, but there are {count} samples.")


def check_spelling(groups: Iterable[Hashable]) -> None:
    """Stop at two names that may be one group."""
    spellings: dict[str, Hashable] = {}
    for name in dict.fromkeys(groups):
        if (first := spellings.setdefault(bare_name(name), name)) is not name:
            raise SalcheckError(
                f"{first!r} and {name!r} differ only in letter case or spaces. If they are one "
                "group, spell them the same; if they are two, rename one."
            )


def bare_name(name: object) -> str:
    return "".join(normalize("NFKC", str(name)).casefold().split())
