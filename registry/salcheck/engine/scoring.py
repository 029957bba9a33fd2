"""Applies metrics to maps, and keeps undefined maps away from them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from salcheck.data.samples import Samples
from salcheck.engine.attributions import numbers
from salcheck.engine.chance import permuted, shifted
from salcheck.engine.guard import Dropped, Guard
from salcheck.engine.job import Job
from salcheck.engine.valid import ValidPart, by_part, stacked
from salcheck.errors import NotApplicable
from salcheck.model.probes.observation import blend
from salcheck.model.runner import Scores
from salcheck.registry.plugin import Plugin
from salcheck.seeding import keyed_uniform, seeded
from salcheck.values import CHANCE, SCORE_COLUMNS, SCORES, Column, Values, chance_views


class Maps:
    """Maps `[N, ...]`, each prepared once for each metric. Metrics see only their `valid` parts."""

    def __init__(self, values: Tensor, valid: Sequence[ValidPart] = ()) -> None:
        self.values = self.safe = values
        self.valid = list(valid)
        self.parts = [
            (rows, Maps(part.cut(values[rows]))) for part, rows in stacked(self.valid, len(values))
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


class Scorer:
    """For the maps of one chunk. Up to `stack` sets of them are scored in one call.

    The positions of tables and texts are `unordered`: chance permutes them.
    """

    def __init__(self, unordered: bool, samples: Samples, guard: Guard, stack: int) -> None:
        self._unordered, self._samples, self._guard, self._stack = unordered, samples, guard, stack

    def score(self, job: Job, key: str, own: Maps, others: Maps) -> Values:
        plugin = job.plugin(key)
        with self._guard(key):
            if plugin.traits.neighbours and self._unordered:
                raise NotApplicable("it compares neighbours, which columns and tokens are not.")
            known = own.against_themselves if others is own else {}
            if plugin not in known:
                with torch.no_grad(), seeded(job.seed, "metric"):
                    known[plugin] = similarity(plugin, own, others)
            return known[plugin]

    def chance(self, job: Job, views: dict[str, Maps]) -> dict[Column, Values]:
        found: dict[Column, Values] = {}
        for view, maps in views.items():
            names = chance_views(view, job.chance_draws)
            for start in range(0, len(names), self._stack):
                draws = range(len(names))[start : start + self._stack]
                copies, move = (
                    torch.cat([maps.values] * len(draws)),
                    partial(self._moved, job, draws),
                )
                moved = Maps(by_part(maps.valid, copies, move), maps.valid)
                for key in job.metrics:
                    with suppress(Dropped):
                        values = np.split(self.score(job, key, maps, moved), len(draws))
                        found |= {(names[d], key): v for d, v in zip(draws, values, strict=True)}
        return found

    def _moved(self, job: Job, draws: range, maps: Tensor, rows: Tensor) -> Tensor:
        """These rows of a stack of draws. The random numbers are keyed by seed and sample."""
        unordered, total = self._unordered, job.chance_draws
        size = maps.shape[1] if unordered else 4
        values = keyed_uniform(self._samples.indices.tolist(), size * total, job.seed, CHANCE)
        values = values.reshape(-1, total, size).swapaxes(0, 1)[draws].reshape(-1, size)
        return (permuted if unordered else shifted)(maps, values[rows.numpy()])


def score_columns(found: list[tuple[Scores, Scores, bool]]) -> list[dict[Column, Values]]:
    """For each variant, how far it is from its reference model, and whether it is blind."""
    before, after, blind = zip(*found, strict=True)
    own_a, a, own_b, b = (
        torch.stack(part).cpu().double()
        for side in (before, after)
        for part in zip(*side, strict=True)
    )
    moments = [each.mean(2) for each in (a, b, a * a, b * b, a * b)]
    blends = [blend(each) / each.shape[2] ** 0.5 for each in (a, b)]
    blinds = torch.tensor(blind).double()[:, None].expand_as(own_a)
    table = torch.stack([*moments, own_b - own_a, *blends, blinds], 1)
    names = [(SCORES, name) for name in SCORE_COLUMNS]
    return [
        dict(zip(names, rows, strict=True))
        for rows in table.where(table.isfinite(), np.nan).numpy()
    ]


def similarity(metric: Plugin, a: Maps, b: Maps) -> Values:
    """A value for each map of `b`, which may stack several sets of as many maps as `a` has."""
    if a.parts:
        if metric.traits.neighbours and any(part.inside is not None for part in a.valid):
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
