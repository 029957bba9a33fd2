"""What calls of plugins share: for a chunk of samples, for one variant, and within one call."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor, nn

from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.engine.valid import ValidPart
from salcheck.model.copies import Weights
from salcheck.model.fast import Tapes
from salcheck.model.places.grids import Grid
from salcheck.model.runner import Pass, Runner, Scores
from salcheck.registry.plugin import Plugin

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


@dataclass
class CallState:
    """One call of one plugin: what it has asked for so far.

    For a measure, `again` makes the maps that it is scoring for other samples.
    """

    plugin: Plugin | None = None
    again: Callable[[Samples], Tensor] | None = None
    places: set[str | None] = field(default_factory=set)
    calls: Iterator[int] = field(default_factory=count)
    grids: list[Grid] = field(default_factory=list)
    # The latest copy of the model, with the samples that it is bound to.
    model: tuple[object, nn.Module] | None = None
