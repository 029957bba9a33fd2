"""A seeded choice of the samples that is the same for every chunk and every worker."""

from collections.abc import Callable
from typing import Any

from salcheck.data.dataset import Data
from salcheck.data.samples import Samples
from salcheck.data.substitutes import Substitutes
from salcheck.errors import SalcheckError


class Pool:
    """Serves backgrounds, fills and calibration. A worker gets what was asked for so far."""

    def __init__(
        self, data: Data, seed: int, survey: Callable[[], Substitutes] | None = None
    ) -> None:
        self._data: Data | None = data
        self._seed, self._total, self._survey = seed, len(data.inputs), survey
        self._taken: Samples | None = None
        self._substitutes: Substitutes | None = None

    def take(self, count: int) -> Samples:
        """Up to `count` of them."""
        if self._taken is None or len(self._taken) < min(count, self._total):
            if self._data is None:
                raise SalcheckError(
                    "a worker was asked for more background than in the first call."
                )
            self._taken = self._data.read(self._data.inputs.spread(count, self._seed))
        return self._taken[:count]

    @property
    def substitutes(self) -> Substitutes:
        if self._substitutes is None:
            if self._survey is None:
                raise SalcheckError("a worker was asked for a fill that the first call was not.")
            self._substitutes = self._survey()
        return self._substitutes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data": None, "_survey": None}
