"""The checks of a task."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from salcheck.engine.setup import Setup
from salcheck.errors import NotApplicable, SalcheckError
from salcheck.kit.calls import blamed, sent
from salcheck.kit.cases import SAMPLES, Case
from salcheck.kit.faults import Fault
from salcheck.model.copies import TRAINED
from salcheck.registry.plugin import Plugin


def check_task(plugin: Plugin, case: Case, notes: set[str]) -> Iterator[Fault]:
    """A task that does not fit a model's output declines that case."""
    bare = case.experiment(batch_size=1)
    try:
        alone = Setup(replace(bare, task=plugin))
    except SalcheckError as error:
        raise NotApplicable(str(error)) from error
    try:
        with blamed("error", plugin):
            faults = list(_faults(alone))
        sent(alone.runner.task, plugin)
        yield from faults
    except Fault as fault:
        yield fault


def _faults(setup: Setup) -> Iterator[Fault]:
    runner, task = setup.runner, setup.runner.task
    singles = [setup.samples(row, row + 1) for row in range(SAMPLES)]
    apart = torch.cat([runner.predict(TRAINED, sample).explained for sample in singles])
    runner.anatomy.rows.most = SAMPLES
    samples = setup.samples(0, SAMPLES)
    found = runner.differentiate(TRAINED, samples, True, ())
    together, choices = found.scores
    if not together.isfinite().all():
        yield Fault("finite", "its score is NaN or infinite")
    elif together.shape != apart.shape or not together.allclose(apart, 1e-3, 1e-5):
        yield Fault("batch", "a sample's score changes with the others in its batch")
    if found.gradient is None or not found.gradient.any():
        yield Fault("score", "its score has no gradient at the input")
    if task.has("scores") and not runner.head.is_mirrored:
        named = choices.gather(1, task.numbers(samples)[:, None])[:, 0]
        if not named.allclose(together, 1e-3, 1e-5):
            yield Fault("score", "its score is not its target's column of `scores`")
    if samples.region is not None and samples.region.shape != (SAMPLES, *setup.map_shape):
        yield Fault("shape", f"its region has the shape {tuple(samples.region.shape)}")
