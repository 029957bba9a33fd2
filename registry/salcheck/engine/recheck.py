"""Tells whether saved work still holds, by computing a few values again.

Every run with a folder does the same few comparisons on the same rows, and saves what they gave.
They make a batch of their own, so its random draws do not depend on the run's batch size.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import salcheck
from salcheck.contracts import Traits
from salcheck.data.columns import Indices
from salcheck.digest import digest
from salcheck.engine.batch import Batch
from salcheck.engine.job import Job, Scope, Unit
from salcheck.engine.setup import Setup
from salcheck.engine.stages import PlannedStage
from salcheck.engine.worker import Worker
from salcheck.model.copies import TRAINED as TRAINED_WEIGHTS
from salcheck.model.copies import tensors_of
from salcheck.registry.plugin import Plugin
from salcheck.sources import code_of
from salcheck.values import (
    CHANCE,
    ITSELF,
    SCORES,
    TRAINED,
    Comparison,
)

ENDS, MOST_TARGETS = 2, 8
# An explainer that takes more for a map is tried on the first row alone.
FEW_PASSES = 24
# These settings choose values or sum them up, but change none.
_NOT_IN_VALUES = {"views", "layers", "repeats", "threshold", "require", "pictures"}
_NOT_IN_VALUES |= {"batch_size", "device", "keep_maps"}
# Another device or batch size rounds differently, and that can flip a ReLU.
TOLERANCE, TOLERANCE_ELSEWHERE = 1e-5, 2e-3

Name = tuple[str, ...]
"""A comparison, then a column."""
Finding = tuple[str, list[float]]
"""A hash of what decides the rounding (empty on a GPU, where it varies), and the values."""


def _pattern(maps: Tensor, batch: object) -> Tensor:
    flat = maps.flatten(1).cpu().double()
    direction = torch.from_numpy(np.random.default_rng(0).standard_normal(flat.shape[1]))
    return torch.nn.functional.normalize(flat, eps=1e-300) @ direction


def _size(maps: Tensor, batch: object) -> Tensor:
    return maps.flatten(1).cpu().double().square().sum(1).log()


def _measure(function: Callable[..., Tensor]) -> Plugin:
    return Plugin("measure", function.__name__, function.__name__, function, {}, Traits())


# They move with any change of a map, which ranks and top positions may not.
_SKETCHES = {"map pattern": _measure(_pattern), "map size": _measure(_size)}


def _fixed_map(batch: Batch) -> Tensor:
    return batch.inputs + batch.noise()


_FIXED_MAP = Plugin("explainer", "", "a fixed map", _fixed_map, {}, Traits(rows_cycle=True))


def context_of(setup: Setup) -> str:
    """The plain hash of what all values depend on. It is the first test of saved work."""
    experiment, model, data = setup.experiment, setup.runner.template, setup.data
    classes = [type(module) for module in model.modules()]
    return digest(
        salcheck.__version__, tensors_of(model), [each.__qualname__ for each in classes],
        list(dict.fromkeys(classes)), experiment.sources.get("model", {}).get("arguments"),
        data.hash(), data.masks and data.masks.hash, setup.runner.task.plugin.fingerprint(),
        setup.targets, experiment.settings.model_dump(exclude=_NOT_IN_VALUES), other=code_of,
    )[:16]  # fmt: skip


class Recheck:
    """`saved` is the `record()` of the run before, and `changed` the keys that differ from it."""

    def __init__(self, job: Job, stages: list[PlannedStage], setup: Setup, saved: Any) -> None:
        self._now, self._unchecked = _findings(job, stages, setup)
        self._then: dict[Name, Finding] = {}
        self.changed: set[str] = set()
        self._unchecked_before: set[str] = set()
        self._trusted = saved is not None
        if self._trusted:
            self._then = {tuple(name): finding for name, finding in saved["findings"]}
            self._unchecked_before = set(saved["unchecked"])
            differing = [
                name
                for name in self._now.keys() & self._then.keys()
                if not _agree(self._then[name], self._now[name])
            ]
            self.changed = {s for s, *_, score in differing if s == SCORES or score in _SKETCHES}
            # A metric or measure is to blame only where the maps are as they were.
            self.changed |= {score for s, *_, score in differing if s not in self.changed}

    def is_stale(self, key: str) -> bool:
        if not self._trusted or SCORES in self.changed:
            return True
        return key in self.changed or key in self._unchecked or key in self._unchecked_before

    def record(self) -> dict[str, Any]:
        """Earlier findings stay while they hold, so that small changes cannot add up unseen."""
        kept = {
            name: finding
            for name, finding in self._then.items()
            if not any(map(self.is_stale, (*name[:3], name[-1])))
        }
        return {
            "findings": sorted((self._now | kept).items()),
            "unchecked": sorted(self._unchecked),
        }


def _findings(
    job: Job, stages: list[PlannedStage], setup: Setup
) -> tuple[dict[Name, Finding], set[str]]:
    """The values, and the keys of which they show nothing: those failed, or gave blank maps."""
    values: dict[Name, list[float]] = {(SCORES, TRAINED, "all samples", SCORES): _all_scores(setup)}
    failed, batches = set[str](), _rows(setup.targets)

    def run(small: Job, comparisons: list[Comparison], batches: list[Indices]) -> None:
        worker, size = Worker(small, setup.maker), setup.chunk_rows
        for rows in (each[at : at + size] for each in batches for at in range(0, len(each), size)):
            for record in worker.run(Unit(setup.at_rows(rows), comparisons)):
                failed.update(record.problems)
                for comparison, columns in record.values.items():
                    for column, found in columns.items():
                        values.setdefault((*comparison, *column), []).extend(found.tolist())

    small = replace(job, pictured=[], chance_draws=1, scope=Scope())
    costly = {key for key, passes in job.passes.items() if passes > FEW_PASSES}
    work, sketching = _comparisons(job, stages), replace(small, measures=_SKETCHES)
    run(sketching, [each for each in work if each.subject not in costly], batches)
    if costly:
        run(sketching, [each for each in work if each.subject in costly], [batches[0][:1]])
    if job.measures or job.imported:  # A measure can be costly, so it gets just one map.
        work = [Comparison(_FIXED_MAP.label, TRAINED, each) for each in (ITSELF, CHANCE)]
        run(replace(small, explainers={_FIXED_MAP.label: _FIXED_MAP}), work, batches[:1])
    seen = {name[0] for name, v in values.items() if name[-1] in _SKETCHES and np.isfinite(v).any()}
    runner = setup.runner
    # Explainers share passes, so their company bears on the rounding too.
    how = digest(runner.rows, torch.get_num_threads(), sorted(job.explainers), job.shares_layers)
    how = how[:8] if runner.anatomy.device.type == "cpu" else ""
    blank = {*job.explainers, *job.controls} - seen
    return {name: (how, found) for name, found in values.items()}, failed | blank


def _rows(targets: Indices) -> list[Indices]:
    """Small batches: the first rows, the last ones, and a row of each target that those lack."""
    rows = np.arange(len(targets))
    batches = [rows[:ENDS], rows[ENDS:][-ENDS:]]
    firsts = np.unique(targets, return_index=True)[1]
    others = np.sort(firsts[~np.isin(targets[firsts], targets[np.concatenate(batches)])])
    return [*batches, others[:MOST_TARGETS]]


def _all_scores(setup: Setup) -> list[float]:
    """One pass of the trained model, which shows a change that touches any sample."""
    runner, found, count, size = setup.runner, [], len(setup.indices), setup.chunk_rows
    for rows in np.split(np.arange(count), range(size, count, size)):
        samples = setup.with_targets(rows)
        scores = runner.anatomy.rows.fitting(partial(runner.predict, TRAINED_WEIGHTS, samples))
        found += scores.explained.tolist()
    return found


def _comparisons(job: Job, stages: list[PlannedStage]) -> list[Comparison]:
    """Each plugin on the trained model, and on each randomization's last variant of each kind."""
    comparisons = [
        Comparison(subject, TRAINED, ITSELF) for subject in (*job.explainers, *job.controls)
    ]
    comparisons += [Comparison(subject, TRAINED, CHANCE) for subject in job.explainers]
    comparisons.append(Comparison(SCORES, TRAINED, TRAINED))
    kinds = {
        (stage.randomization, first.statistics, bool(first.tensors), bool(first.retarget)): first
        for stage in stages
        for first in stage.variants[:1]
    }
    for variant in {variant.key: variant for variant in kinds.values()}.values():
        subjects = [*job.explainers, SCORES]
        comparisons += [Comparison(subject, variant.reference, variant.key) for subject in subjects]
    return comparisons


def _agree(then: Finding, now: Finding) -> bool:
    tolerance = TOLERANCE if then[0] == now[0] != "" else TOLERANCE_ELSEWHERE
    return len(then[1]) == len(now[1]) and np.allclose(
        then[1], now[1], rtol=tolerance, atol=tolerance, equal_nan=True
    )
