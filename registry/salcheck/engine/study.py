"""One run of a suite: its job, its variants, and what became of each plugin."""

import errno
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import salcheck
from salcheck.digest import Numbering, digest
from salcheck.engine.job import LOGITS, Job, Problem, Record, Unit
from salcheck.engine.progress import Progress
from salcheck.engine.recheck import Recheck
from salcheck.engine.remote import run_remotely
from salcheck.engine.schedule import Schedule
from salcheck.engine.setup import Setup
from salcheck.engine.stages import PlannedStage, StagePlanner
from salcheck.engine.store import FolderStore, Store
from salcheck.engine.worker import Worker
from salcheck.errors import BudgetSpent, NotApplicable, SalcheckError, describe, suggest
from salcheck.experiment import Experiment
from salcheck.model.copies import tensors_of
from salcheck.model.variants import THE_TRAINED
from salcheck.registry.plugin import Plugin
from salcheck.sources import code_of
from salcheck.training.retraining import Retrainer

MOST_PAIRS, MOST_REPEATS = 200_000_000, 1000
# These settings choose values or sum them up, but change none.
_NOT_IN_VALUES = {
    "views",
    "layers",
    "repeats",
    "threshold",
    "require",
    "pictures",
    "batch_size",
    "device",
}


class Study:
    """With `folder`, keys are fingerprints and work is kept there; without, they are labels."""

    def __init__(
        self, suite: Experiment, setup: Setup, folder: Path | None, progress: Progress
    ) -> None:
        self.suite, self.setup, self._progress = suite, setup, progress
        self.problems: list[tuple[Plugin, str, str]] = []
        self.deadline = float("inf")
        settings, count = suite.settings, len(setup.samples)
        self.store = (
            Store(count) if folder is None else FolderStore(count, folder, _context(suite, setup))
        )
        self.keys: dict[Plugin, str] = {}
        self.reused: dict[str, Any] = {}
        self._numbering = Numbering()
        retrainer = self._retrainer if suite.training else None
        targets = setup.targets.tolist() if folder else []
        self._planner = StagePlanner(
            setup.maker, retrainer, settings.repeats, settings.seed, targets
        )
        self.trials: list[PlannedStage] = []
        for randomization in suite.randomizations:
            with self._guard(randomization, strict=True):
                self.trials += self._planner.trials(randomization)
        self._check_scope()
        for trial in filter(self.only_flips_sign, self.trials):
            reason = (
                "its magnitude view: with a single logit, the other class is only the negative."
            )
            self.problems.append((trial.randomization, "skipped", reason))
        everything = len(setup.maker.everything)
        pictured = setup.data.inputs.spread(settings.pictures, settings.seed) * setup.per_sample
        self.job = Job(
            setup.template,
            setup.probe,
            settings,
            setup.pool,
            explainers=self._keyed(suite.explainers),
            controls=self._keyed(suite.controls),
            metrics=self._keyed(suite.metrics),
            measures=self._keyed(suite.measures),
            variants={THE_TRAINED.key: THE_TRAINED},
            chance_draws=min(8, max(4, 64 // count)),
            pictured=sorted(pictured.tolist()),
            several_chunks=count > setup.chunk_rows,
            shares_layers=any(
                trial.stage.retrain is None and len(trial.tensors) < everything
                for trial in self.trials
            ),
        )
        self.worker = Worker(self.job, setup.maker)
        self._dropped: dict[str, Problem] = {}
        self._pace = 0.0

    def rehearse(self) -> None:
        """Try the plugins on a few samples."""
        job, began = self.job, time.perf_counter()
        count = min(self.store.count, self.setup.chunk_rows)
        # A first chunk that is tiny anyway is tried whole, and its maps serve the run.
        tiny = count <= 32 and count * self.setup.data.inputs.row_bytes <= 1 << 17
        rows = self.setup.rows(0, count if tiny else min(2, count))
        self._take(self.worker.rehearse(rows, [*job.explainers, *job.controls]))
        self._pace = (time.perf_counter() - began) / len(rows)
        for table in (job.explainers, job.controls, job.metrics, job.measures):
            for key in self._dropped.keys() & table.keys():
                del table[key]

    def make_variants(self, retraining: bool) -> None:
        """Those that need training, or the others, which are quick."""
        for trial in list(self.trials):
            if trial in self.trials and retraining == (trial.stage.retrain is not None):
                with self._guard(trial.randomization, strict=not retraining):
                    self._planner.fill(trial)
        self.setup.maker.forget_probe()
        for trial in self.trials:
            self.job.variants |= {variant.key: variant for variant in trial.twins + trial.variants}

    def compute(self, executor: Executor | None) -> None:
        changed = self._resume(self.store) if isinstance(self.store, FolderStore) else []
        schedule = Schedule(self.job, self.trials, self.store, self.setup.chunk_rows, self._pace)
        self.reused = {
            "share": schedule.saved_share,
            "models": self.store.models_reused,
            "changed": changed,
        }
        self._progress.begin("Comparing maps", schedule.total)
        pieces = schedule.pieces(self.setup.rows, whole_chunks=executor is None)
        units = (Unit(rows, tasks, dict(self._dropped)) for rows, tasks in pieces)
        if executor is None:
            records: Iterator[Record] = (r for unit in units for r in self.worker.run(unit))
        else:
            records = run_remotely(executor, self.job, units)
        try:
            for record in records:
                self._take(record)
                self._progress.advance(schedule.note(record))
                self._check_deadline()
        finally:
            self.store.flush()

    def only_flips_sign(self, trial: PlannedStage) -> bool:
        return trial.stage.retarget is not None and self.setup.network.head.width == 1

    def live(self, plugins: list[Plugin]) -> dict[Plugin, str]:
        """Those that were neither skipped nor failed, with their keys."""
        return {
            p: self.keys[p] for p in plugins if p in self.keys and self.keys[p] not in self._dropped
        }

    def _resume(self, store: FolderStore) -> list[str]:
        """Take up the saved work that still holds. Returns the labels of what has changed."""
        self._progress.begin("Checking a few values")
        recheck = Recheck(self.job, self.trials, self.setup, store.recheck())
        store.resume(recheck.is_stale, recheck.record())
        if LOGITS in recheck.changed:
            return ["the model"]
        return [plugin.label for plugin, key in self.keys.items() if key in recheck.changed]

    def _take(self, record: Record) -> None:
        self.store.add(record)
        for key, problem in record.problems.items():
            if key not in self._dropped:
                self._dropped[key] = problem
                culprits = [plugin for plugin, own in self.keys.items() if own == key] or [
                    t.randomization for t in self.trials if key in (v.key for v in t.variants)
                ]
                for plugin in dict.fromkeys(culprits):
                    self._drop(plugin, *problem)

    def _drop(self, plugin: Plugin, status: str, reason: str) -> None:
        self.problems.append((plugin, status, reason))
        self.trials = [trial for trial in self.trials if trial.randomization is not plugin]

    @contextmanager
    def _guard(self, randomization: Plugin, strict: bool) -> Iterator[None]:
        """A randomization that fails costs only its own cells. Bad input stops the run."""
        try:
            yield
        except NotApplicable as error:
            self._drop(randomization, "skipped", str(error))
        except (Exception, SystemExit) as error:
            unsaved = isinstance(error, OSError) and error.errno == errno.ENOSPC
            if unsaved or isinstance(error, SalcheckError if strict else BudgetSpent):
                raise
            self._drop(randomization, "failed", describe(error))

    def _keyed(self, plugins: list[Plugin]) -> dict[str, Plugin]:
        keyed = {}
        for plugin in plugins:
            role = plugin.where.partition("[")[0]
            if (
                role == "explainers"
                and self.suite.settings.views == ["signed"]
                and not plugin.traits.signed
            ):
                self._drop(plugin, "skipped", "its maps are never negative: it has no signed view.")
                continue
            key = f"{role} {plugin.label}"
            if isinstance(self.store, FolderStore):
                key = self._numbering.key(digest(role, plugin.fingerprint()), plugin.identity)
            self.keys[plugin], keyed[key] = key, plugin
        return keyed

    def _retrainer(self) -> Retrainer:
        assert self.suite.training is not None

        def on_epoch(what: str, epoch: int) -> None:
            self._progress.describe(f"Training: {what}" + (f", epoch {epoch}" if epoch else ""))
            self._check_deadline()

        return Retrainer(
            self.setup.maker, self.suite.training(), self.setup.data, self.suite.settings.seed,
            self.store.model, on_epoch,
        )  # fmt: skip

    def _check_scope(self) -> None:
        suite = self.suite
        cells = len(suite.explainers) * len(suite.settings.views) * len(suite.metrics)
        pairs = cells * sum(trial.repeats for trial in self.trials) * self.store.count
        if pairs > MOST_PAIRS:
            raise SalcheckError(
                f"the result would have {pairs:,} rows of pairs, and the limit is {MOST_PAIRS:,}."
                " Use fewer samples or repeats, or split the suite."
            )
        for trial in self.trials:
            if trial.repeats > MOST_REPEATS:
                raise SalcheckError(
                    f"repeats: it is {trial.repeats:,} for {trial.randomization.label}, and the"
                    f" limit is {MOST_REPEATS:,}. Use fewer: 5 to 20 are usual."
                )
        for index, requirement in enumerate(suite.settings.require):
            stages = [
                trial.stage.name
                for trial in self.trials
                if requirement.randomization in (None, trial.randomization.label)
            ]
            if requirement.stage is not None and requirement.stage not in stages:
                raise SalcheckError(
                    f"require[{index}].stage: there is no stage {requirement.stage!r}."
                    f" {suggest(requirement.stage, stages)}"
                )

    def _check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise BudgetSpent("the time budget is spent.")


def _context(suite: Experiment, setup: Setup) -> str:
    """The plain hash of what all values depend on."""
    model, data = setup.template, setup.data
    classes = [type(module) for module in model.modules()]
    return digest(
        salcheck.__version__, tensors_of(model), [each.__qualname__ for each in classes],
        list(dict.fromkeys(classes)), suite.sources.get("model", {}).get("arguments"),
        data.hash(), data.masks and data.masks.hash, setup.targets,
        suite.settings.model_dump(exclude=_NOT_IN_VALUES), other=code_of,
    )[:16]  # fmt: skip
