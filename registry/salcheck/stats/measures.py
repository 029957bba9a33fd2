"""The measures' values as the tables of a result."""

import math
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np
import pandas as pd

from salcheck.stats.differences import holm, p_value, paired
from salcheck.stats.intervals import mean_of
from salcheck.stats.tables import by_sample, figures
from salcheck.values import ITSELF, Column, Computed, Named, Values

MEASURES = [
    *("explainer", "kind", "view", "randomization", "stage", "measure", "mean", "ci_low"),
    *("ci_high", "undefined", "trained", "difference", "difference_low", "difference_high"),
]
NAMES = ["explainer", "view", "measure", "randomization", "stage"]
SAMPLE_MEASURES = [*NAMES, "repeat", "sample", "value", "target"]
DIFFERENCES = [
    *("measure", "explainer", "view", "other", "other_view", "difference", "ci_low", "ci_high"),
    *("p_adjusted", "undefined"),
]


def measures(run: Computed) -> pd.DataFrame:
    rows = []
    for subject, view, measure, own in _trained(run):
        names = subject.label, run.subjects[subject], view
        found = *figures(run, own), mean_of(own), *[math.nan] * 3
        rows.append((*names, "none", "trained", measure.label, *found))
        for where, before, after in _contrasts(run, subject, (view, measure.key)):
            found = *figures(run, after), mean_of(before), *figures(run, after - before)[:3]
            rows.append((*names, *where, measure.label, *found))
    return pd.DataFrame(rows, columns=MEASURES)


def sample_measures(run: Computed) -> pd.DataFrame:
    blocks: dict[tuple[str, ...], dict[int, Values]] = {}
    for subject, view, measure, _ in _distinct(run):
        for *where, repeat, comparison in run.sets_of_maps(subject):
            if (values := run.values[comparison].get((view, measure.key))) is not None:
                blocks.setdefault((subject.label, view, measure.label, *where), {})[repeat] = values
    rows = [dict(zip(NAMES, names, strict=True)) for names in blocks]
    stacked = [np.stack(list(repeats.values())) for repeats in blocks.values()]
    return by_sample(run, NAMES, rows, stacked)[SAMPLE_MEASURES]


def differences(run: Computed) -> pd.DataFrame:
    rows = []
    for measure in run.measures:
        for names, gap, p in compared(run, measure.label):
            *found, undefined = figures(run, gap)
            rows.append((measure.label, *names, *found, p, undefined))
    return pd.DataFrame(rows, columns=DIFFERENCES)


def compared(run: Computed, measure: str) -> list[tuple[tuple[str, ...], Values, float]]:
    """Each two rows of trained maps, unless both are controls: their gaps, and the adjusted p."""
    own = [(subject, view, v) for subject, view, each, v in _distinct(run) if each.label == measure]
    pairs = [(a, b) for a, b in combinations(own, 2) if a[0] not in run.controls]
    gaps = [paired(a[2], b[2]) for a, b in pairs]
    adjusted = holm(np.array([p_value(gap, run.groups) for gap in gaps]))
    names = [(a[0].label, a[1], b[0].label, b[1]) for a, b in pairs]
    return list(zip(names, gaps, adjusted.tolist(), strict=True))


def _trained(run: Computed) -> Iterator[tuple[Named, str, Named, Values]]:
    for subject in run.subjects:
        for view, measure in product(run.shown_views(subject), run.measures):
            if (values := run.trained(subject.key).get((view, measure.key))) is not None:
                yield subject, view, measure, values


def _distinct(run: Computed) -> Iterator[tuple[Named, str, Named, Values]]:
    """Without the controls that are listed as explainers too, since these tables have no kind."""
    labels = {subject.label for subject in run.explainers}
    twice = [control for control in run.controls if control.label in labels]
    return (row for row in _trained(run) if row[0] not in twice)


def _contrasts(
    run: Computed, subject: Named, column: Column
) -> Iterator[tuple[tuple[str, str], Values, Values]]:
    """What a trained map's measure is set against: each stage, then each control."""
    for stage in run.stages_of(subject):
        if all(column in run.baseline(subject.key, stage, key) for key in stage.variants):
            before = run.baseline(subject.key, stage, ITSELF)[column]
            yield (stage.randomization, stage.name), before, run.repeats(subject.key, stage, column)
    for control in () if subject in run.controls else run.controls:
        own, measure = run.trained(control.key), column[1]
        view = next(view for view in (column[0], *control.views) if (view, measure) in own)
        yield ("control", control.label), run.trained(subject.key)[column], own[view, measure]
