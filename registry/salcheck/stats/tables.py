"""The metrics' values as the tables of a result."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd

from salcheck.stats.cells import cell
from salcheck.stats.intervals import estimate
from salcheck.stats.scales import Change, Levels
from salcheck.stats.verdicts import Verdict, beside_magnitude
from salcheck.values import TRAINED, Comparison, Computed, Values

CELL = ["explainer", "view", "randomization", "stage", "metric"]
SUMMARY = [
    *CELL,
    *("mean", "median", "p05", "p95", "ci_low", "ci_high", "pairs", "undefined", "rerun"),
    *("resampled", "chance", "retained", "model_retained", "verdict", "reason", "control"),
    *("versus_control", "retained_low", "retained_high", "repeats", "undefined_repeats", "groups"),
]
AGREEMENT = [
    "explainer",
    "other",
    "kind",
    "view",
    "metric",
    "mean",
    "ci_low",
    "ci_high",
    "undefined",
]


def summary_and_pairs(run: Computed, threshold: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    found = list(cells(run, threshold))
    rows, blocks = [row for row, _ in found], [pairs for _, pairs in found]
    return pd.DataFrame(rows, columns=SUMMARY), by_sample(run, CELL, rows, blocks)


def cells(run: Computed, threshold: float) -> Iterator[tuple[dict[str, Any], Values]]:
    """Each row of the summary, with its pairs."""
    change_at = cache(partial(Change.of, run))
    for explainer in run.explainers:
        magnitudes: dict[Any, list[str | None]] = {}
        for view, stage, metric in product(explainer.views, run.stages_of(explainer), run.metrics):
            subject, column, change = explainer.key, (view, metric.key), change_at(stage)
            pairs = run.repeats(subject, stage, column)
            if not change.mostly_blind:
                pairs[change.blind] = math.nan
            controls = (run.baseline(subject, stage, each.key)[column] for each in run.controls)
            levels, control = Levels.of(run, subject, stage, view, metric), next(controls, None)
            found = cell(pairs, run.groups, levels, control, change, threshold, stage.is_auto)
            if view == "magnitude":
                magnitudes.setdefault(stage, []).append(found["verdict"])
            elif not stage.only_flips_sign:
                own = Verdict(found["verdict"], found["reason"])
                found |= beside_magnitude(own, magnitudes[stage])._asdict()
            if view in run.views and not (stage.only_flips_sign and view == "magnitude"):
                names = explainer.label, view, stage.randomization, stage.name, metric.label
                yield dict(zip(CELL, names, strict=True)) | found, pairs


def agreement(run: Computed) -> pd.DataFrame:
    rows, subjects = [], [*run.explainers, *run.imported]
    for own, other in (*permutations(subjects, 2), *product(subjects, run.controls)):
        kind = "control" if other in run.controls else "explainer"
        first, second = (own.key, other.key) if kind == "control" else sorted((own.key, other.key))
        is_compared = Comparison(first, TRAINED, second) in run.values
        for view, metric in product(run.shown_views(own), run.metrics) if is_compared else ():
            if kind == "control" or view in run.shown_views(other):
                values = run.trained(first, second)[view, metric.key]
                names = own.label, other.label, kind, view, metric.label
                rows.append((*names, *figures(run, values)))
    return pd.DataFrame(rows, columns=AGREEMENT)


def figures(run: Computed, values: Values) -> tuple[float, ...]:
    """The mean, its interval, and how many values are undefined."""
    found = estimate(values, run.groups)
    return found.mean, found.low, found.high, int(np.isnan(values).sum())


def by_sample(
    run: Computed, names: list[str], rows: list[dict[str, Any]], blocks: list[Values]
) -> pd.DataFrame:
    """A row for each value. Each block `[repeats, samples]` has its row of `names`."""
    sizes, columns = [block.size for block in blocks], dict[str, Any]()
    for name in names:
        known = {label: code for code, label in enumerate(dict.fromkeys(r[name] for r in rows))}
        codes = np.array([known[row[name]] for row in rows], np.int16).repeat(sizes)
        columns[name] = pd.Categorical.from_codes(codes, list(known))
    repeats = np.array([repeat for block in blocks for repeat in range(len(block))], np.int32)
    columns["repeat"] = repeats.repeat(len(run.ids))
    columns["sample"] = np.tile(run.ids, len(repeats))
    columns["target"] = np.tile(run.targets.astype(np.int32), len(repeats))
    columns["value"] = np.concatenate([np.empty(0), *(block.ravel() for block in blocks)])
    return pd.DataFrame(columns, copy=False)
