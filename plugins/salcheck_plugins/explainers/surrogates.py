"""LIME and KernelSHAP: two linear models of the score, fitted to the same sets of kept units.

Every model responds to how much of the input is left. With random sets, a plain fit turns that
response into a pattern of errors, which is the same for all models that are given these sets.
So sets are compared only with sets of their own size. That tells how the units differ, and the
units' mean is found apart. With all sets, this is the plain weighted least squares.
"""

from collections.abc import Callable
from itertools import combinations, islice
from math import comb
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from salcheck import Batch, explainer
from salcheck_plugins.explainers.budget import coarse_units, samples_for
from salcheck_plugins.limits import Draws
from salcheck_plugins.removal.fills import Fill, key_of, or_usual
from salcheck_plugins.removal.responses import responses
from salcheck_plugins.removal.units import Patch, Units

Fit = Callable[[Tensor, Tensor], Tensor]
"""From one input's sets `[sets, units]` and their scores to a value for each unit."""


@explainer(rows_cycle=True, costly=True)
def lime(
    batch: Batch,
    *,
    samples: Draws | None = None,
    patch: Patch = None,
    segments: PositiveInt | None = None,
    baseline: Fill = None,
    kernel_width: Annotated[float, Field(ge=0.1)] = 0.25,
) -> Tensor:
    """LIME: a linear model of the score near the input, fitted as random units are taken out."""

    def fit(kept: Tensor, scores: Tensor) -> Tensor:
        sizes = kept.sum(1)
        cosine_distance = 1 - (sizes / kept.shape[1]).sqrt()
        weights = _per_set(kept, (-0.5 * (cosine_distance / kernel_width) ** 2).exp())
        differences = _differences(kept, scores, weights)
        rest, sizes = scores - scores[0] - kept @ differences, sizes - weights @ sizes
        return differences + (weights * sizes) @ rest / ((weights * sizes) @ sizes)

    return _maps(batch, coarse_units(batch, patch, segments), baseline, samples, fit)


@explainer(rows_cycle=True, costly=True)
def kernel_shap(
    batch: Batch,
    *,
    samples: Draws | None = None,
    patch: Patch = None,
    segments: PositiveInt | None = None,
    baseline: Fill = None,
) -> Tensor:
    """KernelSHAP: each unit's Shapley value, exact if `samples` covers all sets of units."""

    def fit(kept: Tensor, scores: Tensor) -> Tensor:
        sizes, count = kept.sum(1), kept.shape[1]
        # The full and the empty set are alone in their sizes, so their weights have no effect.
        weights = _per_set(kept, 1 / (sizes * (count - sizes)).clamp(min=1))
        return _differences(kept, scores, weights) + (scores[0] - scores[1]) / count

    return _maps(batch, coarse_units(batch, patch, segments), baseline, samples, fit)


def _maps(batch: Batch, units: Units, baseline: Fill, samples: int | None, fit: Fit) -> Tensor:
    """Each unit's value, shared out among its positions."""
    fill, size = or_usual(batch, baseline), units.used.shape[1]
    sets = batch.once(("surrogate sets", units.key, samples), lambda: _sets(batch, units, samples))

    def all_scores() -> Tensor:
        removals = [torch.nn.functional.pad(~kept, (0, size - kept.shape[1])) for kept in sets]
        return responses(batch, units, fill, pad_sequence(removals)).scores

    scores = batch.shared(("surrogate scores", units.key, key_of(fill), samples), all_scores)
    values = [
        fit(kept.double(), own[: len(kept)]) for kept, own in zip(sets, scores.T, strict=True)
    ]
    densities = pad_sequence(values, batch_first=True) / units.areas()
    return units.spread(densities.to(torch.promote_types(batch.inputs.dtype, torch.float32)))


def _sets(batch: Batch, units: Units, samples: int | None) -> list[Tensor]:
    """For each input, the units to keep: all, none, and more sets with their complements."""
    found = []
    for sample, labels in zip(batch.split(1), units.labels.split(1), strict=True):
        own = Units(labels, units.key)
        count = int(own.counts)
        pairs = min(samples_for(count, samples, enough=2**count), 2**count) // 2
        kept = _of_all_sizes(own.uniform(sample, "surrogates", pairs)[:, 0])
        found.append(torch.stack([~kept, kept], 1).flatten(0, 1))
    return found


def _of_all_sizes(keys: Tensor) -> Tensor:
    """A set for each row of uniform `keys`, with equally many of each size up to half the units.

    A size that has fewer sets gets each of them once, and leaves its other rows to the rest.
    """
    count, start = keys.shape[1], 0
    # Half of the sets of the middle size are the complements of the other half.
    totals = {
        size: comb(count, size) // (1 + (2 * size == count)) for size in range(count // 2 + 1)
    }
    kept = torch.zeros_like(keys, dtype=torch.bool)
    for done, size in enumerate(sorted(totals, key=totals.__getitem__)):
        rows = min(totals[size], (len(keys) - start) // (len(totals) - done))
        if rows == totals[size]:
            chosen = torch.tensor([*islice(combinations(range(count), size), rows)]).long()
        else:
            chosen = keys[start : start + rows].argsort(1)[:, :size]
        kept[start : start + rows].scatter_(1, chosen, True)
        start += rows
    return kept


def _per_set(kept: Tensor, weights: Tensor) -> Tensor:
    """The weight of each set's size, divided among the sets of that size. They sum to 1."""
    sizes = kept.sum(1).long()
    weights = weights / sizes.bincount()[sizes]
    return weights / weights.sum()


def _differences(kept: Tensor, scores: Tensor, weights: Tensor) -> Tensor:
    """Weighted least squares with an intercept for each size of set. The result sums to 0."""
    sizes, count = kept.sum(1).long(), kept.shape[1]
    table = torch.cat([kept, scores[:, None]], 1)
    totals = table.new_zeros(count + 1, count + 1).index_add_(0, sizes, table)
    table -= totals[sizes] / sizes.bincount()[sizes, None]
    moments = (weights * table[:, :-1].T) @ table
    inverse: Tensor = torch.linalg.pinv(moments[:, :-1], rtol=1e-12, hermitian=True)
    return inverse @ moments[:, -1]
