"""Some samples in memory, with all that belongs to each."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Samples:
    """Every tensor has a row for each sample.

    `indices` count the run's samples and key their random numbers; `ids` are their rows in the
    user's data. `targets` are as the task fixed them, and `region` is where those lie in the input.
    `maps` were made elsewhere. `start` is the first one's row in the run, which repeats a sample
    for each of its top classes.
    """

    inputs: Tensor
    indices: Tensor
    ids: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    masks: Tensor | None = None
    valid: Tensor | None = None
    targets: Any = None
    region: Tensor | None = None
    start: int = 0
    maps: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | list[int]) -> Samples:
        first = rows.indices(len(self))[0] if isinstance(rows, slice) else rows[0]
        return replace(self._changed(lambda values: values[rows]), start=self.start + first)

    def split(self, size: int) -> list[Samples]:
        if len(self) <= size:
            return [self]
        return [self[start : start + size] for start in range(0, len(self), size)]

    def to(self, device: torch.device, dtype: torch.dtype) -> Samples:
        placed = self._changed(lambda t: t.to(device, dtype if t.is_floating_point() else None))
        return replace(placed, indices=self.indices, ids=self.ids, maps=self.maps)

    @property
    def are_interchangeable(self) -> bool:
        """Whether a row gives the same score, whichever of these samples it is sent for."""
        targets = () if self.targets is None else self.targets
        alike = (rows.equal(rows[:1].expand_as(rows)) for rows in tree_leaves(targets))
        return not self.extras and all(alike)

    def at(self, inputs: Tensor) -> Samples:
        """With other inputs, whose rows cycle through the samples."""
        if len(inputs) == len(self):
            return replace(self, inputs=inputs)
        if not self.extras and self.targets is None:
            return Samples(inputs, self.indices, self.ids)
        if len(inputs) % len(self) and not self.are_interchangeable:
            raise ValueError(
                f"{len(inputs)} rows cannot be matched with the extra inputs or targets of"
                f" {len(self)} samples; use batch.split(1)"
            )
        rows = torch.arange(len(inputs)) % len(self)
        bare = Samples(self.indices, self.indices, self.ids, self.extras, targets=self.targets)
        return replace(bare._changed(lambda values: values[rows]), inputs=inputs)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Samples:
        def changed(value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(value)
            return tree_map_only(Tensor, change, value) if value else value

        return Samples(**{name: changed(value) for name, value in vars(self).items()})
