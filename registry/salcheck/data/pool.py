"""A seeded choice of the samples that is the same for every chunk and every worker."""

from typing import Any

from torch import Tensor

from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError


class Pool:
    """Serves backgrounds and calibration. A worker gets the rows that were taken so far."""

    def __init__(self, data: Data, seed: int) -> None:
        self._data: Data | None = data
        self._seed, self._total = seed, len(data.inputs)
        self._rows: tuple[Tensor, dict[str, Tensor]] | None = None

    def take(self, count: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Up to `count` inputs, with their extra inputs."""
        if self._rows is None or len(self._rows[0]) < min(count, self._total):
            if self._data is None:
                raise SalcheckError(
                    "a worker was asked for more background than in the first call."
                )
            self._rows = self._data.read(self._data.inputs.spread(count, self._seed))
        inputs, extras = self._rows
        return inputs[:count], {name: rows[:count] for name, rows in extras.items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data": None}
