"""One run of an experiment, from its stages to its values."""

import errno
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from salcheck.criteria import MOST_PASSES
from salcheck.data.samples import Samples
from salcheck.digest import Numbering, digest
from salcheck.engine.crew import Crew
from salcheck.engine.imported import imported_plugins
from salcheck.engine.job import ROLES, Job, Record, Scope, Unit
from salcheck.engine.kept import KeptMaps
from salcheck.engine.measuring import EXPLAINS_AGAIN
from salcheck.engine.progress import Progress
from salcheck.engine.recheck import Recheck, context_of
from salcheck.engine.remote import WorkersFailed
from salcheck.engine.schedule import Schedule, all_comparisons, check_scope
from salcheck.engine.setup import Setup
from salcheck.engine.shortcuts import Shortcuts
from salcheck.engine.stages import PlannedStage, StagePlanner
from salcheck.engine.store import FolderStore, Store
from salcheck.engine.worker import Worker
from salcheck.errors import BudgetSpent, NotApplicable, SalcheckError, describe
from salcheck.model.variants import THE_TRAINED
from salcheck.registry.plugin import Plugin
from salcheck.training.retraining import Retrainer
from salcheck.training.workshop import Workshop
from salcheck.values import ITSELF, SCORES, TRAINED, Comparison, Computed, Named, Picture, Problem


