from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from salcheck import Batch, measure
from salcheck_plugins.limits import Draws
from salcheck_plugins.ranges import range_of
from salcheck_plugins.removal.fills import movable

KEPT_INPUT_BYTES = 256 << 20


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
    own, changes = maps.flatten(1).cpu().double(), []
    for draw in range(draws):
        make = partial(_noisy, batch, noise, draw)
        is_kept = draw * batch.inputs.nbytes < KEPT_INPUT_BYTES
        moved = batch.explain_again(batch.once(("noisy", noise, draw), make) if is_kept else make())
        changes.append((moved.flatten(1).cpu().double() - own).norm(dim=1))
    found: Tensor = torch.stack(changes) / own.norm(dim=1)
    return found.mean(0) if statistic == "mean" else found.amax(0)


def _noisy(batch: Batch, noise: float, draw: int) -> Tensor:
    """Numbers are drawn for the valid positions alone, so that padding changes none."""
    inputs, span = batch.inputs, range_of(batch)
    if batch.is_table and len(rows := batch.background(256)) > 1:
        # A column of large numbers must not set the noise for a column of small ones.
        span = span.minimum(rows.amax(0) - rows.amin(0))
    valid = movable(batch).expand_as(inputs)
    numbers = [
        np.random.default_rng([seed, draw]).uniform(-noise, noise, count)
        for seed, count in zip(batch.seeds, valid.flatten(1).sum(1).tolist(), strict=True)
    ]
    shares = torch.from_numpy(np.concatenate(numbers)).to(inputs)
    return inputs + span * torch.zeros_like(inputs).masked_scatter(valid, shares)
