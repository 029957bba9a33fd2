"""Cuts the positions that count out of maps, so that metrics and controls see no others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ValidPart:
    """The valid positions of some `rows`: the smallest `box` of whole lines and columns that holds
    them and, if they do not fill it, their places `inside` it.
    """

    rows: Tensor
    box: tuple[Tensor, ...]
    inside: Tensor | None

    def boxed(self, values: Tensor, channel_axis: int | None = None) -> Tensor:
        """The box of maps, or of inputs if they have a channel axis."""
        axes = [axis for axis in range(1, values.ndim) if axis != channel_axis]
        for axis, kept in zip(axes, self.box, strict=True):
            values = values if len(kept) == values.shape[axis] else values.index_select(axis, kept)
        return values

    def unboxed(self, values: Tensor, like: Tensor, channel_axis: int | None = None) -> Tensor:
        """The reverse, with zeros outside. An axis that stands for all its positions stays so."""
        axes = [axis for axis in range(1, values.ndim) if axis != channel_axis]
        for axis, kept in zip(axes, self.box, strict=True):
            if len(kept) == values.shape[axis]:
                shape = (*values.shape[:axis], like.shape[axis], *values.shape[axis + 1 :])
                values = values.new_zeros(shape).index_copy_(axis, kept, values)
        return values

    def places(self, count: int, total: int) -> Tensor:
        """The rows in a stack of `total` maps, which holds sets of `count`."""
        return (torch.arange(0, total, count)[:, None] + self.rows).flatten()

    def cut(self, maps: Tensor) -> Tensor:
        """Scattered positions are lined up along the last axis."""
        maps = self.boxed(maps)
        if self.inside is None:
            return maps
        return maps.flatten(1)[:, self.inside].view(len(maps), *[1] * (maps.ndim - 2), -1)

    def paste(self, values: Tensor, like: Tensor) -> Tensor:
        if self.inside is not None:
            box = values.new_zeros(len(values), *map(len, self.box))
            box.flatten(1)[:, self.inside] = values.flatten(1)
            values = box
        return self.unboxed(values, like)


def valid_parts(valid: Tensor | None) -> list[ValidPart]:
    """One for each pattern of valid positions. There are none if all positions count."""
    if valid is None:
        return []
    rows: dict[bytes, list[int]] = {}
    for row, pattern in enumerate(valid.cpu().numpy()):
        rows.setdefault(pattern.tobytes(), []).append(row)
    return [_part(alike, valid[alike[0]]) for alike in rows.values()]


def _part(rows: list[int], pattern: Tensor) -> ValidPart:
    box = tuple(places.unique() for places in pattern.nonzero().T)
    filled = ValidPart(torch.tensor(rows), box, None).boxed(pattern[None]).flatten()
    return ValidPart(torch.tensor(rows), box, None if filled.all() else filled.nonzero()[:, 0])


def by_part(
    parts: list[ValidPart], maps: Tensor, change: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Maps after `change(their valid part, their rows)`."""
    if not parts:
        return change(maps, torch.arange(len(maps)))
    changed = torch.zeros_like(maps)
    for part, rows in stacked(parts, len(maps)):
        changed[rows] = part.paste(change(part.cut(maps[rows]), rows), maps)
    return changed


def stacked(parts: list[ValidPart], total: int) -> Iterator[tuple[ValidPart, Tensor]]:
    """Each part with its rows in a stack of maps."""
    count = sum(len(part.rows) for part in parts)
    return ((part, part.places(count, total)) for part in parts)
