"""A shortcut that a copy of the model has learned, and how well a map finds it."""

from typing import NamedTuple, Protocol

from torch import Tensor

from salcheck.data.samples import Samples
from salcheck.model.runner import Runner


class Stamped(NamedTuple):
    """Samples with both marks, and the raised output as their target.

    `own` and `other`, shaped like the maps, say where the marks lie. `kept` marks the samples on
    which the shortcut is known to work.
    """

    samples: Samples
    own: Tensor
    other: Tensor
    kept: Tensor

    def preference(self, maps: Tensor) -> Tensor:
        """From 1, for a map that sees only the copy's own mark, to -1. NaN if it is not known."""
        sizes = maps.abs().cpu().double()
        own, other = ((sizes * mark.cpu()).flatten(1).sum(1) for mark in (self.own, self.other))
        found = ((own - other) / (own + other)).where(own + other != 0, 0)
        return found.where(self.kept.cpu(), float("nan"))


class Planted(Protocol):
    def stamp(self, samples: Samples, runner: Runner) -> Stamped: ...