class Study:
    """With `folder`, keys are fingerprints and work is kept there; without, they are labels.

    Kept maps go into `maps_folder`. `problems` is the one record of what was skipped or failed.
    Without a `crew`, all work is done in this process.
    """

    def __init__(
        self,
        setup: Setup,
        progress: Progress,
        folder: Path | None = None,
        maps_folder: Path = Path(),
        crew: Crew | None = None,
    ) -> None:
        self.setup, self._progress, experiment = setup, progress, setup.experiment
        count, context = len(setup.indices), context_of(setup) if folder else "0" * 16
        self.problems: dict[Plugin, Problem] = {}
        self.shortcuts, self._crew = Shortcuts(), crew
        self._changed, self._wanted, self._made = list[str](), 0, 0
        self.deadline, self._pace = float("inf"), 0.0
        self.store = FolderStore(count, folder, context) if folder else Store(count)
        self._kept = KeptMaps(maps_folder, context)
        retrainer = experiment.training and self._retrainer
        self._planner = StagePlanner(setup, retrainer, by_content=folder is not None)
        self._planned: list[PlannedStage] = []
        for randomization in experiment.randomizations:
            with self._guard(randomization, strict=True):
                self._planned += self._planner.stages(randomization)
        check_scope(experiment, self.stages, count)
        self.plugins = {role: getattr(experiment, role, ()) for role in ROLES}
        self.plugins["imported"] = imported_plugins(setup)
        self.keys = self._keys(by_content=folder is not None)
        plugins: dict[str, Any] = {
            role: {self.keys[p]: p for p in listed if p in self.keys}
            for role, listed in self.plugins.items()
        }
        everything = len(setup.maker.everything)
        self.job = Job(
            setup.subject,
            setup.pool,
            **plugins,
            variants={THE_TRAINED.key: THE_TRAINED},
            chance_draws=min(8, max(4, 64 // count)),
            pictured=setup.pictured,
            several_chunks=count > setup.chunk_rows,
            shares_layers=any(
                each.stage.retrain is None and len(each.tensors) < everything
                for each in self.stages
            ),
        )
        self.worker = Worker(self.job, setup.maker)

    @property
    def stages(self) -> list[PlannedStage]:
        return [each for each in self._planned if each.randomization not in self.problems]

    def rehearse(self) -> None:
        """Try the plugins on a few samples, and learn where they read gradients."""
        began, count = time.perf_counter(), min(self.store.count, self.setup.chunk_rows)
        # A first chunk that is tiny anyway is tried whole, and its maps serve the run.
        tiny = count <= 32 and count * self.setup.data.inputs.row_bytes <= 1 << 17
        tiny |= count <= 8 and bool(self.job.measures)  # They would pass the samples twice.
        if ranking := self.setup.experiment.ranking:
            tiny, explainers = False, self.job.explainers.items()  # It times the maps afterwards.
            most = {k: MOST_PASSES if p.label in ranking.optional else 1e18 for k, p in explainers}
            self._go_on_with(replace(self.job, most_passes=most))
        samples = self.setup.samples(0, count if tiny else min(1 if ranking else 2, count))
        record = self.worker.rehearse(samples)
        self._take(record)
        self._pace = (time.perf_counter() - began) / len(samples)
        passes = {key: passes for key, (passes, _) in record.costs.items()}
        job = self.job.without(self._failed_keys())
        self._go_on_with(replace(job, places=record.places, passes=passes, most_passes={}))

    def make_variants(self, retraining: bool) -> None:
        """Those that need training, or the others, which are quick."""
        for index, each in enumerate(self._planned):
            if each in self.stages and retraining == (each.stage.retrain is not None):
                with self._guard(each.randomization, strict=not retraining):
                    self._planned[index] = self._planner.with_variants(each)
        self.setup.maker.reviver.free_memory()
        variants = {v.key: v for each in self.stages for v in (*each.twins, *each.variants)}
        last = {each.randomization: each.variants for each in self.stages}.values()
        keys = frozenset(variant.key for variant in chain(*last))
        self._go_on_with(
            replace(self.job, variants=self.job.variants | variants, last_variants=keys)
        )

    def resume(self) -> None:
        """Take up the saved work that still holds, and note the labels of what has changed."""
        if not isinstance(store := self.store, FolderStore):
            return
        self._progress.begin("Checking a few values")
        recheck = Recheck(self.job, self.stages, self.setup, store.recheck())
        self._kept.resume(recheck.is_stale)
        store.resume(recheck.is_stale, recheck.record())
        labels = [plugin.label for plugin, key in self.keys.items() if key in recheck.changed]
        self._changed = ["the model"] if SCORES in recheck.changed else labels

    def compute(self, scope: Scope) -> Computed:
        """All that the scope asks for. It may be called again with a wider one."""
        store, setup = self.store, self.setup
        self._go_on_with(replace(self.job.without(self._failed_keys()), scope=scope))
        schedule = Schedule(self.job, self.stages, store, self._kept, setup.chunk_rows, self._pace)
        self._kept.check_room(schedule.maps_to_keep * math.prod(setup.map_shape) * 4)
        self._wanted, self._made = schedule.wanted, self._made + schedule.lacking
        self._progress.begin("Comparing maps", schedule.total)
        pieces = schedule.pieces(setup.samples, whole_chunks=self._crew is None)
        units = starmap(self._unit, pieces)
        if self._crew is None or not schedule.total:
            records: Iterator[Record] = (r for unit in units for r in self.worker.run(unit))
        else:
            records = self._crew.records(self.job, units, self._check_deadline)
        try:
            for record in records:
                if scope.is_ranking:
                    record.notes |= {key: seconds for key, (_, seconds) in record.costs.items()}
                self._take(record)
                self._progress.advance(schedule.note(record))
                self._check_deadline()
        finally:
            store.flush()
        return self._computed()

    @property
    def reused(self) -> dict[str, Any]:
        share = max(0.0, 1 - self._made / self._wanted) if self._wanted else 0.0
        return {"share": share, "models": self.store.models_reused, "changed": self._changed}

    def plant_shortcuts(self) -> None:
        """Fine-tune the copies for that test, unless that was tried before."""
        if not (self.shortcuts.pairs or self.shortcuts.failure):
            self._progress.begin("Training")
            self.shortcuts = Shortcuts.plant(self.setup, self._workshop())
            variants = self.job.variants | self.shortcuts.variants
            self._go_on_with(replace(self.job, variants=variants))

    def gaps(self) -> list[tuple[Plugin, Plugin]]:
        """Each measure that explains again, with the imported maps, for which it has no value."""
        job, notes = self.job.without(self._failed_keys()), self.store.notes
        again = (m for key, m in job.measures.items() if notes.get(key) == EXPLAINS_AGAIN)
        return [(measure, maps) for measure in again for maps in job.imported.values()]

    def _unit(self, samples: Samples, work: list[Comparison]) -> Unit:
        rows = samples.start, samples.start + len(samples)
        columns = ((each, column) for each in work for column in self.job.measure_columns(each))
        measured = frozenset(each for each in columns if self.store.has(*each, *rows))
        kept = self._kept.for_unit(self.job, work, *rows)
        return Unit(samples, work, self._failed_keys(), kept, measured)

    def _computed(self) -> Computed:
        setup, job = self.setup, self.job.without(self._failed_keys())

        def named(plugins: dict[str, Plugin], views: Callable[[str], list[str]]) -> list[Named]:
            return [
                Named(p.label, key, tuple(views(key)), p.traits.distance, *self._cost_of(key))
                for key, p in plugins.items()
            ]

        ids = setup.data.names.ids
        explainers, imported = named(job.explainers, job.views), named(job.imported, job.views)
        stages = self.stages if explainers and job.metrics else []
        # The store may hold more, from an earlier run with other settings.
        values = {
            each: {column: self.store.values[each][column] for column in job.columns(each)}
            for each in all_comparisons(job, stages)
        }
        for measure, maps in self.gaps():
            own = values[Comparison(self.keys[maps], TRAINED, ITSELF)]
            for view in job.views(self.keys[maps]):
                own.pop((view, self.keys[measure]), None)
        return Computed(
            values=values,
            maps=self.store.pictures,
            inputs=self._pictures_of_inputs,
            explainers=explainers,
            imported=imported,
            controls=named(job.controls, job.views) if explainers or imported else [],
            metrics=named(job.metrics, lambda key: []),
            measures=named(job.measures, lambda key: []),
            stages=[each.summary() for each in stages],
            views=list(setup.experiment.settings.views),
            chance_draws=job.chance_draws,
            groups=setup.data.groups[setup.indices],
            ids=setup.indices if ids is None else ids[setup.indices],
            targets=setup.targets,
            map_files={k: v for k, v in self._kept.files.items() if k in values and job.is_kept(k)},
            shortcuts=[(first.key, second.key) for first, second in self.shortcuts.pairs],
        )

    @cached_property
    def _pictures_of_inputs(self) -> dict[int, dict[str, Picture]]:
        return {row: self.setup.pictures_of(row) for row in self.job.pictured}

    def _cost_of(self, key: str) -> tuple[float, float]:
        if key not in self.job.explainers:
            return math.nan, math.nan
        return self.job.passes.get(key, math.nan), self.store.notes.get(key, math.nan)

    def _go_on_with(self, job: Job) -> None:
        self.job = job
        self.worker.go_on_with(job)

    def _take(self, record: Record) -> None:
        self._kept.add(record)
        record.maps = {}
        self.store.add(record)
        for key, problem in record.problems.items():
            owners = [plugin for plugin, own in self.keys.items() if own == key]
            owners += [s.randomization for s in self.stages if key in (v.key for v in s.variants)]
            if key in self.shortcuts.variants:
                self.shortcuts = Shortcuts(failure=problem.reason)
            for plugin in owners:
                self.problems.setdefault(plugin, problem)

    def _failed_keys(self) -> frozenset[str]:
        failed = (each for each in self._planned if each.randomization in self.problems)
        variants = {variant.key for each in failed for variant in each.variants}
        variants -= {variant.key for each in self.stages for variant in each.variants}
        return frozenset(variants | {self.keys[p] for p in self.problems.keys() & self.keys})

    @contextmanager
    def _guard(self, randomization: Plugin, strict: bool) -> Iterator[None]:
        """A randomization that fails costs only its own cells. Bad input stops the run."""
        try:
            yield
        except NotApplicable as error:
            self.problems[randomization] = Problem("skipped", str(error))
        except (Exception, SystemExit) as error:
            unsaved = isinstance(error, OSError) and error.errno == errno.ENOSPC
            fatal = SalcheckError if strict else (BudgetSpent, WorkersFailed)
            if unsaved or isinstance(error, fatal):
                raise
            self.problems[randomization] = Problem("failed", describe(error))

    def _keys(self, by_content: bool) -> dict[Plugin, str]:
        views, keys, numbering = self.setup.experiment.settings.views, {}, Numbering()
        for role, plugins in self.plugins.items():
            for plugin in plugins:
                if role == "explainers" and views == ["signed"] and not plugin.traits.signed:
                    reason = "its maps are never negative: it has no signed view."
                    self.problems[plugin] = Problem("skipped", reason)
                elif plugin.traits.needs_sign and "signed" not in views:
                    self.problems[plugin] = Problem("skipped", "it needs the signed view.")
                elif by_content:
                    keys[plugin] = numbering.key(
                        digest(role, plugin.fingerprint()), plugin.identity
                    )
                else:
                    keys[plugin] = f"{role} {plugin.label}"
        return keys

    def _retrainer(self) -> Retrainer:
        setup, training = self.setup, self.setup.experiment.training
        assert training is not None
        seed = setup.experiment.settings.seed
        return Retrainer(setup.maker, training(), setup.data, seed, self._workshop())

    def _workshop(self) -> Workshop:
        spread = self._spread if self._crew else None
        return Workshop(self.setup.maker, self.store, self._on_step, spread)

    def _spread(
        self, material: object, calls: Sequence[Callable[..., Any]]
    ) -> list[Callable[[], Any]]:
        def on_wait(done: int) -> None:
            self._on_step(f"{done} of {len(calls)} models are back from the workers")

        assert self._crew is not None
        return self._crew.trainings(self.job, material, calls, self.deadline, on_wait)

    def _on_step(self, what: str) -> None:
        self._progress.describe(f"Training: {what}")
        self._check_deadline()

    def _check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise BudgetSpent("the time budget is spent.")
