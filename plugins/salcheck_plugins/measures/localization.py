"""How well a map finds the user's mask. A sample with an empty mask has no value."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from salcheck import Batch, OptionError
from salcheck_plugins.metrics.ordering import ordering
from salcheck_plugins.metrics.topk import Fraction, top_weights


def mask_iou(maps: Tensor, batch: Batch, *, fraction: Fraction | None = None) -> Tensor:
    """Intersection over union of the mask and the top positions: as many as it has, by default."""
    mask = _mask(batch)
    area, top = mask.sum(1), _top(maps, batch, _count(batch, None, fraction))
    both = (top * mask).sum(1)
    return _where_masked(both / (top.sum(1) + area - both), mask)


def pointing(maps: Tensor, batch: Batch) -> Tensor:
    """Whether the largest value lies in the mask. Ties share the point."""
    mask = _mask(batch)
    return _where_masked((_top(maps, batch, 1) * mask).sum(1), mask)


def mass_in_mask(maps: Tensor, batch: Batch) -> Tensor:
    """The share of the positive attribution that lies in the mask."""
    mask, mass = _mask(batch).cpu(), maps.flatten(1).relu().cpu().double()
    return _where_masked((mass * mask).sum(1) / mass.sum(1), mask)


def mask_auc(maps: Tensor, batch: Batch) -> Tensor:
    """The chance that a position in the mask has a higher value than one outside: the ROC area."""
    mask = _mask(batch)
    order = ordering(maps.where(batch.valid, torch.finfo(maps.dtype).max))  # It sorts no infinity.
    ranks = (order.centred_ranks().cpu().double() + mask.shape[1] - 1) / 2
    inside = mask.gather(1, order.positions).cpu()
    area, size = inside.sum(1).double(), batch.valid.flatten(1).sum(1).cpu()
    return ((ranks * inside).sum(1) - area * (area - 1) / 2) / (area * (size - area))


def mask_precision(
    maps: Tensor, batch: Batch, *, k: PositiveInt | None = None, fraction: Fraction | None = None
) -> Tensor:
    """The share of the k top positions that lie in the mask: as many as it has, by default."""
    mask, count = _mask(batch), _count(batch, k, fraction)
    order = ordering(maps.where(batch.valid, torch.finfo(maps.dtype).min))
    cut = order.values.gather(1, mask.shape[1] - count[:, None])
    above, tied = order.flat > cut, order.flat == cut
    hits = (above & mask).sum(1) + (count - above.sum(1)) * (tied & mask).sum(1) / tied.sum(1)
    return _where_masked(hits / count, mask)


def _count(batch: Batch, k: int | None, fraction: float | None) -> Tensor:
    if k and fraction:
        raise OptionError("k", "give k or fraction, not both.")
    if k and k > batch.valid[0].numel():
        raise OptionError("k", f"it is {k}, but a map has {batch.valid[0].numel()} positions.")
    sizes = batch.valid.flatten(1).sum(1)
    if fraction:
        return (fraction * sizes.cpu().double()).round().clamp(min=1).to(sizes)
    return sizes.clamp(max=k) if k else _mask(batch).sum(1).clamp(min=1)


def _mask(batch: Batch) -> Tensor:
    return (batch.masks & batch.valid).flatten(1)


def _top(maps: Tensor, batch: Batch, count: int | Tensor) -> Tensor:
    """Positions that do not count are given the map's minimum, which never is among the top."""
    maps, valid = maps.flatten(1), batch.valid.flatten(1)
    return top_weights(maps.where(valid, maps.where(valid, torch.inf).amin(1, keepdim=True)), count)


def _where_masked(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask.any(1), torch.nan)
