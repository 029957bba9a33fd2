"""What the runner hands to a worker, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from salcheck.data.pool import Pool
from salcheck.model.probes.observation import Probe
from salcheck.model.runner import Runner
from salcheck.model.variants import Variant
from salcheck.registry.plugin import Plugin
from salcheck.settings import Settings

Values = NDArray[np.float64]

LOGITS = "logits"
ITSELF, RERUN, RESAMPLED, CHANCE = "itself", "rerun", "resampled", "chance"
LOGIT_MOMENTS = ("a", "b", "aa", "bb", "ab")
# How far the explained score moved; each model's blended logits; whether the input was ignored.
LOGIT_COLUMNS = (*LOGIT_MOMENTS, "moved", "blend_a", "blend_b", "blind")


class Comparison(NamedTuple):
    """The maps of `subject` on the `reference` model, against something else.

    `against` is a variant's key, another subject's key, or one of the four baselines.
    """

    subject: str
    reference: str
    against: str


Column = tuple[str, str]
"""A view, and the key of a metric or measure."""


@dataclass
class Rows:
    """A run of the things to explain, from position `start`. With top classes, samples recur."""

    start: int
    samples: list[int]
    inputs: Tensor
    targets: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    masks: Tensor | None = None
    valid: Tensor | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def on(self, network: Runner) -> "Rows":
        """The rows on the network's device, in its precision."""
        place = network.place
        extras = {name: place(rows) for name, rows in self.extras.items()}
        masks, valid = (None if each is None else place(each) for each in (self.masks, self.valid))
        return Rows(
            self.start, self.samples, place(self.inputs), place(self.targets), extras, masks, valid
        )

    def __getitem__(self, part: slice | list[int]) -> "Rows":
        places = range(len(self))[part] if isinstance(part, slice) else part
        return Rows(
            self.start + places[0],
            [self.samples[place] for place in places],
            self.inputs[part],
            self.targets[part],
            {name: rows[part] for name, rows in self.extras.items()} or self.extras,
            None if self.masks is None else self.masks[part],
            None if self.valid is None else self.valid[part],
        )


@dataclass
class Job:
    """Everything that is the same for all units. Plugins and variants are held by their keys."""

    template: nn.Module
    probe: tuple[Probe, list[str] | None]
    settings: Settings
    pool: Pool
    explainers: dict[str, Plugin]
    controls: dict[str, Plugin]
    metrics: dict[str, Plugin]
    measures: dict[str, Plugin]
    variants: dict[str, Variant]
    chance_draws: int
    pictured: list[int]
    several_chunks: bool
    shares_layers: bool
    wants: dict[str, set[str | None]] = field(default_factory=dict)

    def plugin(self, key: str) -> Plugin:
        tables = self.explainers, self.controls, self.metrics, self.measures
        return next(table[key] for table in tables if key in table)

    def views(self, subject: str) -> list[str]:
        """Magnitude is always scored, since a signed verdict is read beside it."""
        signed = self.plugin(subject).traits.signed and "signed" in self.settings.views
        return ["magnitude", "signed"] if signed else ["magnitude"]

    def columns(self, task: Comparison) -> list[Column]:
        """The values that a task yields for each sample."""
        if task.subject == LOGITS:
            return [(LOGITS, name) for name in LOGIT_COLUMNS]
        views = self.views(task.subject)
        if task.against in self.explainers:
            views = [view for view in views if view in self.views(task.against)]
        if task.against == CHANCE:
            views = [draw for view in views for draw in self.draws_of(view)]
        scores = [] if task.subject in self.controls else list(self.metrics)
        if task.against == ITSELF or task.against in self.variants:
            scores += self.measures
        return [(view, score) for view in views for score in scores]

    def draws_of(self, view: str) -> list[str]:
        """Each chance draw is kept as a view of its own."""
        return [f"{view} {draw}" for draw in range(self.chance_draws)]

    def is_pictured(self, task: Comparison) -> bool:
        variant = self.variants.get(task.against)
        shown = task.against == ITSELF or (variant is not None and variant.repeat == 0)
        return shown and task.subject != LOGITS


class Problem(NamedTuple):
    status: str
    reason: str


@dataclass
class Unit:
    """Work that depends on no other. `dropped` lists the plugins that failed elsewhere."""

    rows: Rows
    tasks: list[Comparison]
    dropped: dict[str, Problem] = field(default_factory=dict)


@dataclass
class Record:
    """Finished work, for the rows from `start`. Pictures are keyed by task, view and row."""

    start: int
    values: dict[Comparison, dict[Column, Values]] = field(default_factory=dict)
    pictures: dict[tuple[Comparison, str, int], NDArray[np.int8]] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    finished: list[Comparison] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0.0
