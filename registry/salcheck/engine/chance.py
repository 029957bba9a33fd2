"""Maps that share nothing with the trained ones but their texture: the level of chance."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LEAST_PATCHES = 3


def shifted(maps: Tensor, fractions: NDArray[np.float64]) -> Tensor:
    """Each map rolled along every axis by its own fractions `[N, axes]` of the full length.

    A map made of patches, as occlusion's is, keeps them in place and rolls their values: every
    model's map has the same patches, so these alone must not count as retained.
    """
    for axis, size in enumerate(maps.shape[1:], 1):
        offsets = torch.from_numpy((fractions[:, axis - 1] * size).astype(np.int64))
        index = (torch.arange(size) + offsets[:, None]) % size
        for row, starts in _patches(maps, axis):
            patch = torch.searchsorted(starts, torch.arange(size), right=True) - 1
            index[row] = starts[(patch + int(fractions[row, axis - 1] * len(starts))) % len(starts)]
        shape = [len(maps)] + [size if a == axis else 1 for a in range(1, maps.ndim)]
        maps = maps.gather(axis, index.to(maps.device).reshape(shape).expand_as(maps))
    return maps


def _patches(maps: Tensor, axis: int) -> list[tuple[int, Tensor]]:
    """The maps that never change twice in a row along an axis, and where their patches begin."""
    changes = maps.diff(dim=axis).ne(0).movedim(axis, 1)[..., None].flatten(2).any(2).cpu()
    begins = torch.nn.functional.pad(changes, (1, 0), value=True)
    patchy = ~(begins[:, 1:] & begins[:, :-1]).any(1) & (begins.sum(1) >= LEAST_PATCHES)
    return [(row, begins[row].nonzero()[:, 0]) for row in patchy.nonzero()[:, 0].tolist()]


def permuted(maps: Tensor, keys: NDArray[np.float64]) -> Tensor:
    """For a table, whose columns have no order. Each row follows its own uniform `keys`."""
    return maps.gather(1, torch.from_numpy(keys.argsort(1)).to(maps.device))
