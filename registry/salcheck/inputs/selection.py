"""Which rows to use: one split, and a spread of it."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, suggest
from salcheck.inputs.names import fold


def split_names(values: NDArray[Any]) -> NDArray[Any]:
    """The values of a `split` column, each in one lower-case spelling."""
    folded = {value: fold(value) for value in set(values)}
    return np.array([folded[value] for value in values], dtype=object)


def in_split(rows: Indices, values: NDArray[Any], split: str) -> Indices:
    """Those of `rows` whose value names this split."""
    names = split_names(values[rows])
    chosen: Indices = rows[names == fold(split)]
    if not len(chosen):
        known = sorted(set(names) - {""})
        raise SalcheckError(f"no sample is in the split {split!r}. {suggest(split, known)}")
    return chosen


def spread(
    rows: Indices, limit: int, labels: NDArray[Any] | None, groups: NDArray[Any] | None, seed: int
) -> Indices:
    """At most `limit` of `rows`: whole groups, drawn at random from each class in turn."""
    if len(rows) <= limit:
        return rows
    units = rows if groups is None else groups.astype(str)
    _, firsts, unit_of, sizes = np.unique(
        units, return_index=True, return_inverse=True, return_counts=True
    )
    if sizes.min() > limit:
        raise SalcheckError(
            f"it takes whole groups, and the smallest has {sizes.min()} samples. "
            f"Raise it from {limit}, or leave out `group`."
        )
    # Units are shuffled by position, so that the spelling of their names does not matter.
    shuffled = np.random.default_rng(seed).permutation(np.argsort(firsts))
    drawn: Counter[object] = Counter()
    turns = []
    for label in [None] * len(shuffled) if labels is None else labels[firsts[shuffled]]:
        turns.append(drawn[label])
        drawn[label] += 1
    taken, room = [], limit
    for unit in shuffled[np.argsort(turns, kind="stable")]:
        if sizes[unit] <= room:
            taken.append(unit)
            room -= int(sizes[unit])
    return rows[np.isin(unit_of, taken)]
