"""Samples that are read when asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Dataset

from salcheck.data.arrays import KEPT_BYTES
from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError

Reader = Callable[[Indices], Tensor]


@dataclass(eq=False)
class LazyRows(Dataset[Tensor]):
    """Some rows of a source, which `read` turns into a batch."""

    read: Reader
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.read(self.rows[[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Tensor]:
        return list(self.read(self.rows[list(indices)]))


def held_or_streamed(read: Reader, rows: Indices) -> Tensor | LazyRows:
    """The rows as one tensor if that is small, and otherwise as a data set."""
    first = read(rows[:1])
    if first.nbytes * len(rows) <= KEPT_BYTES:
        return read(rows)
    if not torch.allclose(first, read(rows[:1]), rtol=0, atol=0, equal_nan=True):
        raise SalcheckError(
            "reading a sample twice gives different values, so its maps could not be compared. "
            "Take the random augmentation out of the data set."
        )
    return LazyRows(read, rows)
