"""Applies measures to maps, and makes those maps again at the inputs that a measure asks for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from salcheck.data.samples import Samples
from salcheck.digest import digest
from salcheck.engine.attributions import view_of
from salcheck.engine.batch import Batch, attributions
from salcheck.engine.caches import CallState, ChunkContext, PassCache
from salcheck.engine.explaining import MapMaker
from salcheck.engine.guard import Guard
from salcheck.engine.scoring import Maps, per_map
from salcheck.model.variants import Variant, VariantMaker
from salcheck.registry.plugin import Plugin
from salcheck.seeding import seeded
from salcheck.values import Values

KEPT_PASS_BYTES = 512 << 20
EXPLAINS_AGAIN = "explains again"


class _NoExplainer(Exception):
    """Only these maps lack a value, so it is no reason to skip the measure."""


def measured(
    measure: Plugin,
    maps: Maps,
    samples: Samples,
    context: ChunkContext,
    seed: int,
    again: Callable[[Samples], Tensor] | None = None,
) -> Values:
    """One seeded call of a measure, with the trained model."""

    def call() -> Values:
        batch = Batch(samples, context, PassCache(seed), CallState(again=again))
        with seeded(seed, "measure", samples.start):
            return per_map(measure.bound(maps.safe.clone(), batch), maps.defined)

    assert context.runner is not None
    return context.runner.or_plain(call)


class Measurer:
    """For the maps of one chunk. `notes` marks the measures that turn out to explain again.

    At other inputs, all explainers of a variant share their passes, as they do at the samples.
    """

    def __init__(self, maps: MapMaker, maker: VariantMaker, guard: Guard) -> None:
        self._maps, self._maker, self._guard = maps, maker, guard
        self._context = replace(maps.context, tapes=None)
        self._variant: Variant | None = None
        self._caches: dict[str, PassCache] = {}
        self._latest: dict[str, tuple[str, Tensor]] = {}
        self.notes: dict[str, str] = {}

    def measure(self, key: str, maps: Maps, subject: str, view: str, variant: Variant) -> Values:
        job, again = self._maps.job, partial(self._again, key, subject, view, variant)
        with self._guard(key):
            try:
                samples = self._maps.samples
                return measured(job.plugin(key), maps, samples, self._context, job.seed, again)
            except _NoExplainer:
                return np.full(len(maps.values), np.nan)

    def _again(self, key: str, subject: str, view: str, variant: Variant, moved: Samples) -> Tensor:
        job = self._maps.job
        self.notes[key] = EXPLAINS_AGAIN
        if subject not in job.explainers and subject not in job.controls:
            raise _NoExplainer
        if variant is not self._variant:
            self._variant, self._caches, self._latest = variant, {}, {}
        place = digest(moved.inputs, moved.start)
        maker, found = self._latest.get(place, (None, None))
        if maker != subject or found is None:
            cache = self._caches.get(place) or self._maps.cache_for(
                variant, job.explainers, job.seed
            )
            context = replace(self._context, once=None)
            with self._guard(subject):
                samples = self._maker.retargeted(variant, moved)
                found = attributions(job.plugin(subject), samples, context, cache)[0]
            if place in self._caches or self._kept_bytes() < KEPT_PASS_BYTES:
                self._caches[place], self._latest[place] = cache, (subject, found)
        return view_of(found, view, moved, self._context.channel_axis).clone()

    def _kept_bytes(self) -> int:
        caches = self._caches.values()
        held = self._latest, [(cache.shared, list(map(vars, cache.passes))) for cache in caches]
        return sum(leaf.nbytes for leaf in tree_leaves(held) if isinstance(leaf, Tensor))
