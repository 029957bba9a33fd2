"""Where models are trained and saved."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from salcheck.model.copies import Weights
from salcheck.model.variants import VariantMaker
from salcheck.training.trainer import Behaviour

Facts = dict[str, Any]
Trained = tuple[Weights, Facts]
OnStep = Callable[[str], None]
Spread = Callable[[object, Sequence[Callable[..., Any]]], list[Callable[[], Any]]]


@dataclass(frozen=True)
class Untrained:
    """What comes back in place of a result that no worker could give."""

    reason: str


class Shelf:
    """For trained models. This one keeps none. `trainer` tells how the trainer behaves now."""

    def saved_model(self, key: str, trainer: Callable[[], Behaviour]) -> Trained | None:
        return None

    def save_model(self, key: str, trainer: Callable[[], Behaviour], model: Trained) -> None:
        pass


@dataclass
class Workshop:
    """It trains in this process, unless it can `spread` the calls of `start` over workers."""

    maker: VariantMaker
    shelf: Shelf = field(default_factory=Shelf)
    on_step: OnStep = lambda what: None
    spread: Spread | None = None

    def start[T](
        self, material: object, calls: Sequence[Callable[..., T]], can_travel: bool = True
    ) -> list[Callable[[], T]]:
        """For each `call(material, maker, on_step)`, a function that gives its result.

        This process makes a call only when its result is asked for. Workers go ahead, and get
        the `material` once.
        """
        here = [partial(call, material, self.maker, self.on_step) for call in calls]
        if not (self.spread and calls and can_travel):
            return [*here]
        there = self.spread(material, calls)
        return [partial(_there_or_here, *both) for both in zip(there, here, strict=True)]


def _there_or_here[T](there: Callable[[], T | Untrained], here: Callable[[], T]) -> T:
    """A user's `fit` may need this process: its files, or its right to start a DataLoader's."""
    if not isinstance(remote := there(), Untrained):
        return remote
    result = here()
    warnings.warn(
        f"A model was trained in the calling process, since no worker could: {remote.reason}",
        stacklevel=2,
    )
    return result
