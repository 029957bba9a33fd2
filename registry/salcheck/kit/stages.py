"""The checks of a randomization. Its stages are made as in a run, but nothing is trained."""

from collections.abc import Iterator

import torch
from torch import Tensor

from salcheck.digest import digest
from salcheck.engine.stages import PlannedStage, StagePlanner
from salcheck.kit.calls import blamed, sent
from salcheck.kit.cases import Case
from salcheck.kit.faults import Fault
from salcheck.model.redraw import is_statistic
from salcheck.recipe import Training
from salcheck.registry.plugin import Plugin
from salcheck.seeding import seeded
from salcheck.training.retraining import Retrainer


def check_stages(plugin: Plugin, case: Case, notes: set[str]) -> Iterator[Fault]:
    try:
        with blamed("stages", plugin):
            first, second = _outcomes(plugin, case, 0), _outcomes(plugin, case, 1)
    except Fault as fault:
        yield fault
        return
    if digest(list(first.values())) != digest(list(second.values())):
        yield Fault("seed", "two runs with the same seed gave different stages")
    runner, targets = case.setup.runner, case.setup.runner.task.numbers(case.samples)
    before = {**runner.trained, "targets": targets, "labels": targets}
    for planned, (name, made) in first.items():
        if planned.judged and all(
            torch.equal(values, before[key]) or is_statistic(key) for key, values in made.items()
        ):
            yield Fault("effect", f"its stage {name!r} leaves everything as it was")
        if planned.tensors and not runner.predict(made, case.samples).choices.isfinite().all():
            yield Fault("finite", f"after its stage {name!r} the logits are NaN or infinite")
        try:
            sent([planned.stage.transform, planned.stage.retarget], plugin)
        except Fault as fault:
            yield fault


def _outcomes(
    plugin: Plugin, case: Case, ambient: int
) -> dict[PlannedStage, tuple[str, dict[str, Tensor]]]:
    """Each stage's name, with its weights, targets or labels. A run's seed overrides `ambient`."""
    setup, taught = case.new_setup(), list[Tensor]()
    maker, numbers = setup.maker, setup.runner.task.numbers
    training = Training(
        case.inputs, numbers(case.samples), fit=lambda m, x, labels, s: taught.append(labels)
    )

    def planner() -> StagePlanner:
        """A new one for each stage, as a planner remembers the labels that it has taught."""
        return StagePlanner(setup, lambda: Retrainer(maker, training, setup.data, 0))

    outcomes = {}
    with seeded("kit", ambient):
        for planned in planner().stages(plugin):
            taught.clear()
            (variant,) = planner().with_variants(planned, only=0).variants
            if planned.stage.retrain:
                made = {"labels": taught[0]}
            elif planned.stage.retarget:
                made = {"targets": numbers(maker.retargeted(variant, case.samples))}
            else:
                made = dict(maker.weights(variant))
            outcomes[planned] = planned.stage.name, made
    return outcomes
