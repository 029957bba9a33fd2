"""Quick ways to sort and rank the rows of a matrix. They give the values of the plain ways."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# A single-precision value that is stored as a double has room for a position below this.
SPARE = 1 << 28


def sort_rows(flat: Tensor) -> tuple[Tensor, Tensor]:
    """`flat.sort(1)`: each row's values in ascending order, and where each of those came from."""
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


def centred_ranks(values: Tensor) -> Tensor:
    """`2 * rankdata(row) - (len(row) + 1)` for rows that are sorted. Ties share their mean rank."""
    # On the CPU, NumPy's versions of the steps take less than half the time of torch's.
    return torch.as_tensor(_centred_ranks(values.numpy() if values.is_cpu else values))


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
