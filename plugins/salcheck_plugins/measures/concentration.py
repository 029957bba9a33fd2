"""How much of a map lies in few positions. A single dot is best, so these rank nothing alone."""

import torch
from torch import Tensor

from salcheck import Batch, measure


@measure(lower_is_better=True)
def entropy(maps: Tensor, batch: Batch) -> Tensor:
    """Shannon entropy in nats of a map's magnitudes, scaled to sum to 1."""
    terms: Tensor = torch.special.entr(_shares(maps, batch))
    return terms.sum(1)


def gini(maps: Tensor, batch: Batch) -> Tensor:
    """The Gini index of a map's magnitudes: 0 if they are even, and near 1 for a single dot."""
    shares = _shares(maps, batch).sort(1, descending=True).values
    count = batch.valid.flatten(1).sum(1).cpu()
    return 1 - (shares * (2 * torch.arange(shares.shape[1]) + 1)).sum(1) / count


def _shares(maps: Tensor, batch: Batch) -> Tensor:
    mass = maps.where(batch.valid, 0).flatten(1).abs().cpu().double()
    return mass / mass.sum(1, keepdim=True)
