"""What a worker is handed, and what it gives back."""

from dataclasses import dataclass, field, replace
from typing import Any

from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.engine.caches import Places
from salcheck.model.anatomy import Subject
from salcheck.model.variants import Variant
from salcheck.registry.plugin import Plugin
from salcheck.values import (
    CHANCE,
    ITSELF,
    SCORE_COLUMNS,
    SCORES,
    Column,
    Comparison,
    Picture,
    Problem,
    Values,
    chance_views,
)

ROLES = ("explainers", "controls", "metrics", "measures")


@dataclass(frozen=True)
class Job:
    """Everything that is the same for all units. Plugins and variants are held by their keys.

    `places` says where each explainer reads gradients, so that one pass can serve them all.
    """

    subject: Subject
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
    places: dict[str, Places] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.subject.settings.seed

    def plugin(self, key: str) -> Plugin:
        tables = self.explainers, self.controls, self.metrics, self.measures
        return next(table[key] for table in tables if key in table)

    def without(self, keys: frozenset[str]) -> "Job":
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
        subject, _, against = comparison
        if subject == SCORES:
            return [(SCORES, name) for name in SCORE_COLUMNS]
        views = self.views(subject)
        if against in self.explainers:
            views = [view for view in views if view in self.views(against)]
        if against == CHANCE:
            views = [draw for view in views for draw in chance_views(view, self.chance_draws)]
        scores = [] if subject in self.controls else list(self.metrics)
        if against == ITSELF or against in self.variants:
            scores += self.measures
        return [(view, score) for view in views for score in scores]

    def is_pictured(self, comparison: Comparison) -> bool:
        variant = self.variants.get(comparison.against)
        shown = comparison.against == ITSELF or (variant is not None and variant.repeat == 0)
        return shown and comparison.subject != SCORES


@dataclass(frozen=True)
class Unit:
    """Work that depends on no other. It skips the keys of what has `failed` elsewhere."""

    samples: Samples
    comparisons: list[Comparison]
    failed: frozenset[str] = frozenset()


@dataclass
class Record:
    """Finished work, for the rows from `start`. Pictures are keyed by comparison, view and row."""

    start: int
    values: dict[Comparison, dict[Column, Values]] = field(default_factory=dict)
    pictures: dict[tuple[Comparison, str, int], Picture] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    places: dict[str, Places] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    finished: list[Comparison] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0.0
