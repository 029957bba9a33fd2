"""Tells whether saved work still holds, by computing a few values again.

Every run with a folder does the same small tasks on the same few rows, and saves what they gave.
They make a batch of their own, so its random draws do not depend on the run's batch size.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salcheck.contracts import Traits
from salcheck.digest import digest
from salcheck.engine.job import CHANCE, ITSELF, LOGITS, Comparison, Job, Unit
from salcheck.engine.setup import Setup
from salcheck.engine.stages import PlannedStage
from salcheck.engine.worker import Worker
from salcheck.registry.plugin import Plugin

ROWS = 2
# Another device or batch size rounds differently, and that can flip a ReLU.
TOLERANCE, TOLERANCE_ELSEWHERE = 1e-5, 2e-3

Name = tuple[str, ...]
"""A task, then a column."""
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


class Recheck:
    """`saved` is the `record()` of the run before, and `changed` the keys that differ from it."""

    def __init__(self, job: Job, trials: list[PlannedStage], setup: Setup, saved: Any) -> None:
        self._now, self._unchecked = _findings(job, trials, setup)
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
            self.changed = {s for s, *_, score in differing if s == LOGITS or score in _SKETCHES}
            # A metric or measure is to blame only where the maps are as they were.
            self.changed |= {score for s, *_, score in differing if s not in self.changed}

    def is_stale(self, key: str) -> bool:
        if not self._trusted or LOGITS in self.changed:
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
    job: Job, trials: list[PlannedStage], setup: Setup
) -> tuple[dict[Name, Finding], set[str]]:
    """The values, and the keys of which they show nothing: those failed, or gave blank maps."""
    small = replace(job, measures=job.measures | _SKETCHES, pictured=[], chance_draws=1)
    worker, tasks, count = Worker(small, setup.maker), _tasks(job, trials), len(setup.samples)
    values: dict[Name, list[float]] = {}
    failed: set[str] = set()
    for start in sorted({0, max(0, count - ROWS)}):
        for record in worker.run(Unit(setup.rows(start, start + ROWS), tasks)):
            failed |= record.problems.keys()
            for task, columns in record.values.items():
                for column, found in columns.items():
                    values.setdefault((*task, *column), []).extend(found.tolist())
    seen = {name[0] for name, v in values.items() if name[-1] in _SKETCHES and np.isfinite(v).any()}
    network = setup.network
    # Explainers share passes, so their company bears on the rounding too.
    how = digest(network.rows, torch.get_num_threads(), sorted(job.explainers), job.shares_layers)
    how = how[:8] if network.device.type == "cpu" else ""
    blank = {*job.explainers, *job.controls} - seen
    return {name: (how, found) for name, found in values.items()}, failed | blank


def _tasks(job: Job, trials: list[PlannedStage]) -> list[Comparison]:
    """Each plugin on the trained model, and on each randomization's last variant of each kind."""
    tasks = [Comparison(subject, "trained", ITSELF) for subject in (*job.explainers, *job.controls)]
    tasks += [Comparison(subject, "trained", CHANCE) for subject in job.explainers]
    tasks.append(Comparison(LOGITS, "trained", "trained"))
    kinds = {
        (trial.randomization, first.statistics, bool(first.tensors), bool(first.retarget)): first
        for trial in trials
        for first in trial.variants[:1]
    }
    for variant in {variant.key: variant for variant in kinds.values()}.values():
        subjects = [*job.explainers, *[LOGITS] * bool(variant.tensors)]
        tasks += [Comparison(subject, variant.reference, variant.key) for subject in subjects]
    return tasks


def _agree(then: Finding, now: Finding) -> bool:
    tolerance = TOLERANCE if then[0] == now[0] != "" else TOLERANCE_ELSEWHERE
    return len(then[1]) == len(now[1]) and np.allclose(
        then[1], now[1], rtol=tolerance, atol=tolerance, equal_nan=True
    )
