"""One sort of a batch of maps, shared by the metrics that need ranks or percentiles."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from salcheck_plugins.metrics.sorting import centred_ranks, sort_rows

_latest = threading.local()


@dataclass(frozen=True)
class Ordering:
    """Flattened maps, their values in ascending order, and where each of those came from."""

    flat: Tensor
    values: Tensor
    positions: Tensor

    def percentile(self, share: float) -> Tensor:
        """Interpolated linearly, as a column."""
        place = share * (self.values.shape[1] - 1)
        below = self.values[:, int(place), None]
        return torch.lerp(below, self.values[:, int(np.ceil(place)), None], place % 1)

    def centred_ranks(self) -> Tensor:
        """Twice the average rank of each sorted value, less the mean of those."""
        return centred_ranks(self.values)


def ordering(maps: Tensor) -> Ordering:
    """Metrics are called in turn on equal maps, so the latest sort is the one worth keeping."""
    flat, latest = maps.flatten(1), getattr(_latest, "ordering", None)
    same = latest and (latest.flat.dtype, latest.flat.device) == (flat.dtype, flat.device)
    if not (same and latest and torch.equal(latest.flat, flat)):
        latest = _latest.ordering = Ordering(flat.clone(), *sort_rows(flat))
    assert isinstance(latest, Ordering)
    return latest
