from collections.abc import Iterator
from functools import reduce
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from salcheck import Batch, explainer
from salcheck_plugins.explainers.budget import coarse_units, samples_for
from salcheck_plugins.limits import Draws
from salcheck_plugins.removal.fills import Fill, baseline_for, like_inputs, or_usual
from salcheck_plugins.removal.units import Patch, Units

TREND_DEGREE = 3


@explainer(rows_cycle=True, costly=True)
def rise(
    batch: Batch,
    *,
    samples: Draws | None = None,
    patch: Patch = None,
    keep: Annotated[float, Field(gt=0, lt=1)] = 0.5,
    baseline: Fill = None,
) -> Tensor:
    """RISE: how far the score is above its mean under the random masks that show a position."""
    fills = baseline_for(batch, or_usual(batch, baseline)).split(1)
    units, maps = coarse_units(batch, patch), []
    for one, labels, fill in zip(batch.split(1), units.labels, fills, strict=True):
        if batch.is_text:  # Its words are flipped like a table's features.
            words = Units(labels[None], units.key)
            masks = Masks(torch.arange(int(words.counts)).to(labels), samples, keep, *one.seeds)
            values = _map(one, masks, fill, words)
            maps.append(words.spread(values / words.areas().to(values))[0])
        else:
            maps.append(_map(one, Masks(labels, samples, keep, *one.seeds), fill))
    return torch.stack(maps)


class Masks:
    """One input's masks: a coin flip for each patch, enlarged linearly and shifted at random.

    Patches of one position, such as a table's features, are kept or taken out whole.
    """

    def __init__(self, labels: Tensor, samples: int | None, keep: float, seed: int) -> None:
        from scipy.ndimage import find_objects

        self._valid = labels >= 0
        lines = [along.unique().cpu() for along in self._valid.nonzero().T]
        patches = find_objects(labels.cpu().numpy()[np.ix_(*lines)] + 1)
        sides = np.max([[along.stop - along.start for along in box] for box in patches], 0).tolist()
        count = samples_for(len(patches), samples)
        generator = np.random.default_rng([seed, *b"rise"])
        self._enlargers = list(map(_enlarger, lines, sides, labels.shape, strict=True))
        self._shifts = [torch.from_numpy(generator.integers(side, size=count)) for side in sides]
        cells = [enlarger.shape[1] for enlarger in self._enlargers]
        self._flips = torch.from_numpy(generator.random((count, *cells)) < keep)

    def pieces(self, rows: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """The masks, `[rows, *positions]` at a time. They are 0 where positions do not count."""
        for start in range(0, len(self._flips), rows):
            masks = self._flips[start : start + rows].to(self._valid.device, dtype)
            for enlarger, shifts in zip(self._enlargers, self._shifts, strict=True):
                weights = enlarger[shifts[start : start + rows]].to(masks)
                masks = torch.einsum("nc...,ncp->n...p", masks, weights)
            yield masks * self._valid


def _enlarger(lines: Tensor, side: int, size: int) -> Tensor:
    """`[shifts, flips, size]`: linear interpolation along one axis, over its valid `lines`."""
    steps = torch.searchsorted(lines, torch.arange(size)).clamp(max=len(lines) - 1)
    places = (steps + torch.arange(side)[:, None, None]) / side
    flips = torch.arange(int(places.max().ceil()) + 1)
    return (1 - (places - flips[:, None]).abs()).clamp(min=0)


@torch.no_grad()
def _map(sample: Batch, masks: Masks, fill: Tensor, words: Units | None = None) -> Tensor:
    inputs, rows = sample.inputs, sample.max_rows
    dtype = torch.promote_types(inputs.dtype, torch.float32)

    def score(shown: Tensor) -> Tensor:
        shown = shown if words is None else words.spread(shown[:, None])[:, 0]
        return sample.score(fill.lerp(inputs, like_inputs(sample, shown).to(inputs)))

    answers = [(score(m), m.flatten(1).sum(1)) for m in masks.pieces(rows, dtype)]
    scores, shown = (torch.cat(each).cpu().double() for each in zip(*answers, strict=True))
    scores -= scores.mean()
    # Every model responds to how much a mask shows. Left in the scores, that trend would print
    # the masks' own pattern on every model's map. So it is shared equally among the positions.
    trend = _trend(scores, shown)
    factors = torch.stack([scores - trend, torch.ones_like(scores)]).to(inputs.device, dtype)
    pieces = zip(factors.split(rows, 1), masks.pieces(rows, dtype), strict=True)
    total, coverage = reduce(torch.add, (torch.tensordot(some, m, 1) for some, m in pieces))
    return torch.where(coverage > 0, total / coverage + float(trend @ shown / shown.sum()), 0)


def _trend(scores: Tensor, shown: Tensor) -> Tensor:
    """The polynomial of `shown` that fits the scores best."""
    standard = ((shown - shown.mean()) / shown.std()).nan_to_num()
    powers = torch.linalg.vander(standard, N=TREND_DEGREE + 1)
    trend: Tensor = powers @ (torch.linalg.pinv(powers) @ scores)
    return trend
