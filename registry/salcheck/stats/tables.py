"""A finished study's values as the tables of a result."""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd

from salcheck.engine.job import CHANCE, ITSELF, LOGIT_COLUMNS, LOGITS, RERUN, RESAMPLED, Comparison
from salcheck.engine.maps import shrunk
from salcheck.engine.stages import PlannedStage
from salcheck.engine.study import Study
from salcheck.model.variants import BLIND
from salcheck.stats.cells import Change, Levels, Values, cell, model_change
from salcheck.stats.intervals import estimate, mean_of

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
MEASURES = [
    *("explainer", "kind", "view", "randomization", "stage", "measure", "mean", "ci_low"),
    *("ci_high", "undefined", "trained", "difference", "difference_low", "difference_high"),
]
PICTURES = ["kind", "explainer", "view", "randomization", "stage", "sample", "target", "image"]


class Tables:
    def __init__(self, study: Study) -> None:
        suite, setup = study.suite, study.setup
        self._study, self._values = study, study.store.values
        self._metrics = study.live(suite.metrics)
        self._explainers = study.live(suite.explainers) if self._metrics else {}
        self._controls = study.live(suite.controls) if self._explainers else {}
        self._measures = study.live(suite.measures)
        self._groups = setup.data.groups[setup.samples]
        ids = setup.data.names.ids
        self._ids = setup.samples if ids is None else np.asarray(ids)[setup.samples]

    def summary_and_pairs(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        rows, blocks = [], []
        changes = {trial: self._change(trial) for trial in self._study.trials if self._explainers}
        for plugin, subject in self._explainers.items():
            found: dict[tuple[str, PlannedStage], list[dict[str, Any]]] = {}
            for view, trial in product(self._study.job.views(subject), self._study.trials):
                for metric, score in self._metrics.items():
                    pairs = self._stacked(subject, trial, view, score)
                    if not changes[trial].mostly_blind:
                        pairs[changes[trial].blind] = math.nan
                    names = plugin.label, view, trial.randomization.label, trial.stage.name
                    row = dict(zip(CELL, (*names, metric.label), strict=True))
                    row |= self._cell(pairs, subject, trial, view, score, changes[trial])
                    found.setdefault((view, trial), []).append(row)
                    mirrored = self._study.only_flips_sign(trial)
                    if view == "signed" and not mirrored:
                        _mind_the_magnitude(row, found["magnitude", trial])
                    skipped = mirrored and view == "magnitude"
                    if view in self._study.suite.settings.views and not skipped:
                        rows.append(row)
                        blocks.append(pairs)
        summary = _frame(rows, SUMMARY)
        return summary, self._pairs(rows, blocks)

    def agreement(self) -> pd.DataFrame:
        rows = []
        others = [*permutations(self._explainers.items(), 2)]
        others += product(self._explainers.items(), self._controls.items())
        for (plugin, a), (other, b) in others:
            is_control = other in self._controls
            first, second = (a, b) if is_control else sorted((a, b))
            task = Comparison(first, "trained", second if a != b else ITSELF)
            for view, (metric, score) in product(self._views(a), self._metrics.items()):
                if is_control or view in self._views(b):
                    kind = "control" if is_control else "explainer"
                    figures = self._figures(self._values[task][view, score])
                    rows.append((plugin.label, other.label, kind, view, metric.label, *figures))
        return _frame(rows, AGREEMENT)

    def measures(self) -> pd.DataFrame:
        rows: list[tuple[Any, ...]] = []
        for plugin, subject in (self._explainers | self._controls).items():
            kind = "control" if plugin in self._controls else "explainer"
            for view, (measure, score) in product(self._views(subject), self._measures.items()):
                own = self._values[Comparison(subject, "trained", ITSELF)][view, score]
                names, unpaired = (plugin.label, kind, view), [math.nan] * 3
                rows.append(
                    (
                        *names,
                        "none",
                        "trained",
                        measure.label,
                        *self._figures(own),
                        mean_of(own),
                        *unpaired,
                    )
                )
                if kind == "explainer":
                    for where, before, after in self._contrasts(subject, view, score):
                        change = self._figures(after - before)[:3]
                        figures = *self._figures(after), mean_of(before), *change
                        rows.append((*names, *where, measure.label, *figures))
        return _frame(rows, MEASURES)

    def pictures(self) -> pd.DataFrame:
        study, setup, rows = self._study, self._study.setup, []
        for row in study.job.pictured:
            which = int(self._ids[row]), int(setup.targets[row])
            one, axis = setup.rows(row, row + 1), setup.network.channel_axis
            image = one.inputs.float() if axis is None else one.inputs.movedim(axis, 1)[0].float()
            if one.valid is not None:  # A padding value must not set the picture's scale.
                image = image.where(one.valid, image[one.valid.expand_as(image)].min())
            rows.append(("input", "", "", "", "", *which, shrunk(image).numpy()))
            for plugin, subject in (self._explainers | self._controls).items():
                shown = [("trained", "", "", Comparison(subject, "trained", ITSELF))]
                if plugin in self._controls:
                    shown = [("control", *shown[0][1:])]
                for trial in study.trials if plugin in self._explainers else ():
                    first, where = trial.variants[0], (trial.randomization.label, trial.stage.name)
                    if trial.twins:
                        shown.append(("twin", *where, Comparison(subject, first.reference, ITSELF)))
                    shown.append(
                        ("randomized", *where, Comparison(subject, first.reference, first.key))
                    )
                for view, (kind, randomization, stage, task) in product(
                    self._views(subject), shown
                ):
                    picture = study.store.pictures[task, view, row]
                    rows.append((kind, plugin.label, view, randomization, stage, *which, picture))
        return _frame(rows, PICTURES)

    def _views(self, subject: str) -> list[str]:
        views = self._study.job.views(subject)
        return [view for view in views if view in self._study.suite.settings.views] or views

    def _stacked(self, subject: str, trial: PlannedStage, view: str, score: str) -> Values:
        tasks = (Comparison(subject, variant.reference, variant.key) for variant in trial.variants)
        return np.stack([self._values[task][view, score] for task in tasks])

    def _cell(
        self,
        pairs: Values,
        subject: str,
        trial: PlannedStage,
        view: str,
        score: str,
        change: Change,
    ) -> dict[str, Any]:
        def baseline(against: str) -> Values:
            return self._values[Comparison(subject, trial.variants[0].reference, against)][
                view, score
            ]

        perfect, rerun, resampled = (mean_of(baseline(each)) for each in (ITSELF, RERUN, RESAMPLED))
        drawn = self._values[Comparison(subject, trial.variants[0].reference, CHANCE)]
        draws = np.stack([drawn[draw, score] for draw in self._study.job.draws_of(view)])
        distance = self._study.job.plugin(score).traits.distance
        control = next(map(baseline, self._controls.values()), None)
        levels = Levels(perfect, rerun, resampled, mean_of(draws), distance, draws)
        threshold = self._study.suite.settings.threshold
        found = cell(pairs, self._groups, levels, control, change, threshold)
        if not trial.judged:
            found |= {"verdict": None, "reason": "this shows repeatability, and gets no verdict"}
        return found

    def _change(self, trial: PlannedStage) -> Change:
        columns = {name: self._stacked(LOGITS, trial, LOGITS, name) for name in LOGIT_COLUMNS}
        return model_change(columns, bool(trial.tensors), trial.fitted, BLIND)

    def _contrasts(
        self, subject: str, view: str, score: str
    ) -> Iterator[tuple[tuple[str, str], Values, Values]]:
        """What a trained map's measure is set against: each stage, then each control."""
        for trial in self._study.trials:
            before = self._values[Comparison(subject, trial.variants[0].reference, ITSELF)][
                view, score
            ]
            where = trial.randomization.label, trial.stage.name
            yield where, before, self._stacked(subject, trial, view, score)
        before = self._values[Comparison(subject, "trained", ITSELF)][view, score]
        for control, key in self._controls.items():
            own = self._values[Comparison(key, "trained", ITSELF)]
            yield (
                ("control", control.label),
                before,
                own.get((view, score), own["magnitude", score]),
            )

    def _figures(self, values: Values) -> tuple[float, float, float, int]:
        found = estimate(values, self._groups)
        return found.mean, found.low, found.high, int(np.isnan(values).sum())

    def _pairs(self, rows: list[dict[str, Any]], blocks: list[Values]) -> pd.DataFrame:
        sizes, count = [block.size for block in blocks], len(self._ids)
        columns: dict[str, Any] = {}
        for name in CELL:
            known = {label: code for code, label in enumerate(dict.fromkeys(r[name] for r in rows))}
            codes = np.array([known[row[name]] for row in rows], np.int16).repeat(sizes)
            columns[name] = pd.Categorical.from_codes(codes, list(known))
        repeats = np.array([r for block in blocks for r in range(len(block))], np.int32)
        columns["repeat"] = repeats.repeat(count)
        columns["sample"] = np.tile(self._ids, len(repeats))
        columns["target"] = np.tile(self._study.setup.targets.astype(np.int32), len(repeats))
        columns["value"] = np.concatenate([np.empty(0), *(block.ravel() for block in blocks)])
        return pd.DataFrame(columns, copy=False)


def _mind_the_magnitude(signed: dict[str, Any], magnitudes: list[dict[str, Any]]) -> None:
    if signed["verdict"] == "sensitive" and all(m["verdict"] == "unchanged" for m in magnitudes):
        signed["verdict"] = "inconclusive"
        signed["reason"] = "only the sign moved: the magnitude is unchanged under every metric"


def _frame(rows: list[Any], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=columns)
