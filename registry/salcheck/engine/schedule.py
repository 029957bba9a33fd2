"""Which comparisons are still to be done on which rows, and how they are cut into units."""

from collections.abc import Callable, Iterator
from itertools import combinations, groupby, product

import numpy as np

from salcheck.data.samples import Samples
from salcheck.engine.job import Job, Record
from salcheck.engine.kept import KeptMaps
from salcheck.engine.stages import PlannedStage
from salcheck.engine.store import Store
from salcheck.errors import SalcheckError, suggest
from salcheck.experiment import Experiment
from salcheck.model.variants import Variant
from salcheck.values import (
    CHANCE,
    ITSELF,
    RERUN,
    RESAMPLED,
    SCORES,
    TRAINED,
    Comparison,
)

MOST_PAIRS, MOST_REPEATS = 200_000_000, 1000
UNIT_SECONDS = 5.0
# A worker that is new to a chunk first explains the trained model, which must not dominate.
LEAST_VARIANTS = 8
# Unless they take longer than this, since a unit's work is saved only when it is back.
LONGEST_UNIT_SECONDS = 30.0


def check_scope(experiment: Experiment, planned: list[PlannedStage], rows: int) -> None:
    """Refuse a run that is too large, or a requirement about a stage that it lacks."""
    cells = len(experiment.explainers) * len(experiment.settings.views)
    cells *= len(experiment.metrics) + len(experiment.measures)
    pairs = cells * sum(each.least_repeats for each in planned) * rows
    if pairs > MOST_PAIRS:
        raise SalcheckError(
            f"the result would have {pairs:,} rows of pairs, and the limit is {MOST_PAIRS:,}."
            " Use fewer samples or repeats, or split the suite."
        )
    for each in planned:
        if each.repeats > MOST_REPEATS:
            raise SalcheckError(
                f"repeats: it is {each.repeats:,} for {each.randomization.label}, and the"
                f" limit is {MOST_REPEATS:,}. Use fewer: 5 to 20 are usual."
            )
    for index, requirement in enumerate(experiment.settings.require):
        stages = [
            each.stage.name
            for each in planned
            if requirement.randomization in (None, each.randomization.label)
        ]
        if requirement.stage is not None and requirement.stage not in stages:
            raise SalcheckError(
                f"require[{index}].stage: there is no stage {requirement.stage!r}."
                f" {suggest(requirement.stage, stages)}"
            )


def all_comparisons(job: Job, stages: list[PlannedStage]) -> list[Comparison]:
    """Baselines first, then variants by repeat, so that a repeat's draws are made once."""
    takers: dict[Variant, dict[str, None]] = {}
    for stage, subject in product(stages if job.metrics else (), job.explainers):
        names = subject, stage.randomization.label, stage.stage.name
        count = job.scope.repeats.get(names, 0 if job.scope.is_ranking else stage.least_repeats)
        for variant in stage.variants[:count]:
            takers.setdefault(job.variants[variant.key], {})[subject] = None
    judged = {(variant.reference, subject) for variant, own in takers.items() for subject in own}
    # A ranking has many explainers, and compares only those that it looks at closely.
    compared = [*job.imported] + [
        subject
        for subject in job.explainers
        if not job.scope.is_ranking or any(subject == each for _, each in judged)
    ]
    found = [Comparison(each, TRAINED, ITSELF) for each in (*job.controls, *job.imported)]
    controls = list(job.controls) if job.metrics else []
    for reference in dict.fromkeys([TRAINED, *(variant.reference for variant in takers)]):
        levels = [each for each in job.explainers if (reference, each) in judged]
        is_trained = reference == TRAINED
        wanted = dict.fromkeys((ITSELF, RESAMPLED, RERUN, CHANCE), levels)
        wanted |= {ITSELF: list(job.explainers)} if is_trained else {}
        wanted |= dict.fromkeys(controls, compared if is_trained else levels)
        found += [Comparison(s, reference, against) for against, own in wanted.items() for s in own]
    if job.metrics:
        found += [Comparison(a, TRAINED, b) for a, b in combinations(sorted(compared), 2)]
    for variant in sorted(takers, key=lambda variant: variant.repeat):
        found += [Comparison(s, variant.reference, variant.key) for s in (*takers[variant], SCORES)]
    planted = [subject for subject in job.explainers if subject in job.scope.planted]
    for variant in (each for each in job.variants.values() if each.planted):
        found += [Comparison(subject, TRAINED, variant.key) for subject in planted]
    return found if job.explainers or job.imported else []


class Schedule:
    """For the first row of each chunk, the comparisons that the store lacks.

    `pace` is a first guess at the seconds that one variant takes for one row.
    """

    def __init__(
        self,
        job: Job,
        stages: list[PlannedStage],
        store: Store,
        kept: KeptMaps,
        chunk_rows: int,
        pace: float,
    ) -> None:
        self._job, self._chunk_rows, self._pace = job, chunk_rows, pace
        starts = np.arange(0, store.count, chunk_rows)
        self._pending: dict[int, list[Comparison]] = {start: [] for start in starts.tolist()}
        comparisons, self.maps_to_keep = all_comparisons(job, stages), 0
        for comparison in comparisons:
            pictured = job.pictured if job.is_pictured(comparison) else []
            missing = store.missing(comparison, job.columns(comparison), pictured)
            for start in starts.tolist() if job.is_kept(comparison) else ():
                views, stop = job.views(comparison.subject), min(start + chunk_rows, store.count)
                if not kept.covers(comparison, views, start, stop):
                    missing[start] = True
                    self.maps_to_keep += len(views) * (stop - start)
            for start in starts[np.logical_or.reduceat(missing, starts)].tolist():
                self._pending[start].append(comparison)
        self.total = sum(
            len(pending) * min(chunk_rows, store.count - start)
            for start, pending in self._pending.items()
        )
        # What is done only for its pictures is neither saved work nor new.
        valued = {each for each in comparisons if job.columns(each)}
        self.wanted = len(valued) * store.count
        self.lacking = sum(
            len(valued.intersection(pending)) * min(chunk_rows, store.count - start)
            for start, pending in self._pending.items()
        )
        self._done, self._seconds = 0, 0.0

    def note(self, record: Record) -> int:
        """Learn the pace from finished work, and return its share of `total`."""
        amount = len(record.finished) * record.rows
        # Baselines reuse the trained maps, so they say little about the time of a variant.
        if any(comparison.against in self._job.variants for comparison in record.finished):
            self._done += amount
            self._seconds += record.seconds
        return amount

    def pieces(
        self, read: Callable[[int, int], Samples], whole_chunks: bool
    ) -> Iterator[tuple[Samples, list[Comparison]]]:
        """Each piece is cut when it is asked for, to last a few seconds at the pace so far."""
        for start, comparisons in self._pending.items():
            groups = [
                list(group)
                for _, group in groupby(comparisons, lambda comparison: comparison.against)
            ]
            rows = read(start, start + self._chunk_rows) if groups else None
            while rows is not None and groups:
                count = len(groups) if whole_chunks else self._variants_a_unit(len(rows))
                yield rows, [comparison for group in groups[:count] for comparison in group]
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
