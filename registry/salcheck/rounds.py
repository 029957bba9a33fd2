"""Computes a study in rounds, each of which spends work only where the answer is still open."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from salcheck.engine.job import Scope
from salcheck.engine.stages import PlannedStage
from salcheck.engine.study import Study
from salcheck.experiment import Ranking
from salcheck.stats.scorecard import Row, Scorecard
from salcheck.stats.tables import cells
from salcheck.stats.verdicts import FAILING, GO_ON
from salcheck.values import LOOKS, Computed

# A ranking takes this many of the top stages first: they cost least, and refute most.
FIRST_STAGES = 1, 3

Repeats = dict[tuple[str, str, str], int]


def until_decided(study: Study) -> Computed:
    """A plain run. It has one round, unless its repeats are "auto"."""
    scope, threshold = Scope(), study.setup.experiment.settings.threshold
    while True:
        run = study.compute(scope)
        is_auto = any(stage.is_auto for stage in run.stages)
        if not (more := is_auto and _next_looks(run, [row for row, _ in cells(run, threshold)])):
            return run
        scope = replace(scope, repeats={**scope.repeats, **more})


def until_ranked(study: Study, ranking: Ranking) -> tuple[Computed, Scorecard]:
    """Faithfulness first. Then, for the rows in the lead: randomization, shortcut, instability."""
    job, threshold = study.job, study.setup.experiment.settings.threshold
    costly = [key for key, measure in job.measures.items() if measure.label == ranking.instability]
    scope = Scope(True, put_off=frozenset((each, key) for each in job.explainers for key in costly))
    while True:
        run = study.compute(scope)
        summary = [row for row, _ in cells(run, threshold)]
        card = Scorecard(run, summary, ranking, bool(study.shortcuts.failure))
        in_full = _wanted_in_full(study, ranking, card)
        rows = [*card.contenders, *in_full]
        subjects, names = (
            {row.subject.key for row in rows},
            {(r.subject.label, r.view) for r in rows},
        )
        own = [cell for cell in summary if (cell["explainer"], cell["view"]) in names]
        stages = sorted(study.stages, key=lambda s: s.randomization.label != ranking.cascading)
        waiting = {each for each in scope.put_off if each[0] in subjects}
        if more := _next_stages(stages, scope, subjects, {row.subject.key for row in in_full}):
            scope = replace(scope, repeats={**scope.repeats, **more})
        elif not subjects <= scope.planted:
            study.plant_shortcuts()
            scope = replace(scope, planted=scope.planted | subjects)
        elif more := _next_looks(run, own):
            scope = replace(scope, repeats={**scope.repeats, **more})
        elif waiting:
            scope = replace(scope, put_off=scope.put_off - waiting)
        else:
            return run, card


def _wanted_in_full(study: Study, ranking: Ranking, card: Scorecard) -> list[Row]:
    """A requirement needs all that it is about, whoever leads."""
    required = study.setup.experiment.settings.require
    named = {each.explainer for each in required if each.explainer or each.is_of_cells}
    return [
        row
        for row in card.rows
        if row.subject.key in study.job.explainers
        if ranking.complete or not named.isdisjoint((None, row.subject.label))
    ]


def _next_stages(
    stages: list[PlannedStage], scope: Scope, subjects: Iterable[str], in_full: set[str]
) -> Repeats:
    """The next few stages of each subject, from the top of the cascade down."""
    more: Repeats = {}
    for subject in subjects:
        wanted = {(subject, s.randomization.label, s.stage.name): s.least_repeats for s in stages}
        done = len(wanted.keys() & scope.repeats.keys())
        counts = (count for count in FIRST_STAGES if count > done and subject not in in_full)
        first = list(wanted.items())[: next(counts, None)]
        more |= {key: repeats for key, repeats in first if key not in scope.repeats}
    return more


def _next_looks(run: Computed, summary: list[dict[str, Any]]) -> Repeats:
    """More repeats for each stage with a cell that they may decide, unless another stage fails."""

    def outcome(cell: dict[str, Any]) -> tuple[str, ...]:
        return cell["explainer"], cell["view"], cell["randomization"], cell["metric"]

    keys = {explainer.label: explainer.key for explainer in run.explainers}
    failed = {outcome(cell) for cell in summary if cell["verdict"] in FAILING}
    return {
        (keys[cell["explainer"]], cell["randomization"], cell["stage"]): next(
            look for look in LOOKS if look > cell["repeats"]
        )
        for cell in summary
        if cell["reason"].endswith(GO_ON) and outcome(cell) not in failed
    }
