"""Applies metrics and measures to maps, and keeps undefined maps away from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from salcheck.engine.job import Values
from salcheck.engine.maps import numbers
from salcheck.engine.regions import Region, stacked
from salcheck.errors import NotApplicable
from salcheck.registry.plugin import Plugin


class Maps:
    """Maps `[N, ...]`, each prepared once for each metric. Metrics see only their `regions`."""

    def __init__(self, values: Tensor, regions: Sequence[Region] = ()) -> None:
        self.values = self.safe = values
        self.regions = list(regions)
        self.parts = [
            (rows, Maps(region.cut(values[rows])))
            for region, rows in stacked(self.regions, len(values))
        ]
        flat = values.flatten(1)
        low, high = flat.amin(1).cpu().numpy(), flat.amax(1).cpu().numpy()
        self.defined = np.isfinite(low) & np.isfinite(high) & (low < high)
        for rows, part in self.parts:
            self.defined[rows.numpy()] = part.defined
        if not self.defined.all():
            # A harmless stand-in, so that no plugin has to cope with a constant or a NaN.
            self.safe = values.clone()
            ramp = torch.linspace(0, 1, flat.shape[1]).to(values).view(values.shape[1:])
            self.safe[torch.from_numpy(~self.defined)] = ramp
        self._prepared: dict[Plugin, Any] = {}
        self.against_themselves: dict[Plugin, Values] = {}

    def prepared(self, metric: Plugin) -> Any:
        if not hasattr(metric.bound, "prepare"):
            return self.safe.clone()
        if metric not in self._prepared:
            self._prepared[metric] = metric.bound.prepare(self.safe.clone())
        return self._prepared[metric]


def similarity(metric: Plugin, a: Maps, b: Maps) -> Values:
    """A value for each map of `b`, which may stack several sets of as many maps as `a` has."""
    if a.parts:
        if metric.traits.neighbours and any(region.inside is not None for region in a.regions):
            raise NotApplicable("it compares neighbours, and the valid positions are no rectangle.")
        values = np.empty(len(b.values))
        for (_, own), (rows, other) in zip(a.parts, b.parts, strict=True):
            values[rows.numpy()] = similarity(metric, own, other)
        return values
    count, stacks = len(a.values), len(b.values) // len(a.values)
    first = a.prepared(metric)
    second = b.prepared(metric) if stacks == 1 or _has_rows(first, count) else None
    if stacks > 1:
        if second is None or not _has_rows(second, count * stacks):
            parts = b.values.split(count)
            return np.concatenate([similarity(metric, a, Maps(part)) for part in parts])
        first = tree_map(lambda leaf: torch.cat([leaf] * stacks), first)
    compare = metric.bound.compare if hasattr(metric.bound, "prepare") else metric.bound
    return per_map(compare(first, second), np.tile(a.defined, stacks) & b.defined)


def per_map(returned: Any, defined: Any) -> Values:
    """A plugin's scores, with NaN for undefined maps and for what is not finite."""
    values = numbers(returned, torch.device("cpu")).numpy().astype(np.float64)
    if values.shape != defined.shape:
        raise ValueError(
            f"it returned shape {values.shape}; expected a value a map, {defined.shape}"
        )
    return np.where(defined & np.isfinite(values), values, np.nan)


def _has_rows(prepared: Any, count: int) -> bool:
    return all(
        isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in tree_leaves(prepared)
    )
