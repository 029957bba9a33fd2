"""Carries out comparisons on one chunk of samples."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
import torch

from salcheck.criteria import MOST_PASSES
from salcheck.data.samples import Samples
from salcheck.engine.attributions import picture_of
from salcheck.engine.caches import PassCache
from salcheck.engine.explaining import MapMaker
from salcheck.engine.guard import Dropped, Guard
from salcheck.engine.job import Job, Record, Unit, Views
from salcheck.engine.measuring import Measurer
from salcheck.engine.scoring import Maps, Scorer, score_columns
from salcheck.model.planted import Stamped
from salcheck.model.runner import Scores
from salcheck.model.variants import THE_TRAINED, Variant, VariantMaker
from salcheck.seeding import borrowed, derive
from salcheck.values import (
    CHANCE,
    ITSELF,
    RERUN,
    RESAMPLED,
    SCORES,
    SHORTCUT,
    TRAINED,
    Column,
    Comparison,
)

# Small maps are scored several variants at a time, up to this many values and weights.
STACKED_VALUES, STACKED_WEIGHTS = 1 << 18, 1 << 24


class Chunk:
    def __init__(self, job: Job, maker: VariantMaker, samples: Samples, guard: Guard) -> None:
        runner, self.guard = maker.runner, guard
        self.job, self._maker, self.samples = job, maker, runner.place(samples)
        weights = sum(tensor.numel() for tensor in runner.trained.values())
        sizes = STACKED_VALUES // samples.inputs.numel(), STACKED_WEIGHTS // weights
        self._stack = max(1, min(16, *sizes))
        self._maps = MapMaker(job, maker, self.samples, self.guard)
        unordered = runner.anatomy.is_table or runner.anatomy.is_text
        self._scorer = Scorer(unordered, self.samples, self.guard, self._stack)
        self._measurer = Measurer(self._maps, maker, self.guard)
        self._record, self._measured = Record(samples.start), frozenset[tuple[Comparison, Column]]()
        # Maps that came again under another seed need not be rerun under their own.
        self._steady: set[tuple[str, str]] = set()

    def go_on_with(self, job: Job) -> None:
        self.job = self._maps.job = job

    def take_up(self, unit: Unit) -> None:
        """What is known from elsewhere."""
        self.guard.failed |= unit.failed
        self._maps.kept, self._measured = unit.kept, unit.measured

    def rehearse(self) -> Record:
        """Try each plugin once. An option that does not fit is an error now, not hours in."""
        job = self.job
        self.guard.where = lambda key: (
            "" if job.most_passes.get(key) == MOST_PASSES else job.plugin(key).where
        )
        for subject in (*job.explainers, *job.imported, *job.controls):
            with suppress(Dropped):
                self._maps.reference(subject, TRAINED)
        subject, maps = self._maps.any_maps()
        for key in job.metrics:
            with suppress(Dropped):
                self._scorer.score(job, key, maps, maps)
        for key in job.measures:
            with suppress(Dropped):
                self._measurer.measure(key, maps, subject, "magnitude", THE_TRAINED)
        self.guard.where = None
        return self._take_record([])

    def run(self, comparisons: list[Comparison]) -> Iterator[Record]:
        """Yields a record every few variants."""
        by_variant: dict[str, list[Comparison]] = {}
        baselines: dict[tuple[str, ...], list[Comparison]] = {}
        for each in comparisons:
            if each.against in self.job.variants:
                by_variant.setdefault(each.against, []).append(each)
            else:  # Measures can take long, so each subject's get a record of their own.
                alone = bool(self.job.measure_columns(each))
                baselines.setdefault(each if alone else each[1:], []).append(each)
        for group in baselines.values():
            with borrowed():
                self._baseline(group)
            yield self._take_record(group)
        variants = list(by_variant.values())
        for start in range(0, len(variants), self._stack):
            with borrowed():
                self._variants(variants[start : start + self._stack])
            yield self._take_record(list(chain(*variants[start : start + self._stack])))

    def _variants(self, groups: list[list[Comparison]]) -> None:
        """Explain a few variants, then score them together."""
        maps, stacks = self._maps, dict[tuple[str, str], dict[Comparison, Views]]()
        scores: dict[Comparison, tuple[Scores, Scores, bool]] = {}
        waiting = []
        # Like work is done in a row: on a small model, taking turns costs cache misses.
        for group in groups:
            variant, subjects = self.job.variants[group[0].against], [c.subject for c in group]
            with suppress(Dropped), self.guard(variant.key):
                waiting.append((variant, group, maps.cache_for(variant, subjects, self.job.seed)))
        while waiting:
            variant, group, cache = waiting.pop(0)
            with suppress(Dropped), self.guard(variant.key):
                if variant.planted is not None:
                    self._shortcut(
                        variant.planted.stamp(self.samples, self._maker.runner), group, cache
                    )
                    continue
                samples, made = self._maker.retargeted(variant, self.samples), {}
                for each in group:
                    if each.subject == SCORES:  # It comes last, when a pass may have given them.
                        before = maps.scores(maps.reference_cache(each.reference), self.samples)
                        # Samples that differ in more than their inputs cannot show it themselves.
                        hidden = samples.extras or self._maker.runner.task.has("region")
                        blind = bool(hidden) and self._maker.reviver.is_blind(cache.weights)
                        scores[each] = before, maps.scores(cache, samples), blind
                        continue
                    with suppress(Dropped):
                        maps.reference(each.subject, each.reference)
                        made[each] = maps.explain(each, cache, samples)
                        stacks.setdefault(each[:2], {})[each] = made[each]
                for each, views in made.items() if self.job.measures else ():
                    self._measure(each, {v: Maps(m, maps.parts) for v, m in views.items()}, variant)
        if scores:
            self._record.values |= dict(
                zip(scores, score_columns(list(scores.values())), strict=True)
            )
        for stack in stacks.values():
            with suppress(Dropped):
                self._compare(stack)

    def _shortcut(self, stamped: Stamped, group: list[Comparison], cache: PassCache) -> None:
        for each in group:
            with suppress(Dropped):
                views = self._maps.explain(each, cache, stamped.samples, moved=True).items()
                found = {(v, SHORTCUT): stamped.preference(maps).numpy() for v, maps in views}
                self._record.values[each] = found

    def _baseline(self, group: list[Comparison]) -> None:
        job, maps, (_, reference, against) = self.job, self._maps, group[0]
        seed = derive(job.seed, RESAMPLED) if against == RESAMPLED else job.seed
        cache = maps.cache_for(job.variants[reference], [each.subject for each in group], seed)
        for each in group:
            with suppress(Dropped):
                own = maps.reference(each.subject, reference)
                if against == RERUN and each[:2] in self._steady:
                    self._file([each], own, own)
                elif against in (RERUN, RESAMPLED):
                    views = maps.explain(each, cache, self.samples)
                    if all(values.equal(own[view].values) for view, values in views.items()):
                        self._steady.add(each[:2])
                    self._compare({each: views})
                elif against == CHANCE:
                    self._record.values[each] = self._scorer.chance(job, own)
                else:
                    other = own if against == ITSELF else maps.reference(against, reference)
                    self._file([each], own, {v: other.get(v, other["magnitude"]) for v in own})
                    self._measure(each, own, job.variants[reference])

    def _measure(self, comparison: Comparison, views: dict[str, Maps], variant: Variant) -> None:
        for view, key in self.job.measure_columns(comparison):
            if (comparison, (view, key)) in self._measured:
                continue
            with suppress(Dropped):
                values = self._measurer.measure(key, views[view], comparison.subject, view, variant)
                self._record.values.setdefault(comparison, {})[view, key] = values

    def _compare(self, stack: dict[Comparison, Views]) -> None:
        own, others = self._maps.reference(*next(iter(stack))[:2]), {}
        for view, trained in own.items():
            values = torch.cat([views[view] for views in stack.values()])
            # A rerun mostly gives the trained maps again, and those are prepared already.
            same = values.equal(trained.values)
            others[view] = trained if same else Maps(values, self._maps.parts)
        self._file(list(stack), own, others)

    def _file(self, stack: list[Comparison], own: dict[str, Maps], others: dict[str, Maps]) -> None:
        """Score stacked maps, and record each comparison's share of values, maps and pictures."""
        count, start, valid = len(self.samples), self.samples.start, self.samples.valid
        for view, key in self.job.metric_columns(stack[0]):
            with suppress(Dropped):
                values = self._scorer.score(self.job, key, own[view], others[view])
                for each, share in zip(stack, np.split(values, len(stack)), strict=True):
                    self._record.values.setdefault(each, {})[view, key] = share
        is_text = self._maker.runner.anatomy.is_text
        offsets = [row - start for row in self.job.pictured if 0 <= row - start < count]
        for index, each in enumerate(stack):
            if self.job.is_kept(each):
                rows = slice(index * count, (index + 1) * count)
                self._record.maps[each] = {
                    view: maps.values[rows].to("cpu", copy=True) for view, maps in others.items()
                }
            for offset in offsets if self.job.is_pictured(each) else ():
                for view, maps in others.items():
                    one = maps.values[index * count + offset]
                    picture = picture_of(one, None if valid is None else valid[offset], is_text)
                    self._record.pictures[each, view, start + offset] = picture

    def _take_record(self, finished: list[Comparison]) -> Record:
        record, self._record = self._record, Record(self.samples.start)
        record.finished, record.rows = finished, len(self.samples)
        record.problems, record.places = self.guard.take_problems(), dict(self._maps.places)
        record.costs, self._maps.costs = self._maps.costs, {}
        record.notes = {"path": self._maker.runner.path} | self._measurer.notes
        return record
