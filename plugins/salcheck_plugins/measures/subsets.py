"""Whether a map's sum over a set of units foretells how far the score falls without that set.

The sets depend on the sample alone, so all maps and measures share their passes.
"""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from salcheck import Batch, measure
from salcheck_plugins.limits import Draws
from salcheck_plugins.measures.curves import where_divided
from salcheck_plugins.metrics.correlation import Pearson
from salcheck_plugins.metrics.topk import Fraction
from salcheck_plugins.removal.fills import Fill, baseline_for, blanks, key_of
from salcheck_plugins.removal.responses import remembered_responses
from salcheck_plugins.removal.units import Patch, Units, units_of

Sets = Annotated[Draws, Field(ge=3)]


def subset_correlation(
    maps: Tensor,
    batch: Batch,
    *,
    draws: Sets = 50,
    fraction: Fraction = 0.2,
    baseline: Fill = None,
    patch: Patch = None,
    segments: PositiveInt | None = None,
) -> Tensor:
    """Pearson's r, over random sets of units, of the map's sum over a set and the score's fall."""
    units, pearson = units_of(batch, patch, segments), Pearson()
    sums, falls = _sums_and_falls(maps, batch, units, baseline, draws, fraction)
    return pearson.compare(pearson.prepare(sums), pearson.prepare(falls))


@measure(lower_is_better=True)
def infidelity(
    maps: Tensor,
    batch: Batch,
    *,
    draws: Sets = 50,
    fraction: Fraction = 0.2,
    baseline: Fill = None,
    patch: Patch = None,
    segments: PositiveInt | None = None,
) -> Tensor:
    """The mean squared gap between those sums and falls, with the map scaled to fit them best."""
    units = units_of(batch, patch, segments)
    sums, falls = _sums_and_falls(maps, batch, units, baseline, draws, fraction)
    # With a negative scale, the opposite of the right map would be perfect too.
    scale = ((sums * falls).sum(1) / sums.square().sum(1)).nan_to_num().clamp(min=0)
    return where_divided((scale[:, None] * sums - falls).square().mean(1), units)


@measure(lower_is_better=True, needs_sign=True)
def completeness(maps: Tensor, batch: Batch, *, baseline: Fill = None) -> Tensor:
    """How far the map's sum is from the score's rise over the baseline, as a share of that rise."""

    def score_less_baselines() -> Tensor:
        with torch.no_grad():
            scores = batch.score(torch.cat([batch.inputs, baseline_for(batch, baseline)]))
        return scores[: len(batch)].cpu().double() - scores[len(batch) :].cpu().double()

    rise = batch.once(("rise", key_of(baseline)), score_less_baselines)
    return (maps.flatten(1).cpu().double().sum(1) - rise).abs() / rise.abs()


def _sums_and_falls(
    maps: Tensor, batch: Batch, units: Units, fill: Fill, draws: int, fraction: float
) -> tuple[Tensor, Tensor]:
    """Both as `[N, draws]`. The usual fill is the mean, and for text the mask token."""
    if fill is None:
        fill = blanks(batch)[0] if batch.is_text else "mean"

    def draw() -> tuple[Tensor, Tensor]:
        sizes = (fraction * units.counts.double()).round().clamp(min=1).long().tolist()
        numbers = units.uniform(batch, "subsets", draws).unbind(1)
        pairs = zip(numbers, sizes, strict=True)
        sets = torch.stack([own <= own.kthvalue(size, 1, True).values for own, size in pairs], 1)
        scores = remembered_responses(batch, units, fill, [torch.zeros_like(sets[0]), *sets]).scores
        return sets, (scores[:1] - scores[1:]).T

    sets, falls = batch.once(("subsets", units.key, key_of(fill), draws, fraction), draw)
    relevance = units.sums(maps)
    return torch.stack([relevance.where(each, 0).sum(1) for each in sets], 1), falls
