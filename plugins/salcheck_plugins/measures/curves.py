"""Curves of the trained model's output, as a map's top or bottom units are taken out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor

from salcheck import Batch, NotApplicable, measure
from salcheck_plugins.limits import MOST_STEPS, Steps
from salcheck_plugins.removal.fills import Fill, blanks, or_usual
from salcheck_plugins.removal.responses import Responses, remembered_responses
from salcheck_plugins.removal.units import Patch, Units, units_of

Fills = Annotated[
    list[Fill],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    Field(min_length=1),
]
Fractions = Annotated[
    list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1, max_length=MOST_STEPS)
]


@measure(costly=True)
def faithfulness(
    maps: Tensor,
    batch: Batch,
    *,
    fills: Fills | None = None,
    patch: Patch = None,
    segments: PositiveInt | None = None,
    steps: Annotated[Steps, Field(ge=2)] = 8,
) -> Tensor:
    """How much further the score falls without a map's top units than without its bottom ones.

    It is the area between those two curves (Blücher et al. 2024), and 0 for a random map. By
    default the fills are "mean" and "sample", and for text the mask and unknown tokens.
    """
    units = units_of(batch, patch, segments)
    ranks = _ranks(batch, units, units.sums(maps))
    counts = _counts(units, torch.arange(1, steps, dtype=torch.float64) / steps)
    areas = []
    for fill in fills or (blanks(batch) if batch.is_text else ["mean", "sample"]):
        top, bottom = (
            remembered_responses(batch, units, fill, _first(order, counts), "fills").scores
            for order in (ranks, _reversed(ranks, units))
        )
        areas.append((bottom - top).sum(0) / steps)
    return where_divided(torch.stack(areas).mean(0), units)


@dataclass(kw_only=True)
class _Curve:
    steps: Steps = 10
    baseline: Fill = None
    patch: Patch = None
    segments: PositiveInt | None = None
    relevance: Literal["sum", "mean"] = "sum"
    order: Literal["most", "least"] = "most"
    fractions: Fractions | None = None
    output: Literal["probability", "ratio", "score"] = "probability"
    summary: Literal["area", "drop"] = "area"
    inserts: ClassVar[bool]

    def __call__(self, maps: Tensor, batch: Batch) -> Tensor:
        # On a table the default units are single already, and so shared with the other measures.
        usual = None if self.segments or batch.is_table else 1
        units = units_of(batch, self.patch or usual, self.segments)
        relevance = units.sums(maps) / (units.areas() if self.relevance == "mean" else 1)
        ranks = _ranks(batch, units, relevance)
        ranks = ranks if self.order == "most" else _reversed(ranks, units)
        counts = _counts(units, self._fractions(units))
        removals = (~table if self.inserts else table for table in _first(ranks, counts))
        fill = or_usual(batch, self.baseline)
        intact = remembered_responses(batch, units, fill, [torch.zeros_like(units.used)])
        heights = self._heights(remembered_responses(batch, units, fill, removals), intact)
        if self.summary == "area":
            area = torch.trapezoid(heights, counts / units.counts.double(), dim=0)
            return where_divided(area, units)
        # A sample with fewer units than steps repeats some points, and each counts once.
        is_new = (counts.diff(dim=0) > 0) | bool(self.fractions)
        drops = (self._heights(intact, intact) - heights[1:]) * is_new
        return where_divided(drops.sum(0) / is_new.sum(0), units)

    def _fractions(self, units: Units) -> Tensor:
        """The points of the curve, from 0."""
        if self.fractions:
            return torch.tensor([0, *sorted(self.fractions)], dtype=torch.float64)
        steps = min(self.steps, int(units.counts.max()))
        return torch.arange(steps + 1, dtype=torch.float64) / steps

    def _heights(self, found: Responses, intact: Responses) -> Tensor:
        """In a task without probabilities, their place is taken by minus the score's change."""
        if self.output == "score":
            return found.scores
        if found.probabilities is None or intact.probabilities is None:
            if self.output == "ratio":
                raise NotApplicable('its output "ratio" needs a task with probabilities.')
            return -(found.scores - intact.scores).abs()
        return found.probabilities / (intact.probabilities if self.output == "ratio" else 1)


def _a_good_map_lowers_deletion(options: dict[str, Any]) -> bool:
    return bool((options["order"] == "most") == (options["summary"] == "area"))


@measure(lower_is_better=_a_good_map_lowers_deletion)
class Deletion(_Curve):
    """Area under the target's probability as the top positions are replaced by the baseline."""

    inserts = False


@measure(lower_is_better=lambda options: not _a_good_map_lowers_deletion(options))
class Insertion(_Curve):
    """Area under the target's probability as the top positions are put into the baseline."""

    inserts = True


def where_divided(values: Tensor, units: Units) -> Tensor:
    """A sample of one unit has no value: all its maps would get the same."""
    return values.where(units.counts > 1, torch.nan)


def _ranks(batch: Batch, units: Units, relevance: Tensor) -> Tensor:
    """Each unit's place, from 0 for the most relevant."""
    # Ties are broken at random: in reading order, a map of zeros would peel off the top rows.
    shuffle = batch.once(("ties", units.key), lambda: units.uniform(batch, "ties", 1)[0].argsort(1))
    values = relevance.where(units.used, -torch.inf).gather(1, shuffle)
    order = shuffle.gather(1, values.argsort(dim=1, descending=True, stable=True))
    return torch.empty_like(order).scatter_(1, order, torch.arange(order.shape[1]).expand_as(order))


def _reversed(ranks: Tensor, units: Units) -> Tensor:
    return (units.counts[:, None] - 1 - ranks).where(units.used, ranks)


def _counts(units: Units, fractions: Tensor) -> Tensor:
    """How many units each fraction is, as `[fractions, N]`."""
    return (fractions[:, None] * units.counts).round(decimals=9).round().long()


def _first(ranks: Tensor, counts: Tensor) -> Iterator[Tensor]:
    return (ranks < count[:, None] for count in counts)
