"""What a worker is handed, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.engine.caches import Places
from salcheck.model.subject import Subject
from salcheck.model.variants import Variant
from salcheck.registry.plugin import Plugin
from salcheck.values import (
    CHANCE,
    ITSELF,
    RERUN,
    RESAMPLED,
    SCORE_COLUMNS,
    SCORES,
    SHORTCUT,
    TRAINED,
    Column,
    Comparison,
    Picture,
    Problem,
    Values,
    chance_views,
)

Views = dict[str, Tensor]
ROLES = ("explainers", "imported", "controls", "metrics", "measures")


@dataclass(frozen=True)
class Scope:
    """How much of a run is wanted so far. `repeats` goes by subject, randomization and stage.

    Where it says nothing, a run wants the first look or all repeats. A ranking wants none, and
    measures only trained maps. Its `planted` subjects take the shortcut test, and `put_off` has
    the subjects and measures that wait.
    """

    is_ranking: bool = False
    repeats: Mapping[tuple[str, str, str], int] = field(default_factory=dict)
    planted: frozenset[str] = frozenset()
    put_off: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class Job:
    """Everything that is the same for all units. Plugins and variants are held by their keys.

    `places` says where each explainer reads gradients, so that one pass can serve them all.
    `last_variants` are those of each randomization's last stage. `passes` are those of one map.
    """

    subject: Subject
    pool: Pool
    explainers: dict[str, Plugin]
    imported: dict[str, Plugin]
    controls: dict[str, Plugin]
    metrics: dict[str, Plugin]
    measures: dict[str, Plugin]
    variants: dict[str, Variant]
    chance_draws: int
    pictured: list[int]
    several_chunks: bool
    shares_layers: bool
    places: dict[str, Places] = field(default_factory=dict)
    last_variants: frozenset[str] = frozenset()
    passes: dict[str, float] = field(default_factory=dict)
    most_passes: dict[str, float] = field(default_factory=dict)
    scope: Scope = Scope()

    @property
    def seed(self) -> int:
        return self.subject.settings.seed

    def plugin(self, key: str) -> Plugin:
        tables = self.explainers, self.controls, self.metrics, self.measures, self.imported
        return next(table[key] for table in tables if key in table)

    def without(self, keys: frozenset[str]) -> Job:
        kept: dict[str, Any] = {
            role: {key: plugin for key, plugin in getattr(self, role).items() if key not in keys}
            for role in ROLES
        }
        return replace(self, **kept)

    def views(self, subject: str) -> list[str]:
        """Magnitude is always scored, since a signed verdict is read beside it."""
        signed = self.plugin(subject).traits.signed and "signed" in self.subject.settings.views
        return ["magnitude", "signed"] if signed else ["magnitude"]

    def columns(self, comparison: Comparison) -> list[Column]:
        """The values that a comparison yields for each sample."""
        if comparison.subject == SCORES:
            return [(SCORES, name) for name in SCORE_COLUMNS]
        if self.is_planted(comparison):
            return [(view, SHORTCUT) for view in self.views(comparison.subject)]
        return self.metric_columns(comparison) + self.measure_columns(comparison)

    def metric_columns(self, comparison: Comparison) -> list[Column]:
        subject, _, against = comparison
        views = [] if subject in self.controls else self.views(subject)
        if against in self.explainers or against in self.imported:
            views = [view for view in views if view in self.views(against)]
        if against == CHANCE:
            views = [draw for view in views for draw in chance_views(view, self.chance_draws)]
        return [(view, metric) for view in views for metric in self.metrics]

    def measure_columns(self, comparison: Comparison) -> list[Column]:
        subject, _, against = comparison
        is_stage = against in self.variants and not self.scope.is_ranking
        if subject == SCORES or not self.measures or not (against == ITSELF or is_stage):
            return []
        is_signed = self.plugin(subject).traits.signed
        return [
            (view, key)
            for view in self.views(subject)
            for key, measure in self.measures.items()
            if not measure.traits.costly or against == ITSELF or against in self.last_variants
            if (subject, key) not in self.scope.put_off
            if not (measure.traits.needs_sign and is_signed and view == "magnitude")
        ]

    def is_kept(self, comparison: Comparison) -> bool:
        """Whether its maps are saved. With "all", those are all that a metric can need."""
        keep = self.subject.settings.keep_maps
        if keep == "all":
            return self.makes_maps(comparison)
        return keep == "trained" and comparison[1:] == (TRAINED, ITSELF)

    def makes_maps(self, comparison: Comparison) -> bool:
        own = comparison.against in self.variants or comparison.against in (
            ITSELF,
            RERUN,
            RESAMPLED,
        )
        return own and comparison.subject != SCORES and not self.is_planted(comparison)

    def is_planted(self, comparison: Comparison) -> bool:
        variant = self.variants.get(comparison.against)
        return variant is not None and variant.planted is not None

    def is_pictured(self, comparison: Comparison) -> bool:
        variant = self.variants.get(comparison.against)
        shown = comparison.against == ITSELF or (variant is not None and variant.repeat == 0)
        return shown and self.makes_maps(comparison)


@dataclass(frozen=True)
class Unit:
    """Work that depends on no other. It skips the keys of what has `failed` elsewhere.

    `kept` has the maps that an earlier run has saved, and `measured` its measures' columns.
    """

    samples: Samples
    comparisons: list[Comparison]
    failed: frozenset[str] = frozenset()
    kept: Mapping[Comparison, Views] = field(default_factory=dict)
    measured: frozenset[tuple[Comparison, Column]] = frozenset()


@dataclass
class Record:
    """Finished work, for the rows from `start`. Pictures are keyed by comparison, view and row."""

    start: int
    values: dict[Comparison, dict[Column, Values]] = field(default_factory=dict)
    pictures: dict[tuple[Comparison, str, int], Picture] = field(default_factory=dict)
    maps: dict[Comparison, Views] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    places: dict[str, Places] = field(default_factory=dict)
    costs: dict[str, tuple[float, float]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    finished: list[Comparison] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0.0
