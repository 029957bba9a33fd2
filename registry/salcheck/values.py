"""What the engine hands to the statistics: each sample's values, and their names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Picture = NDArray[Any]

TRAINED, SCORES, SHORTCUT = "trained", "scores", "shortcut"
# With `repeats = "auto"`, the verdicts are looked at after this many repeats.
LOOKS = 3, 5, 10, 20, 30
ITSELF, RERUN, RESAMPLED, CHANCE = "itself", "rerun", "resampled", "chance"
SCORE_MOMENTS = ("a", "b", "aa", "bb", "ab")
# How far the explained score moved; each model's blended scores; whether the input was ignored.
SCORE_COLUMNS = (*SCORE_MOMENTS, "moved", "blend_a", "blend_b", "blind")
# A model whose scores vary by less than this share of their size, near rounding, ignores its input.
BLIND = 1e-5


class Comparison(NamedTuple):
    """The maps of `subject` on the `reference` model, against something else.

    `against` is a variant's key, another subject's key, or one of the four baselines. The subject
    `SCORES` stands for the model's own output.
    """

    subject: str
    reference: str
    against: str


Column = tuple[str, str]
"""A view, and the key of a metric or measure."""


MAP_FILES = ["explainer", "view", "randomization", "stage", "repeat", "start", "stop", "file"]


class MapFile(NamedTuple):
    """A file with one comparison's maps, in these views, for the rows from `start` to `stop`."""

    start: int
    stop: int
    views: tuple[str, ...]
    name: str


def chance_views(view: str, draws: int) -> list[str]:
    """Each chance draw is kept as a view of its own."""
    return [f"{view} {draw}" for draw in range(draws)]


class Problem(NamedTuple):
    """`status` is skipped or failed."""

    status: str
    reason: str


@dataclass(frozen=True, eq=False)
class Named:
    """A plugin that ran to the end. An explainer or control has `views`, and a cost for one map."""

    label: str
    key: str
    views: tuple[str, ...] = ()
    is_distance: bool = False
    passes: float = math.nan
    seconds: float = math.nan


@dataclass(frozen=True)
class Stage:
    """`variants` has a key for each repeat, all compared with the model `reference`."""

    randomization: str
    name: str
    reference: str
    variants: tuple[str, ...]
    is_judged: bool
    is_fitted: bool
    redraws: bool
    only_flips_sign: bool
    is_auto: bool = False


@dataclass(frozen=True)
class Computed:
    """`groups`, `ids` and `targets` have an entry for each value in a column.

    `maps` holds small pictures by comparison, view and row, and `inputs` those by row and kind.
    `imported` stands for maps made elsewhere. A measure's column is missing where it did not run.
    `shortcuts` has, for each repeat of that test, the keys of its two copies.
    """

    values: dict[Comparison, dict[Column, Values]]
    maps: dict[tuple[Comparison, str, int], Picture]
    inputs: dict[int, dict[str, Picture]]
    explainers: list[Named]
    imported: list[Named]
    controls: list[Named]
    metrics: list[Named]
    measures: list[Named]
    stages: list[Stage]
    views: list[str]
    chance_draws: int
    groups: NDArray[np.int64]
    ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    map_files: dict[Comparison, list[MapFile]]
    shortcuts: list[tuple[str, str]]

    @property
    def subjects(self) -> dict[Named, str]:
        """All that has maps, with its kind."""
        kinds = {"explainer": self.explainers, "imported": self.imported, "control": self.controls}
        return {subject: kind for kind, subjects in kinds.items() for subject in subjects}

    def stages_of(self, subject: Named) -> list[Stage]:
        """Those that an explainer has taken, each with the repeats that it has had."""
        found = []
        for stage in self.stages if subject in self.explainers else ():
            keys = subject.key, stage.reference
            if done := [key for key in stage.variants if Comparison(*keys, key) in self.values]:
                found.append(replace(stage, variants=tuple(done)))
        return found

    def sets_of_maps(self, subject: Named) -> Iterator[tuple[str, str, int, Comparison]]:
        """The randomization, stage and repeat of each."""
        yield "none", TRAINED, 0, Comparison(subject.key, TRAINED, ITSELF)
        for stage in self.stages_of(subject):
            if stage.reference != TRAINED:
                yield (
                    stage.randomization,
                    "twin",
                    0,
                    Comparison(subject.key, stage.reference, ITSELF),
                )
            for repeat, key in enumerate(stage.variants):
                comparison = Comparison(subject.key, stage.reference, key)
                yield stage.randomization, stage.name, repeat, comparison

    def shown_views(self, subject: Named) -> list[str]:
        return [view for view in subject.views if view in self.views] or list(subject.views)

    def trained(self, subject: str, against: str = ITSELF) -> dict[Column, Values]:
        return self.values[Comparison(subject, TRAINED, against)]

    def baseline(self, subject: str, stage: Stage, against: str) -> dict[Column, Values]:
        return self.values[Comparison(subject, stage.reference, against)]

    def repeats(self, subject: str, stage: Stage, column: Column) -> Values:
        """As `[repeats, samples]`."""
        return np.stack([self.baseline(subject, stage, key)[column] for key in stage.variants])
