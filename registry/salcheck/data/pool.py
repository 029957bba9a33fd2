"""A seeded choice of the samples that is the same for every chunk and every worker."""

from typing import Any

from salcheck.data.dataset import Data
from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError


class Pool:
    """Serves backgrounds and calibration. A worker gets the samples that were taken so far."""

    def __init__(self, data: Data, seed: int) -> None:
        self._data: Data | None = data
        self._seed, self._total = seed, len(data.inputs)
        self._taken: Samples | None = None

    def take(self, count: int) -> Samples:
        """Up to `count` of them."""
        if self._taken is None or len(self._taken) < min(count, self._total):
            if self._data is None:
                raise SalcheckError(
                    "a worker was asked for more background than in the first call."
                )
            self._taken = self._data.read(self._data.inputs.spread(count, self._seed))
        return self._taken[:count]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data": None}
