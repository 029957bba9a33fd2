"""What calls of plugins share: for a chunk of samples, for one variant, and within one call."""

import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor, nn

from salcheck.criteria import TOO_COSTLY
from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.engine.valid import ValidPart
from salcheck.errors import NotApplicable
from salcheck.model.copies import Weights
from salcheck.model.fast import Tapes
from salcheck.model.places.grids import Grid
from salcheck.model.runner import Pass, Runner, Scores
from salcheck.registry.plugin import Plugin

Cost = tuple[int, float]
INPUT = None
Places = frozenset[str | None]
"""Where gradients are read: layers by their names, and the input as `INPUT`."""


@dataclass(frozen=True)
class ChunkContext:
    """What stays the same for a chunk of samples, whichever variant is explained.

    `once` is None where the samples' inputs have been replaced.
    """

    pool: Pool
    channel_axis: int | None
    runner: Runner | None = None
    tapes: Tapes | None = None
    noise: dict[Hashable, Tensor] = field(default_factory=dict)
    once: dict[Hashable, Any] | None = field(default_factory=dict)
    part: ValidPart | None = None


@dataclass
class PassCache:
    """One variant on one chunk. Its explainers share what is computed for any of them."""

    seed: int
    weights: Weights = field(default_factory=dict)
    places: Places = frozenset()
    passes: list[Pass] = field(default_factory=list)
    scores: Scores | None = None
    shared: dict[Hashable, Any] = field(default_factory=dict)
    costs: dict[Hashable, Cost] = field(default_factory=dict)


@dataclass
class Meter:
    """What one call costs: rows through the model, and seconds. It stops at a `limit` of rows.

    What the call takes from a cache counts as it did for the call that computed it.
    """

    limit: float = math.inf
    rows: int = 0
    _began: float = field(default_factory=time.perf_counter)
    _counted: set[Hashable] = field(default_factory=set)

    @property
    def cost(self) -> Cost:
        return self.rows, time.perf_counter() - self._began

    def spend(self, rows: int) -> None:
        self.rows += rows
        if self.rows > self.limit:
            raise NotApplicable(TOO_COSTLY)

    def note(self, cache: PassCache, key: Hashable, before: Cost) -> None:
        cache.costs[key] = self.cost[0] - before[0], self.cost[1] - before[1]
        self._counted.add(key)

    def borrow(self, cache: PassCache, key: Hashable) -> None:
        if key not in self._counted:
            self._counted.add(key)
            self._began -= cache.costs[key][1]
            self.spend(cache.costs[key][0])


@dataclass
class CallState:
    """One call of one plugin: what it has asked for so far.

    For a measure, `again` makes the maps that it is scoring for other samples.
    """

    plugin: Plugin | None = None
    again: Callable[[Samples], Tensor] | None = None
    meter: Meter = field(default_factory=Meter)
    places: set[str | None] = field(default_factory=set)
    calls: Iterator[int] = field(default_factory=count)
    grids: list[Grid] = field(default_factory=list)
    # The latest copy of the model, with the samples that it is bound to.
    model: tuple[object, nn.Module] | None = None
