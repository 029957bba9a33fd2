"""Maps that share nothing with the trained ones but their texture: the level of chance."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LEAST_PATCHES = 3
LEAST_FLAT_SHARE = 0.25
# A grid counts as sums shared out over patches if its power of area is nearer to -1 than to 0.
SHARED_OUT = -0.5


def shifted(maps: Tensor, fractions: NDArray[np.float64]) -> Tensor:
    """Each map rolled along every axis by its own fractions `[N, axes]` of the full length.

    A map made of patches or superpixels keeps them in place and moves their values: every
    model's map has the same parts, so these alone must not count as retained.
    """
    moved = _rolled(maps, fractions)
    for row in _often_flat(maps):
        if (among := _among_parts(maps[row].cpu(), fractions[row])) is not None:
            moved[row] = among.to(moved)
    return moved


def permuted(maps: Tensor, keys: NDArray[np.float64]) -> Tensor:
    """For a table, whose columns have no order. Each row follows its own uniform `keys`."""
    return maps.gather(1, torch.from_numpy(keys.argsort(1)).to(maps.device))


def _rolled(maps: Tensor, fractions: NDArray[np.float64]) -> Tensor:
    """Along an axis with patches, by whole patches."""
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
    begins = _begins(maps, axis)
    patchy = ~(begins[:, 1:] & begins[:, :-1]).any(1) & (begins.sum(1) >= LEAST_PATCHES)
    return [(row, begins[row].nonzero()[:, 0]) for row in patchy.nonzero()[:, 0].tolist()]


def _begins(maps: Tensor, axis: int) -> Tensor:
    """`[N, size]`: whether a line differs from the one before it."""
    changes = maps.diff(dim=axis).ne(0).movedim(axis, 1)[..., None].flatten(2).any(2).cpu()
    return torch.nn.functional.pad(changes, (1, 0), value=True)


def _often_flat(maps: Tensor) -> list[int]:
    """The maps whose neighbours often share a value other than 0, along every axis."""
    rows = torch.arange(len(maps), device=maps.device)
    for axis, size in enumerate(maps.shape[1:], 1):
        before, after = maps.narrow(axis, 0, size - 1), maps.narrow(axis, 1, size - 1)
        flat = ((before == after) & (after != 0)).flatten(1)
        often = flat.sum(1) >= LEAST_FLAT_SHARE * flat.shape[1]
        maps, rows = maps[often], rows[often]
    return rows.tolist()


def _among_parts(one: Tensor, fractions: NDArray[np.float64]) -> Tensor | None:
    """A map whose parts have swapped values, or None where rolling it is right.

    The parts' areas are the same for all models too, and a sum that is shared out over a small
    part gives large values. So a value that moves is scaled as the map's values scale with area.
    """
    values, parts, areas = one.unique(return_inverse=True, return_counts=True)
    if not _are_parts(values, areas):
        return None
    if (grid := _grid(one, len(values))) is None:
        generator = np.random.default_rng(int(fractions[0] * 2**53))
        sources = torch.from_numpy(generator.permutation(len(values)))[parts]
    else:
        parts, areas = grid, grid.flatten().bincount()
        values = one.new_empty(len(areas)).index_put_((parts,), one)
        sources = _rolled(parts[None], fractions[None])[0]
    power = _power_of_area(values, areas)
    if grid is not None and power > SHARED_OUT:
        return None
    return torch.mul(values[sources], (areas[parts] / areas[sources]).to(one) ** power)


def _are_parts(values: Tensor, areas: Tensor) -> bool:
    """Not so for a map with plateaus or a background of zeros, or a smooth one that is rounded."""
    gaps = values.diff()
    return bool(
        len(values) >= LEAST_PATCHES
        and values.isfinite().all()
        and areas.median() > 1
        and areas[values == 0].sum() <= areas.sum() / 2
        and gaps[1:].isclose(gaps[:-1], rtol=0.01, atol=0).float().mean() <= 0.5
    )


def _grid(one: Tensor, values: int) -> Tensor | None:
    """Each position's cell, if borders that run through the whole map account for its values."""
    cells = torch.zeros((), dtype=torch.long)
    for axis in range(1, one.ndim + 1):
        along = _begins(one[None], axis)[0].cumsum(0)
        if 1 < along[-1] < LEAST_PATCHES:
            return None
        cells = cells[..., None] * along[-1] + along - 1
    return cells if len(cells[one != 0].unique()) <= 2 * values else None


def _power_of_area(values: Tensor, areas: Tensor) -> float:
    """The `p` between -1 and 1 with which the values' sizes best follow `area ** p`."""
    sizes, areas = (each[values != 0].double().abs().log() for each in (values, areas))
    if areas.min() == areas.max():
        return 0
    areas -= areas.mean()
    return float((sizes @ areas / (areas @ areas)).clamp(-1, 1))
