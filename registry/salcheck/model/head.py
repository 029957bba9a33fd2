"""Calls a model so that it gives what its task reads, for each sample by itself."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from salcheck.data.samples import Samples
from salcheck.model.entry import Entry, widened
from salcheck.model.intercept import Intercept
from salcheck.model.task import Task
from salcheck.state import state_kept

SQUASHES = ("softmax", "log_softmax", "sigmoid", "log_sigmoid", "special_expit")


def _keep_input(kept: deque[Tensor], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kept.append(args[0] if args else kwargs["input"])
    return function(*args, **kwargs)


@dataclass(frozen=True)
class Head:
    """The way from samples to the task's scores.

    The inputs go in by `entry`, and `selector` picks a part of its output. If the task
    reads one tensor, a sample of it has `shape`. `squash` counts back from the end of a pass to a
    softmax or sigmoid whose input is read instead. A model that runs `alone` gets one sample a
    call, and one that `keeps_state` starts each call as it was handed over.
    """

    task: Task
    entry: Entry
    selector: int | str | None
    shape: tuple[int, ...] | None = None
    squash: int = 0
    explained: str = ""
    is_probability: bool = False
    is_bare: bool = False
    alone: bool = False
    keeps_state: bool = False

    @property
    def is_mirrored(self) -> bool:
        """Whether one output stands for two classes, so that one's map is the other's negative."""
        return self.task.traits.logits and self.shape is not None and self.shape[0] == 1

    def __call__(
        self, model: nn.Module, samples: Samples, forward: Callable[..., Any] | None = None
    ) -> Tensor:
        return self.task.columns(self.output(model, samples, forward), samples.targets)

    def output(
        self, model: nn.Module, samples: Samples, forward: Callable[..., Any] | None = None
    ) -> Any:
        if self.alone and len(samples) > 1:
            rows = (samples[row : row + 1] for row in range(len(samples)))
            return tree_map(joined, *(self.output(model, row, forward) for row in rows))
        logits = deque[Tensor](maxlen=self.squash)
        squashes = Intercept(partial(_keep_input, logits), SQUASHES) if self.squash else None
        # A copy, since models may edit their input in place.
        given = samples.inputs.clone(), samples.extras
        with state_kept(model) if self.keeps_state else nullcontext(), squashes or nullcontext():
            output = self.entry.call(model, *given, forward)
        return self.shaped(logits[0] if squashes else select(output, self.selector))

    def shaped(self, output: Any) -> Any:
        if self.shape is None:
            return tree_map_only(Tensor, widened, output) if self.entry.halved else output
        values = widened(output.reshape(-1, *self.shape) if len(self.shape) == 1 else output)
        if self.is_probability and self.is_mirrored:
            return torch.cat([1 - values, values], 1)
        return values

    def attach(self, model: nn.Module, samples: Samples) -> None:
        """Make `model(inputs)` return the task's columns, for rows that cycle through samples."""
        if self.is_bare and not (self.alone or self.keeps_state or samples.extras):
            return
        patched, kind = vars(model).pop("forward", None), type(model)

        def forward(module: nn.Module, inputs: Tensor, **given: Tensor) -> Tensor:
            own = Samples(inputs, samples.indices, samples.ids, given) if given else samples
            return self(module, own.at(inputs), patched or partial(kind.forward, module))

        # A patched instance would refer to itself, and keep its weights until a full collection.
        model.__class__ = type(kind.__name__, (kind,), {"forward": forward})


def joined(*rows: Any) -> Any:
    return torch.cat(rows) if isinstance(rows[0], Tensor) and rows[0].ndim else rows[0]


def select(output: Any, selector: int | str | None) -> Any:
    if selector is None:
        return output
    if isinstance(output, Tensor):
        raise TypeError
    if isinstance(selector, int) or isinstance(output, Mapping):
        return output[selector]
    return getattr(output, selector)
