"""What a plugin of each kind looks like, and what it may declare about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray
    from torch import Tensor

    from salcheck.engine.batch import Batch
    from salcheck.engine.control_batch import ControlBatch

Direction = bool | Callable[[dict[str, Any]], bool]

KINDS = ("explainer", "control", "randomization", "metric", "measure", "task", "suite")


class Explainer(Protocol):
    """Returns attributions of the inputs' shape, or with one channel."""

    def __call__(self, batch: Batch, /) -> Tensor | NDArray[Any]: ...


class Control(Protocol):
    """An explainer that is given no model."""

    def __call__(self, batch: ControlBatch, /) -> Tensor | NDArray[Any]: ...


class Metric(Protocol):
    """Compares maps `[N, ...]` row by row, and returns `[N]`."""

    def __call__(self, a: Tensor, b: Tensor, /) -> Tensor | NDArray[Any]: ...


class PreparedMetric(Protocol):
    """The faster form of a metric: `prepare` runs once a map."""

    def prepare(self, maps: Tensor, /) -> Any: ...
    def compare(self, a: Any, b: Any, /) -> Tensor | NDArray[Any]: ...


class Measure(Protocol):
    """Scores maps `[N, ...]` one by one. The batch holds the trained model and the masks."""

    def __call__(self, maps: Tensor, batch: Batch, /) -> Tensor | NDArray[Any]: ...


class Randomization(Protocol):
    """Declares stages. It gets the model's layers from the output down."""

    def __call__(self, layers: Sequence[Layer], /) -> Iterable[Stage]: ...


class Task(Protocol):
    """Says which number of a sample is explained. A function of the output alone will do too.

    `targets` sees the trained model's output, and the user's `targets` or None. It returns a tensor
    or a dict of tensors, with a row a sample, and those stay fixed for every randomized model.
    """

    def targets(self, output: Any, given: Tensor | None, /) -> Any: ...
    def score(self, output: Any, targets: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    """A block of the model, with the names of the tensors that training has shaped in it."""

    name: str
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class Retraining:
    """Asks for a model trained from a fresh initialization.

    With `relabel(labels, groups, rng)`, it learns those labels and is compared with a twin that
    learned the true ones. Without, it learns the true labels, and its cells get no verdict.
    """

    relabel: Callable[[NDArray[Any], NDArray[Any], Generator], NDArray[Any]] | None = None


@dataclass(frozen=True)
class Stage:
    """One step of a randomization. It sets one of `reinitialize`, `retrain` and `retarget`.

    `transform(tensor)` replaces the layers' initializers; it gets a copy of each trained tensor.
    `statistics` says what becomes of their running statistics. `retarget(target, classes, rng)`
    picks the class to explain for one sample.
    """

    name: str
    reinitialize: Sequence[Layer] | Literal["all"] = ()
    transform: Callable[[Tensor], Tensor] | None = None
    statistics: Literal["auto", "reset", "keep", "reestimate"] = "auto"
    retrain: Retraining | None = None
    retarget: Callable[[int, int, Generator], int] | None = None


@dataclass(frozen=True)
class Traits:
    signed: bool = True
    rows_cycle: bool = False
    ignores_target: bool = False
    distance: bool = False
    neighbours: bool = False
    repeats: int | None = None
    lower_is_better: Direction = False
    costly: bool = False
    needs_sign: bool = False
    target: str = ""
    keys: tuple[str, ...] = ()
    logits: bool = False
    shows_all: bool = False
    continuous: bool = False
    last_token: bool = False


def traits_of(plugin: Any) -> Traits:
    declared = getattr(plugin, "_salcheck_traits", None)
    if declared is None and hasattr(plugin, "func"):  # functools.partial
        return traits_of(plugin.func)
    return declared or Traits()


def _declare[F](traits: Traits) -> Callable[[F], F]:
    def mark(plugin: F) -> F:
        plugin._salcheck_traits = traits  # type: ignore[attr-defined]
        return plugin

    return mark


def explainer[F](
    *,
    signed: bool = True,
    rows_cycle: bool = False,
    ignores_target: bool = False,
    costly: bool = False,
) -> Callable[[F], F]:
    """Declare an explainer or control. Maps that are never negative have no signed view.

    With extra inputs, an explainer gets one sample at a time, unless it declares that the rows it
    sends through the model cycle through the batch's samples in order.

    `ignores_target` says that the map is the same for every target by design. It changes no
    verdict, and lets the report say why the explainer fails. `rank` tries a `costly` explainer
    only if it is named.
    """
    return _declare(
        Traits(signed=signed, rows_cycle=rows_cycle, ignores_target=ignores_target, costly=costly)
    )


def metric[F](*, distance: bool = False, neighbours: bool = False) -> Callable[[F], F]:
    """Declare a metric. For a distance, smaller means more alike.

    One that compares neighbouring positions is skipped where their order means nothing.
    """
    return _declare(Traits(distance=distance, neighbours=neighbours))


def randomization[F](*, repeats: int | None = None) -> Callable[[F], F]:
    """Declare a randomization whose default number of repeats is not the suite's."""
    return _declare(Traits(repeats=repeats))


def measure[F](
    *, lower_is_better: Direction = False, costly: bool = False, needs_sign: bool = False
) -> Callable[[F], F]:
    """Declare a measure, and which way is good. That may be a function of the dict of options.

    A `costly` one scores only the trained maps, the controls and each randomization's last stage.
    One that `needs_sign` does not score the magnitude of signed maps.
    """
    return _declare(Traits(lower_is_better=lower_is_better, costly=costly, needs_sign=needs_sign))


def task[F](
    *,
    target: str = "",
    keys: Sequence[str] = (),
    logits: bool = False,
    shows_all: bool = False,
    continuous: bool = False,
    last_token: bool = False,
) -> Callable[[F], F]:
    """Declare a task. `target` is its word for a numbered target, such as "class".

    For a task with `accepts`: the `keys` of the output to try first, and whether it reads `logits`,
    before a final softmax or sigmoid. With `shows_all`, explainers get its `scores` and choose by
    `batch.targets`. For a `continuous` one, R² is reported in the place of accuracy. With
    `last_token`, the task gets a language model's output at each sample's last real token.
    """
    return _declare(
        Traits(
            target=target,
            keys=tuple(keys),
            logits=logits,
            shows_all=shows_all,
            continuous=continuous,
            last_token=last_token,
        )
    )
