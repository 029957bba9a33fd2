"""How well a map finds the user's mask. A sample with an empty mask has no value."""

import torch
from torch import Tensor

from salcheck import Batch
from salcheck_plugins.metrics.topk import Fraction, top_weights


def mask_iou(maps: Tensor, batch: Batch, *, fraction: Fraction | None = None) -> Tensor:
    """Intersection over union of the mask and the top positions: as many as it has, by default."""
    mask = _mask(batch)
    area = mask.sum(1)
    count = (fraction * batch.valid.flatten(1).sum(1).double()).round().long() if fraction else area
    top = _top(maps, batch, count.clamp(min=1))
    both = (top * mask).sum(1)
    return _where_masked(both / (top.sum(1) + area - both), mask)


def pointing(maps: Tensor, batch: Batch) -> Tensor:
    """Whether the largest value lies in the mask. Ties share the point."""
    mask = _mask(batch)
    return _where_masked((_top(maps, batch, 1) * mask).sum(1), mask)


def mass_in_mask(maps: Tensor, batch: Batch) -> Tensor:
    """The share of the positive attribution that lies in the mask."""
    mask, mass = _mask(batch), maps.flatten(1).relu().double()
    return _where_masked((mass * mask).sum(1) / mass.sum(1), mask)


def _mask(batch: Batch) -> Tensor:
    return (batch.masks & batch.valid).flatten(1)


def _top(maps: Tensor, batch: Batch, count: int | Tensor) -> Tensor:
    """Positions that do not count are given the map's minimum, which never is among the top."""
    maps, valid = maps.flatten(1), batch.valid.flatten(1)
    return top_weights(maps.where(valid, maps.where(valid, torch.inf).amin(1, keepdim=True)), count)


def _where_masked(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask.any(1), torch.nan)
