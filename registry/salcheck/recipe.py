"""What a randomization needs in order to train the model again."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from salcheck.errors import SalcheckError
from salcheck.schema import Table, validate


class Recipe(Table):
    """The settings of the built-in trainer."""

    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat = 3e-3
    batch_size: PositiveInt = 32


@dataclass
class Training:
    """Training data for `labels` and `reseeded`, or models already trained on random labels.

    `fit(model, inputs, labels, seed)` replaces the built-in trainer; it gets a freshly
    initialized copy. Without `epochs`, the built-in trainer goes on until the labels are fitted.
    `checkpoints` are files, state dicts or models, one a repeat; your model is then their twin.
    """

    inputs: Any = None
    labels: Any = None
    groups: Any = None
    fit: Callable[..., Any] | None = None
    epochs: int | None = None
    _: KW_ONLY
    learning_rate: float = Recipe().learning_rate
    batch_size: int = Recipe().batch_size
    extra_inputs: dict[str, Any] | None = None
    checkpoints: Sequence[Any] = ()

    def __post_init__(self) -> None:
        validate(Recipe, {name: getattr(self, name) for name in Recipe.model_fields}, "training")
        if not isinstance(self.checkpoints, list | tuple):
            self.checkpoints = [self.checkpoints]
        if self.inputs is None and not self.checkpoints:
            raise SalcheckError("training: give inputs and labels, or checkpoints.")
        if self.fit is not None and not callable(self.fit):
            raise SalcheckError(f"training.fit: expected a function, not {self.fit!r}.")
