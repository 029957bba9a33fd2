"""Samples that are read when asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Dataset

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError

MAX_BYTES_IN_MEMORY = 256 * 2**20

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
    if first.nbytes * len(rows) <= MAX_BYTES_IN_MEMORY:
        return read(rows)
    if not torch.allclose(first, read(rows[:1]), rtol=0, atol=0, equal_nan=True):
        raise SalcheckError(
            "reading a sample twice gives different values, so its maps could not be compared. "
            "Take the random augmentation out of the data set."
        )
    return LazyRows(read, rows)


def stack(samples: Sequence[Tensor], names: Sequence[object], advice: str) -> Tensor:
    """Samples as a batch, or an error that names two of different shapes."""
    for sample, name in zip(samples, names, strict=True):
        if sample.shape != samples[0].shape:
            raise SalcheckError(
                f"sample {name} has the shape {list(sample.shape)}, but sample {names[0]} has "
                f"{list(samples[0].shape)}. {advice}"
            )
    return torch.stack(list(samples))
