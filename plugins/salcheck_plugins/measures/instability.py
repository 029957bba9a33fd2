from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from salcheck import Batch, measure
from salcheck_plugins.limits import Draws
from salcheck_plugins.ranges import range_of


@measure(lower_is_better=True, costly=True)
def instability(
    maps: Tensor,
    batch: Batch,
    *,
    draws: Draws = 10,
    noise: PositiveFloat = 0.02,
    statistic: Literal["mean", "max"] = "mean",
) -> Tensor:
    """How far a map moves under faint uniform noise on the input, as a share of its own norm."""
    span = range_of(batch)
    if batch.is_table and len(rows := batch.background(256)) > 1:
        # A column of large numbers must not set the noise for a column of small ones.
        span = span.minimum(rows.amax(0) - rows.amin(0))
    own, changes = maps.flatten(1).cpu().double(), []
    for draw in range(draws):
        # Negative draws, since SmoothGrad and its like use the others.
        uniform = torch.erf(batch.noise(-1 - draw) / 2**0.5)
        moved = batch.explain_again(batch.inputs + noise * span * uniform)
        changes.append((moved.flatten(1).cpu().double() - own).norm(dim=1))
    found: Tensor = torch.stack(changes) / own.norm(dim=1)
    return found.mean(0) if statistic == "mean" else found.amax(0)
