"""What a plan's trainers do, since a hash of their code misses the files and settings they read."""

from collections.abc import Callable
from functools import partial

from torch import nn

from salcheck.data.dataset import Data
from salcheck.engine.setup import Setup
from salcheck.experiment import Experiment
from salcheck.inputs.suite_file import SuiteFile
from salcheck.inputs.text_samples import reader_for
from salcheck.model.head import Head
from salcheck.recipe import Training
from salcheck.registry.plugin import Resolver
from salcheck.settings import Settings
from salcheck.training.trainer import Behaviour, behaves_alike, trial_training

Trainers = dict[str, Behaviour]
"""By the name of the model or arm that is trained."""


def repeatable_trial(
    fresh: Callable[[], nn.Module], head: Head, data: Data, training: Training
) -> Behaviour:
    """None for a trainer that ignores its seed: it would never agree with its own record."""
    first, second = (trial_training(fresh, head, data, training) for _ in range(2))
    return first if behaves_alike(first, second) else None


def plain_setup(file: SuiteFile, data: Data) -> Setup:
    """The suite's model on these samples, to be trained or scored but not explained."""
    given = {key: getattr(file.keys, key) for key in Settings.model_fields}
    given |= {"tuned": False, "task": file.task}
    return Setup(
        Experiment.without_plugins(file.model.model, data, None, Resolver(file.base), **given)
    )


def trainer_of_suite(file: SuiteFile) -> Trainers:
    """Only training samples are read."""
    if file.keys.training is None or (given := file.training()).inputs is None:
        return {}
    read = reader_for(file.model, file.keys.data)
    setup = plain_setup(file, read(given.inputs, given.labels, None, None, given.extra_inputs))
    start = setup.maker.draw(setup.maker.everything, "twins")
    fresh = partial(setup.runner.materialize, start)
    return {"model": repeatable_trial(fresh, setup.runner.head, setup.data, given)}


def changed_trainers(then: Trainers, now: Trainers, tolerance: float) -> list[str]:
    return [
        name
        for name in then
        if name in now
        if (then[name] or now[name]) and not behaves_alike(then[name], now[name], tolerance)
    ]
