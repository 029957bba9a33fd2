"""Carries out tasks on one chunk of samples.

A sample's trained, rerun and randomized maps all come from this chunk's calls, which are composed
and seeded alike. Only so does an explainer that returns seeded noise come out as unchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from salcheck.engine.batch import Batch, CallState, ChunkContext, PassCache, call_explainer
from salcheck.engine.chance import permuted, shifted
from salcheck.engine.job import (
    CHANCE,
    ITSELF,
    LOGIT_COLUMNS,
    LOGITS,
    RERUN,
    RESAMPLED,
    Comparison,
    Job,
    Problem,
    Record,
    Rows,
    Values,
)
from salcheck.engine.maps import picture_of, view_of
from salcheck.engine.regions import by_region, regions_of
from salcheck.engine.scoring import Maps, per_map, similarity
from salcheck.errors import NotApplicable, OptionError, SalcheckError, describe
from salcheck.model.fast import Tapes
from salcheck.model.probes.observation import blend
from salcheck.model.runner import is_out_of_memory
from salcheck.model.variants import Variant, VariantMaker
from salcheck.registry.plugin import Plugin
from salcheck.seeding import borrowed, derive, keyed_uniform, seeded

# Small maps are scored several variants at a time, up to this many values and weights.
STACKED_VALUES, STACKED_WEIGHTS = 1 << 18, 1 << 24

Views = dict[str, Tensor]


class _Dropped(Exception):
    """The plugin has failed, and that is on record."""


class Chunk:
    def __init__(
        self, job: Job, maker: VariantMaker, rows: Rows, dropped: dict[str, Problem]
    ) -> None:
        self._job, self._maker, self._network = job, maker, maker.network
        self.rows = rows.on(self._network)
        self._regions = regions_of(self.rows.valid)
        self.dropped = dropped
        self._rehearsing = False
        self._record = Record(rows.start)
        self._references: dict[tuple[str, str], dict[str, Maps]] = {}
        self._reference_turns: dict[str, PassCache] = {}
        # Maps that came again under another seed need not be rerun under their own.
        self._steady: set[tuple[str, str]] = set()
        weights = sum(tensor.numel() for tensor in self._network.trained.values())
        self._stack = max(
            1, min(16, STACKED_VALUES // rows.inputs.numel(), STACKED_WEIGHTS // weights)
        )
        tapes = Tapes() if job.shares_layers else None
        self._setting = ChunkContext(job.pool, self._network.channel_axis, self._network, tapes)

    def rehearse(self, subjects: list[str]) -> Record:
        """Try each plugin once. An option that does not fit is an error now, not hours in."""
        self._rehearsing = True
        try:
            for subject in subjects:
                with suppress(_Dropped):
                    self._reference(subject, "trained")
            known = (views["magnitude"] for views in self._references.values())
            rows, axis = self.rows, self._setting.channel_axis
            maps = next(known, None) or self._maps(view_of(rows.inputs, "magnitude", rows, axis))
            for key in (*self._job.metrics, *self._job.measures):
                with suppress(_Dropped):
                    self._score(key, maps, maps)
        finally:
            self._rehearsing = False
        return self._take_record()

    def run(self, tasks: list[Comparison]) -> Iterator[Record]:
        """Yields a record every few variants. Tasks of one variant must be adjacent."""
        job = self._job
        by_variant: dict[str, list[Comparison]] = {}
        baselines: dict[tuple[str, str], list[Comparison]] = {}
        for task in tasks:
            if task.against in job.variants:
                by_variant.setdefault(task.against, []).append(task)
            else:
                baselines.setdefault(task[1:], []).append(task)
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
        stacks: dict[tuple[str, str], dict[Comparison, Views]] = {}
        logits: dict[Comparison, tuple[Values, Tensor, bool]] = {}
        turns = []
        # Like work is done in a row: on a small model, taking turns costs cache misses.
        for tasks in groups:
            variant = self._job.variants[tasks[0].against]
            with suppress(_Dropped), self._guard(variant.key):
                turns.append((variant, tasks, self._turn(variant, tasks, self._job.settings.seed)))
        while turns:
            variant, tasks, turn = turns.pop(0)
            with suppress(_Dropped), self._guard(variant.key):
                targets = self._maker.targets(variant, self.rows.targets, self.rows.samples)
                rows = replace(self.rows, targets=targets)
                for task in tasks:
                    if task.subject == LOGITS:  # It comes last, when a pass may have given them.
                        self._logits(self._reference_turn(task.reference))
                        # Samples that differ in their extra inputs cannot show it.
                        blind = bool(rows.extras) and self._maker.is_blind(turn.weights)
                        logits[task] = self._logits(turn), targets, blind
                        continue
                    with suppress(_Dropped):
                        self._reference(task.subject, task.reference)
                        views = self._explain(task.subject, turn, rows)
                        stacks.setdefault(task[:2], {})[task] = views
        if logits:
            self._compare_logits(logits)
        for stack in stacks.values():
            with suppress(_Dropped):
                self._compare(stack)

    def _baseline(self, tasks: list[Comparison]) -> None:
        job, (_, reference, against) = self._job, tasks[0]
        seed = derive(job.settings.seed, RESAMPLED) if against == RESAMPLED else job.settings.seed
        turn = self._turn(job.variants[reference], tasks, seed)
        for task in tasks:
            with suppress(_Dropped):
                own = self._reference(task.subject, reference)
                if against == RERUN and task[:2] in self._steady:
                    self._fill([task], own, own)
                elif against in (RERUN, RESAMPLED):
                    views = self._explain(task.subject, turn, self.rows)
                    if all(maps.equal(own[view].values) for view, maps in views.items()):
                        self._steady.add(task[:2])
                    self._compare({task: views})
                elif against == CHANCE:
                    self._chance(task, own)
                else:
                    other = own if against == ITSELF else self._reference(against, reference)
                    self._fill([task], own, {v: other.get(v, other["magnitude"]) for v in own})

    def _turn(self, variant: Variant, tasks: list[Comparison], seed: int) -> PassCache:
        wants = set[str | None]().union(*(self._job.wants.get(t.subject, ()) for t in tasks))
        return PassCache(seed, self._maker.weights(variant), wants)

    def _reference(self, subject: str, reference: str) -> dict[str, Maps]:
        if (subject, reference) not in self._references:
            views = self._explain(subject, self._reference_turn(reference), self.rows)
            self._references[subject, reference] = {v: self._maps(m) for v, m in views.items()}
        return self._references[subject, reference]

    def _reference_turn(self, reference: str) -> PassCache:
        if reference not in self._reference_turns:
            everyone = [Comparison(subject, reference, ITSELF) for subject in self._job.explainers]
            variant, seed = self._job.variants[reference], self._job.settings.seed
            self._reference_turns[reference] = self._turn(variant, everyone, seed)
        return self._reference_turns[reference]

    def _explain(self, subject: str, turn: PassCache, rows: Rows) -> Views:
        wants = self._job.wants.setdefault(subject, set())

        def call() -> Tensor:
            with seeded(turn.seed, "explain", rows.start):
                batch = Batch(rows, self._setting, turn, CallState(subject, wants))
                return call_explainer(self._job.plugin(subject), batch)

        with self._guard(subject):
            attributions = self._network.or_plain(call)
        if layers := sorted(filter(None, wants)):
            self._record.notes[subject] = {"layers": layers}
        return {
            view: view_of(attributions, view, rows, self._setting.channel_axis)
            for view in self._job.views(subject)
        }

    def _compare(self, stack: dict[Comparison, Views]) -> None:
        own = self._reference(*next(iter(stack))[:2])
        others = {}
        for view, trained in own.items():
            values = torch.cat([views[view] for views in stack.values()])
            # A rerun mostly gives the trained maps again, and those are prepared already.
            others[view] = trained if values.equal(trained.values) else self._maps(values)
        self._fill(list(stack), own, others)

    def _fill(self, tasks: list[Comparison], own: dict[str, Maps], others: dict[str, Maps]) -> None:
        """Score stacked maps, and file each task's share of the values and pictures."""
        count = len(self.rows)
        for view, key in self._job.columns(tasks[0]):
            with suppress(_Dropped):
                values = self._score(key, own[view], others[view]).reshape(len(tasks), count)
                for task, share in zip(tasks, values, strict=True):
                    self._record.values.setdefault(task, {})[view, key] = share
        for index, task in enumerate(tasks):
            if self._job.is_pictured(task):
                for row in self._job.pictured:
                    if 0 <= (offset := row - self.rows.start) < count:
                        valid = None if self.rows.valid is None else self.rows.valid[offset]
                        for view, maps in others.items():
                            picture = picture_of(maps.values[index * count + offset], valid)
                            self._record.pictures[task, view, row] = picture

    def _score(self, key: str, own: Maps, others: Maps) -> Values:
        plugin, seed = self._job.plugin(key), self._job.settings.seed
        with self._guard(key):
            if plugin.kind == "metric":
                if plugin.traits.neighbours and self._network.anatomy.is_table:
                    raise NotApplicable("it compares neighbours, and a table's columns have none.")
                known = own.against_themselves if others is own else {}
                if plugin not in known:
                    with torch.no_grad(), seeded(seed, "metric"):
                        known[plugin] = similarity(plugin, own, others)
                return known[plugin]
            parts = map(self._maps, others.values.split(len(self.rows)))
            measured = (self._network.or_plain(partial(self._measure, plugin, p)) for p in parts)
            return np.concatenate(list(measured))

    def _measure(self, plugin: Plugin, maps: Maps) -> Values:
        seed = self._job.settings.seed
        batch = Batch(self.rows, replace(self._setting, tapes=None), PassCache(seed), CallState())
        with seeded(seed, "measure", self.rows.start):
            return per_map(plugin.bound(maps.safe.clone(), batch), maps.defined)

    def _maps(self, values: Tensor) -> Maps:
        return Maps(values, self._regions)

    def _chance(self, task: Comparison, own: dict[str, Maps]) -> None:
        columns = self._record.values.setdefault(task, {})
        for view, maps in own.items():
            names = self._job.draws_of(view)
            for start in range(0, len(names), self._stack):
                draws = range(len(names))[start : start + self._stack]
                stacked = torch.cat([maps.values] * len(draws))
                moved = self._maps(by_region(self._regions, stacked, partial(self._moved, draws)))
                for key in self._job.metrics:
                    with suppress(_Dropped):
                        values = self._score(key, maps, moved).reshape(len(draws), -1)
                        columns |= {(names[d], key): v for d, v in zip(draws, values, strict=True)}

    def _moved(self, draws: range, maps: Tensor, rows: Tensor) -> Tensor:
        """These rows of a stack of draws. The random numbers are keyed by seed and sample."""
        is_table, total = self._network.anatomy.is_table, self._job.chance_draws
        size = maps.shape[1] if is_table else 4
        values = keyed_uniform(self.rows.samples, size * total, self._job.settings.seed, CHANCE)
        values = values.reshape(-1, total, size).swapaxes(0, 1)[draws].reshape(-1, size)
        return (permuted if is_table else shifted)(maps, values[rows.numpy()])

    def _compare_logits(self, found: dict[Comparison, tuple[Values, Tensor, bool]]) -> None:
        """For each sample, what tells how far a variant is from its reference model."""
        width, rows = self._network.head.width, np.arange(len(self.rows))
        logits, targets, blind = zip(*found.values(), strict=True)
        a = np.array([self._logits(self._reference_turn(task.reference)) for task in found])
        b, chosen = np.array(logits), torch.stack(targets).cpu().numpy()
        with np.errstate(invalid="ignore", over="ignore"):
            before = a[:, rows, self.rows.targets.cpu().numpy()]
            moved = np.take_along_axis(b, chosen[..., None], 2)[..., 0] - before
            a, b = a[..., -width:], b[..., -width:]
            blends = [blend(torch.from_numpy(each)).numpy() / width**0.5 for each in (a, b)]
            moments = [each.mean(2) for each in (a, b, a * a, b * b, a * b)]
        table = np.stack([*moments, moved, *blends, np.outer(blind, np.ones(len(rows)))], 1)
        table[~np.isfinite(table)] = np.nan
        columns = [(LOGITS, name) for name in LOGIT_COLUMNS]
        for task, values in zip(found, table, strict=True):
            self._record.values[task] = dict(zip(columns, values, strict=True))

    def _logits(self, turn: PassCache) -> Values:
        if LOGITS not in turn.shared:
            tapes, rows = self._setting.tapes, self.rows
            if turn.passes:
                logits = turn.passes[0].logits
            else:
                tape = tapes.get(LOGITS, not turn.weights) if tapes else None
                logits = self._network.predict(turn.weights, rows.inputs, rows.extras, tape)
            turn.shared[LOGITS] = logits.double().cpu().numpy()
        found: Values = turn.shared[LOGITS]
        return found

    @contextmanager
    def _guard(self, key: str) -> Iterator[None]:
        """Whatever goes wrong inside costs only the cells of `key`."""
        if key in self.dropped:
            raise _Dropped
        try:
            yield
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) and max(len(self.rows), self._network.rows) > 1:
                raise
            if isinstance(error, OptionError) and self._rehearsing:
                raise SalcheckError(f"{self._job.plugin(key).where}.{error}") from error
            status = "skipped" if isinstance(error, NotApplicable) else "failed"
            self.dropped[key] = Problem(status, describe(error))
            raise _Dropped from None

    def _take_record(self, finished: list[Comparison] | None = None) -> Record:
        record, self._record = self._record, Record(self.rows.start)
        record.finished, record.rows = finished or [], len(self.rows)
        record.problems = dict(self.dropped)
        return record
