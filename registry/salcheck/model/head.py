"""Calls a model so that it gives logits, each of which depends on its own sample alone."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from salcheck.errors import SalcheckError
from salcheck.model.trace import operation_name
from salcheck.state import state_kept

SQUASHES = ("softmax", "log_softmax", "sigmoid", "log_sigmoid", "special_expit")


class _Squashes(TorchFunctionMode):
    """Keeps the inputs of the last few softmaxes and sigmoids, be they modules or functions."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.inputs: deque[Tensor] = deque(maxlen=count)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operation_name(func) in SQUASHES:
            self.inputs.append(args[0] if args else kwargs["input"])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Head:
    """How to get logits `[N, classes]` out of a model. A single logit z becomes (-z, z).

    `squash` counts back from the end of a pass to the softmax or sigmoid that reads the logits; 0
    stands for none. `independent` classes each have a sigmoid, not one softmax. `is_probability`
    marks an output whose logits are out of reach. A model that runs `alone` gets one sample a
    call, and one that `keeps_state` starts each call as it was handed over.
    """

    selector: int | str | None
    squash: int
    width: int
    explained: str
    returns_logits: bool
    independent: bool
    is_probability: bool = False
    alone: bool = False
    keeps_state: bool = False

    @property
    def classes(self) -> int:
        return max(2, self.width)

    @property
    def plain(self) -> bool:
        """Whether calling the model is all there is to do."""
        return self.returns_logits and not (self.alone or self.keeps_state)

    def __call__(
        self,
        model: nn.Module,
        inputs: Tensor,
        extras: Mapping[str, Tensor],
        forward: Callable[..., Any] | None = None,
    ) -> Tensor:
        if self.alone and len(inputs) > 1:
            parts = (
                (inputs[[row]], {name: values[[row]] for name, values in extras.items()})
                for row in range(len(inputs))
            )
            return torch.cat([self(model, *part, forward) for part in parts])
        squashes = _Squashes(self.squash) if self.squash else None
        with state_kept(model) if self.keeps_state else nullcontext(), squashes or nullcontext():
            output = (model if forward is None else forward)(inputs, **extras)
        return self.shaped(squashes.inputs[0] if squashes else select(output, self.selector))

    def shaped(self, scores: Tensor) -> Tensor:
        logits = scores.reshape(-1, self.width)
        logits = logits.float() if logits.element_size() < 4 else logits  # After autocast.
        if self.width > 1:
            return logits
        return torch.cat([1 - logits if self.is_probability else -logits, logits], 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.is_probability:
            return logits
        return logits.sigmoid() if self.independent else logits.softmax(1)

    def check_classes(self, classes: NDArray[Any], name: str) -> None:
        if len(outside := np.flatnonzero((classes < 0) | (classes >= self.classes))):
            raise SalcheckError(
                f"{name}: sample {outside[0]} has class {classes[outside[0]]}, which is out of"
                f" range: the model has {self.classes} classes, 0 to {self.classes - 1}."
            )

    def attach(self, model: nn.Module, extras: Callable[[int], Mapping[str, Tensor]]) -> None:
        """Make `model(inputs)` return logits. `extras` gives the extra inputs for a row count."""
        patched, kind = vars(model).pop("forward", None), type(model)

        def forward(module: nn.Module, inputs: Tensor, **given: Tensor) -> Tensor:
            own = patched or partial(kind.forward, module)
            return self(module, inputs, given or extras(len(inputs)), own)

        # A patched instance would refer to itself, and keep its weights until a full collection.
        model.__class__ = type(kind.__name__, (kind,), {"forward": forward})


def select(output: Any, selector: int | str | None) -> Any:
    if selector is None:
        return output
    if isinstance(output, Tensor):
        raise TypeError
    if isinstance(selector, int) or isinstance(output, Mapping):
        return output[selector]
    return getattr(output, selector)
