"""Where models are trained and saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from salcheck.model.copies import Weights
from salcheck.model.variants import VariantMaker
from salcheck.training.trainer import Behaviour

T = TypeVar("T")
Facts = dict[str, Any]
Trained = tuple[Weights, Facts]
OnStep = Callable[[str], None]


class Material(Protocol):
    """What several trainings share. A worker gets it once, if it `can_travel`."""

    @property
    def description(self) -> str: ...

    @property
    def can_travel(self) -> bool: ...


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
    shelf: Shelf = Shelf()  # noqa: RUF009
    on_step: OnStep = lambda what: None
    spread: Callable[[Material, Sequence[Callable[..., Any]]], list[Callable[[], Any]]] | None = (
        None
    )

    def start(self, material: Material, calls: Sequence[Callable[..., T]]) -> list[Callable[[], T]]:
        """For each `call(material, maker, on_step)`, a function that gives its result.

        This process makes a call only when its result is asked for. Workers go ahead.
        """
        if self.spread and material.can_travel:
            return self.spread(material, calls)
        return [partial(call, material, self.maker, self.on_step) for call in calls]
