"""Areas under the trained model's curves as a map's top positions are taken out or put in."""

import torch
from torch import Tensor

from salcheck import Batch, NotApplicable, NumberOrArray, measure
from salcheck_plugins.explainers.references import baseline_for
from salcheck_plugins.limits import Steps


@measure(lower_is_better=True)
def deletion(
    maps: Tensor, batch: Batch, *, steps: Steps = 10, baseline: NumberOrArray = 0.0
) -> Tensor:
    """Area under the target's probability as the top positions are replaced by the baseline."""
    return _area(maps, batch, batch.inputs, baseline_for(batch, baseline), steps)


def insertion(
    maps: Tensor, batch: Batch, *, steps: Steps = 10, baseline: NumberOrArray = 0.0
) -> Tensor:
    """Area under the target's probability as the top positions are put into the baseline."""
    return _area(maps, batch, baseline_for(batch, baseline), batch.inputs, steps)


def _heights(batch: Batch, inputs: Tensor) -> Tensor:
    """The target's probability or, in a task without one, minus the change of the score."""
    try:
        return batch.probabilities(inputs).view(-1, len(batch))
    except NotApplicable:
        intact = batch.shared("score", lambda: batch.score(batch.inputs))
        return -(batch.score(inputs).view(-1, len(batch)) - intact).abs()


@torch.no_grad()
def _area(maps: Tensor, batch: Batch, start: Tensor, end: Tensor, steps: int) -> Tensor:
    # Ties are broken at random: in reading order, a map of zeros would peel off the top rows.
    noise = batch.noise()
    noise = noise if batch.channel_axis is None else noise.select(batch.channel_axis, 0)
    shuffle = noise.flatten(1).argsort(1)
    values = maps.where(batch.valid, -torch.inf).flatten(1).gather(1, shuffle)
    order = shuffle.gather(1, values.argsort(dim=1, descending=True, stable=True))
    places = torch.arange(order.shape[1], device=maps.device).expand_as(order)
    ranks = torch.empty_like(order).scatter_(1, order, places).view(maps.shape)
    ranks = ranks if batch.channel_axis is None else ranks.unsqueeze(batch.channel_axis)
    valid = batch.valid.view_as(ranks)
    start, sizes = start.where(valid, batch.inputs), valid.flatten(1).sum(1)
    counts = (
        torch.linspace(0, 1, min(steps, int(sizes.max())) + 1).to(start)[:, None] * sizes
    ).round()
    curve = []
    for some in counts.view(*counts.shape, *[1] * (ranks.ndim - 1)).split(
        max(1, batch.max_rows // len(batch))
    ):
        inputs = torch.cat([end.where(ranks < count, start) for count in some])
        curve.append(_heights(batch, inputs))
    return torch.trapezoid(torch.cat(curve), counts / sizes, dim=0)
