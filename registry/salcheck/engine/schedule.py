"""Which tasks are still to be done on which rows, and how they are cut into units."""

from collections.abc import Callable, Iterator
from itertools import combinations, groupby

import numpy as np

from salcheck.engine.job import (
    CHANCE,
    ITSELF,
    LOGITS,
    RERUN,
    RESAMPLED,
    Comparison,
    Job,
    Record,
    Rows,
)
from salcheck.engine.stages import PlannedStage
from salcheck.engine.store import Store

UNIT_SECONDS = 5.0
# A worker that is new to a chunk first explains the trained model, which must not dominate.
LEAST_VARIANTS = 8
# Unless they take longer than this, since a unit's work is saved only when it is back.
LONGEST_UNIT_SECONDS = 30.0


def all_tasks(job: Job, trials: list[PlannedStage]) -> list[Comparison]:
    """Baselines first, then variants by repeat, so that a repeat's draws are made once."""
    variants = {variant.key: variant for trial in trials for variant in trial.variants}.values()
    references = dict.fromkeys(["trained", *(variant.reference for variant in variants)])
    tasks = [Comparison(control, "trained", ITSELF) for control in job.controls]
    for reference in references:
        for against in (ITSELF, RESAMPLED, RERUN, CHANCE, *job.controls):
            tasks += [Comparison(subject, reference, against) for subject in job.explainers]
    tasks += [Comparison(a, "trained", b) for a, b in combinations(sorted(job.explainers), 2)]
    for variant in sorted(variants, key=lambda variant: variant.repeat):
        subjects = [*job.explainers, LOGITS]
        tasks += [Comparison(subject, variant.reference, variant.key) for subject in subjects]
    return tasks if job.explainers and job.metrics else []


class Schedule:
    """For the first row of each chunk, the tasks that the store lacks.

    `pace` is a first guess at the seconds that one variant takes for one row.
    """

    def __init__(
        self, job: Job, trials: list[PlannedStage], store: Store, chunk_rows: int, pace: float
    ) -> None:
        self._job, self._chunk_rows, self._pace = job, chunk_rows, pace
        starts = np.arange(0, store.count, chunk_rows)
        self._pending: dict[int, list[Comparison]] = {start: [] for start in starts.tolist()}
        tasks = all_tasks(job, trials)
        for task in tasks:
            pictured = job.pictured if job.is_pictured(task) else []
            missing = store.missing(task, job.columns(task), pictured)
            for start in starts[np.logical_or.reduceat(missing, starts)].tolist():
                self._pending[start].append(task)
        self.total = sum(
            len(pending) * min(chunk_rows, store.count - start)
            for start, pending in self._pending.items()
        )
        self.saved_share = 1 - self.total / (len(tasks) * store.count) if tasks else 0.0
        self._done, self._seconds = 0, 0.0

    def note(self, record: Record) -> int:
        """Learn the pace from finished work, and return its share of `total`."""
        amount = len(record.finished) * record.rows
        # Baselines reuse the trained maps, so they say little about the time of a variant.
        if any(task.against in self._job.variants for task in record.finished):
            self._done += amount
            self._seconds += record.seconds
        return amount

    def pieces(
        self, read: Callable[[int, int], Rows], whole_chunks: bool
    ) -> Iterator[tuple[Rows, list[Comparison]]]:
        """Each piece is cut when it is asked for, to last a few seconds at the pace so far."""
        for start, tasks in self._pending.items():
            groups = [list(group) for _, group in groupby(tasks, lambda task: task.against)]
            rows = read(start, start + self._chunk_rows) if groups else None
            while rows is not None and groups:
                count = len(groups) if whole_chunks else self._variants_a_unit(len(rows))
                yield rows, [task for group in groups[:count] for task in group]
                del groups[:count]

    def _variants_a_unit(self, rows: int) -> int:
        if not self._seconds:
            each, wanted = self._pace * rows, LEAST_VARIANTS
        else:
            each = self._seconds / self._done * rows * (len(self._job.explainers) + 1)
            wanted = max(LEAST_VARIANTS, int(UNIT_SECONDS / each))
        return (
            wanted
            if wanted * each <= LONGEST_UNIT_SECONDS
            else max(1, int(LONGEST_UNIT_SECONDS / each))
        )
