"""Randomizations that train the model again."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck import Layer, Retraining, Stage, randomization


@randomization(repeats=3)
def labels(layers: Sequence[Layer]) -> Iterator[Stage]:
    """The model is trained on permuted labels, beside a twin on the true ones."""
    yield Stage("labels", retrain=Retraining(permuted))


@randomization(repeats=3)
def reseeded(layers: Sequence[Layer]) -> Iterator[Stage]:
    """The model is trained again from another start. This gets no verdict."""
    yield Stage("reseeded", retrain=Retraining())


def permuted(true: NDArray[Any], groups: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Groups with one label swap labels whole; the samples of mixed groups swap one by one."""
    are_classes = true.ndim == 1 and true.dtype.kind != "f" and len(np.unique(true)) < len(true)
    return np.asarray(true[_swaps(true, groups, rng, are_classes)])


def _swaps(
    true: NDArray[Any], groups: NDArray[Any], rng: np.random.Generator, are_classes: bool
) -> NDArray[Any]:
    """For each sample, the one whose label it gets."""
    true = np.unique(true, axis=0, return_inverse=True)[1].reshape(-1)
    first = np.unique(groups, return_index=True)[1]
    mixed = np.isin(groups, groups[true != true[first][groups]])
    units = np.where(mixed, len(first) + np.arange(len(true)), groups)
    _, leaders, members = np.unique(units, return_index=True, return_inverse=True)
    before = true[leaders]
    for _ in range(100):
        order = rng.permutation(len(before))
        # New names for the same classes can be learned as well as the true ones.
        if not are_classes or len(set(zip(before, before[order], strict=True))) > len(set(before)):
            return leaders[order][members]
    raise ValueError("with so few groups, every permutation only renames the classes")
