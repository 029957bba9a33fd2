"""Applies measures to maps, and makes those maps again at the inputs that a measure asks for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from salcheck.data.samples import Samples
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


@dataclass
class _OtherInputs:
    """What is known at them: one variant's passes, and the latest subject's attributions."""

    inputs: Tensor
    start: int
    cache: PassCache
    latest: tuple[str, Tensor] | None = None

    def are_those_of(self, samples: Samples) -> bool:
        return self.start == samples.start and self.inputs.equal(samples.inputs)

    @property
    def nbytes(self) -> int:
        held = self.inputs, self.latest, self.cache.shared, list(map(vars, self.cache.passes))
        return sum(leaf.nbytes for leaf in tree_leaves(held) if isinstance(leaf, Tensor))


class Measurer:
    """For the maps of one chunk. `notes` marks the measures that turn out to explain again.

    At other inputs, all explainers of a variant share their passes, as they do at the samples.
    """

    def __init__(self, maps: MapMaker, maker: VariantMaker, guard: Guard) -> None:
        self._maps, self._maker, self._guard = maps, maker, guard
        self._context = replace(maps.context, tapes=None)
        self._variant: Variant | None = None
        self._known: list[_OtherInputs] = []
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
            self._variant, self._known = variant, []
        known = self._at(moved, variant)
        if known.latest is None or known.latest[0] != subject:
            context = replace(self._context, once=None)
            with self._guard(subject):
                samples = self._maker.retargeted(variant, moved)
                found = attributions(job.plugin(subject), samples, context, known.cache)[0]
            known.latest = subject, found
        return view_of(known.latest[1], view, moved, self._context.channel_axis).clone()

    def _at(self, moved: Samples, variant: Variant) -> _OtherInputs:
        for known in self._known:
            if known.are_those_of(moved):
                return known
        job = self._maps.job
        cache = self._maps.cache_for(variant, job.explainers, job.seed)
        new = _OtherInputs(moved.inputs.clone(), moved.start, cache)
        if sum(known.nbytes for known in self._known) < KEPT_PASS_BYTES:
            self._known.append(new)
        return new
