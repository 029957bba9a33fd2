"""The checks of a randomization. Its stages are made as in a run, but nothing is trained."""

from collections.abc import Iterator

import torch
from torch import Tensor

from salcheck.digest import digest
from salcheck.engine.stages import PlannedStage, StagePlanner
from salcheck.kit.calls import blamed, sent
from salcheck.kit.cases import SAMPLES, Case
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
    network = case.setup.network
    before = {**network.trained, "targets": case.targets, "labels": case.targets}
    for trial, (name, made) in first.items():
        if trial.judged and all(
            torch.equal(values, before[key]) or is_statistic(key) for key, values in made.items()
        ):
            yield Fault("effect", f"its stage {name!r} leaves everything as it was")
        if trial.tensors and not network.predict(made, case.inputs, {}).isfinite().all():
            yield Fault("finite", f"after its stage {name!r} the logits are NaN or infinite")
        try:
            sent([trial.stage.transform, trial.stage.retarget], plugin)
        except Fault as fault:
            yield fault


def _outcomes(
    plugin: Plugin, case: Case, ambient: int
) -> dict[PlannedStage, tuple[str, dict[str, Tensor]]]:
    """Each stage's name, with its weights, targets or labels. A run's seed overrides `ambient`."""
    setup, taught = case.new_setup(), list[Tensor]()
    maker = setup.maker
    training = Training(
        case.inputs, case.targets, fit=lambda m, x, labels, s: taught.append(labels)
    )

    def planner() -> StagePlanner:
        """A new one for each stage, as a lineup remembers the labels that it has taught."""
        return StagePlanner(maker, lambda: Retrainer(maker, training, setup.data, 0), 1, 0)

    outcomes = {}
    with seeded("kit", ambient):
        for trial in planner().trials(plugin):
            taught.clear()
            planner().fill(trial, only=0)
            variant = trial.variants[0]
            if trial.stage.retrain:
                made = {"labels": taught[0]}
            elif trial.stage.retarget:
                made = {"targets": maker.targets(variant, case.targets, list(range(SAMPLES)))}
            else:
                made = dict(maker.weights(variant))
            outcomes[trial] = trial.stage.name, made
    return outcomes
