"""One sort of a batch of maps, shared by the metrics that need ranks or percentiles."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

SPARE = 1 << 28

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
        # On the CPU, NumPy's versions of these steps take less than half the time of torch's.
        return torch.as_tensor(
            _centred_ranks(self.values.numpy() if self.values.is_cpu else self.values)
        )


def _centred_ranks(values: Any) -> Any:
    xp: Any = torch if isinstance(values, Tensor) else np
    (count, size), device = values.shape, values.device
    untied = xp.asarray(xp.arange(1 - size, size, 2, device=device), dtype=values.dtype)
    ranks = xp.tile(untied, (count,))
    as_before = xp.zeros(count * size + 1, dtype=bool, device=device)
    as_before[:-1].reshape(count, size)[:, 1:] = values[:, 1:] == values[:, :-1]
    first, last = xp.where(as_before[1:] != as_before[:-1])[0].reshape(-1, 2).T
    repeat = np.repeat if xp is np else torch.repeat_interleave
    tied = as_before[1:] | as_before[:-1]
    ranks[tied] = repeat((ranks[first] + ranks[last]) / 2, last - first + 1)
    return ranks.reshape(count, size)


def ordering(maps: Tensor) -> Ordering:
    """Metrics are called in turn on equal maps, so the latest sort is the one worth keeping."""
    flat, latest = maps.flatten(1), getattr(_latest, "ordering", None)
    same = latest and (latest.flat.dtype, latest.flat.device) == (flat.dtype, flat.device)
    if not (same and latest and torch.equal(latest.flat, flat)):
        latest = _latest.ordering = Ordering(flat.clone(), *_sort(flat))
    assert isinstance(latest, Ordering)
    return latest


def _sort(flat: Tensor) -> tuple[Tensor, Tensor]:
    if not flat.is_cpu or flat.dtype != torch.float32 or flat.shape[1] >= SPARE:
        return flat.sort(1)
    # NumPy sorts with vector instructions, several times faster than any argsort. As a double, a
    # value has room for its position in bits that round away. The offset keeps zeros from turning
    # into subnormal numbers, which a CPU may be set to flush.
    keys = np.add(flat.detach().numpy(), 2.0**-900, dtype=np.float64, order="C")
    bits = keys.view(np.int64)
    bits |= np.arange(flat.shape[1])
    keys.sort(1)
    values = keys.astype(np.float32)
    bits &= SPARE - 1
    return torch.from_numpy(values), torch.from_numpy(bits)
