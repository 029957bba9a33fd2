"""The functions that users call."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.arrays import as_tensor
from salcheck.data.dataset import Data
from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.engine.attributions import checked_attributions, numbers, view_of
from salcheck.engine.batch import attributions
from salcheck.engine.caches import ChunkContext, PassCache
from salcheck.engine.imported import check_maps
from salcheck.engine.measuring import measured
from salcheck.engine.scoring import Maps, similarity
from salcheck.engine.setup import Setup
from salcheck.engine.stages import PlannedStage, StagePlanner
from salcheck.engine.valid import valid_parts
from salcheck.errors import SalcheckError, describe, located
from salcheck.experiment import DEFAULT_PLUGINS, Experiment, build_experiment
from salcheck.inputs.maps import map_reader, open_maps, open_one
from salcheck.inputs.suite_file import SuiteFile
from salcheck.inputs.texts import data_for
from salcheck.insulation import insulated
from salcheck.model.anatomy import channel_axis_of
from salcheck.model.copies import moved, unwrapped
from salcheck.model.variants import VariantMaker
from salcheck.pipeline import execute
from salcheck.recipe import Training
from salcheck.registry.plugin import Plugin, Resolver
from salcheck.results.result import Result
from salcheck.seeding import seeded
from salcheck.settings import Settings
from salcheck.training.retraining import Retrainer
from salcheck.values import Values

_DEFAULT = Settings()


def run(
    model: nn.Module,
    inputs: Any,
    targets: Any = None,
    explainers: Sequence[Any] | None = None,
    randomizations: Sequence[Any] = DEFAULT_PLUGINS["randomizations"],
    metrics: Sequence[Any] | None = None,
    controls: Sequence[Any] | None = None,
    measures: Sequence[Any] = DEFAULT_PLUGINS["measures"],
    views: Sequence[str] = _DEFAULT.views,
    layers: Sequence[str] | None = None,
    repeats: int | str = _DEFAULT.repeats,
    seed: int = _DEFAULT.seed,
    threshold: float = _DEFAULT.threshold,
    groups: Any = None,
    masks: Any = None,
    training: Training | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    *,
    overwrite: bool = False,
    labels: Any = None,
    valid: Any = None,
    extra_inputs: Mapping[str, Any] | None = None,
    maps: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Result:
    """Cross explainers, randomizations and metrics, and judge each cell.

    >>> result = salcheck.run(model, images, explainers=["gradcam", "integrated_gradients"])
    >>> result.matrix()

    Without `targets`, the trained model's predictions are explained. `maps` names arrays or files
    of maps that were made elsewhere. Further settings are `task`, `explained`, `top_classes`,
    `channel_axis`, `output`, `require`, `pictures`, `keep_maps`, `precision` and `tuned`; and for
    text, `tokenizer`, `max_tokens` and `words`.
    """
    with insulated():
        given = open_maps({} if maps is None else maps).items()
        settings["maps"] = {label: map_reader(each, f"maps.{label}") for label, each in given}
        data = _data(model, inputs, settings, labels, groups, masks, extra_inputs, valid)
        experiment = build_experiment(
            model, data, targets, training,
            explainers=explainers, randomizations=randomizations, metrics=metrics,
            controls=controls, measures=measures, views=views, layers=layers, repeats=repeats,
            seed=seed, threshold=threshold, batch_size=batch_size, device=device, **settings,
        )  # fmt: skip
    return execute(experiment, out, overwrite, executor, progress)


def rank(
    model: nn.Module, inputs: Any, *more: Any, complete: bool = False, **arguments: Any
) -> Result:
    """Find out which explainer to use on this model. It takes the arguments of `run`.

    >>> result = salcheck.rank(model, images)
    >>> result.recommended

    By default it tries every installed explainer that applies and is not too costly, and takes as
    many repeats as it needs. With `complete`, it tests even the rows that cannot win.
    """
    given = inspect.signature(run).bind(model, inputs, *more, **arguments).arguments
    given |= given.pop("settings", {})
    given.setdefault("repeats", "auto")
    return run(**given, complete=bool(complete))


def run_suite(
    path_or_name: str | Path,
    out: str | Path | None = None,
    *,
    overwrite: bool | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    rank: bool = False,
    complete: bool = False,
    **changes: Any,
) -> Result:
    """Run a suite file, or a ready suite by its name. `changes` replace its top-level keys.

    With `rank`, it ranks the suite's explainers as `salcheck.rank` does.
    """
    with insulated():
        file = SuiteFile.find(
            path_or_name, out=out, overwrite=overwrite, progress=progress, **changes
        )
        with located(file.path.name):
            if file.keys.plan or file.path.with_suffix(".lock.json").exists():
                if rank:
                    raise SalcheckError("it has a plan, which a ranking would not keep to.")
                from salcheck.plans.single import run_planned

                return run_planned(file, executor)
            return execute(
                file.suite(complete if rank else None),
                file.out,
                file.keys.overwrite,
                executor,
                file.keys.progress,
            )


def explain(
    explainer: Any,
    model: nn.Module,
    inputs: Any,
    targets: Any = None,
    seed: int = 0,
    *,
    masks: Any = None,
    valid: Any = None,
    extra_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Tensor:
    """An explainer's raw attributions: of the inputs' shape, or with one channel."""
    with insulated():
        plugin = Resolver().one("explainer", explainer)
        data = _data(model, inputs, settings, None, None, masks, extra_inputs, valid)
        settings = {"seed": seed, "tuned": False} | settings
        setup = Setup(Experiment.without_plugins(model, data, targets, **settings))

        def explained(samples: Samples, context: ChunkContext) -> Tensor:
            with _blamed(plugin):
                return attributions(plugin, samples, context, PassCache(seed))[0].cpu()

        found = setup.data.aligned(torch.cat(setup.by_chunk(explained)), setup.indices, back=True)
        return found.to(inputs.device if isinstance(inputs, Tensor) else "cpu")


def evaluate(
    measure: Any,
    maps: Any,
    model: nn.Module,
    inputs: Any,
    targets: Any = None,
    seed: int = 0,
    *,
    masks: Any = None,
    valid: Any = None,
    extra_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Tensor:
    """A measure's value for each map; NaN where one is constant or not finite.

    The maps are `[N, *positions]`. Attributions with channels are summed over them.
    """
    with insulated():
        plugin = Resolver().one("measure", measure)
        data = _data(model, inputs, settings, None, None, masks, extra_inputs, valid)
        given = map_reader(open_one(maps, "maps"), "maps")
        bare = Experiment.without_plugins(model, data, targets, seed=seed, **settings)
        setup = Setup(replace(bare, maps={"maps": given}))
        check_maps(given, setup)

        def evaluated(samples: Samples, context: ChunkContext) -> Values:
            axis = context.channel_axis
            found = checked_attributions(samples.maps["maps"], samples.inputs, axis)
            own = Maps(view_of(found, "signed", samples, axis), valid_parts(samples.valid))
            with _blamed(plugin):
                return measured(plugin, own, samples, context, seed)

        values = torch.from_numpy(np.concatenate(setup.by_chunk(evaluated)))
        return values.to(
            maps.device if isinstance(maps, Tensor) else "cpu", setup.runner.anatomy.dtype
        )


def control(control: Any, inputs: Any, seed: int = 0, channel_axis: int | None = None) -> Tensor:
    """A control's maps, shaped like attributions."""
    with insulated():
        plugin, data = Resolver().one("control", control), Data.of(inputs)
        samples = data.read(np.arange(len(data.inputs)))
        context = ChunkContext(Pool(data, seed), channel_axis_of(channel_axis, samples.inputs.ndim))
        with _blamed(plugin):
            return attributions(plugin, samples, context, PassCache(seed))[0]


def compare(metric: Any, a: Any, b: Any) -> Tensor:
    """A value for each pair of maps `[N, ...]`; NaN where one is constant or not finite."""
    with insulated(), torch.no_grad():
        plugin = Resolver().one("metric", metric)
        first, second = (x if isinstance(x, Tensor) else as_tensor(x) for x in (a, b))
        if first.shape != second.shape or first.ndim < 2 or not first.numel():
            raise SalcheckError(
                "the maps should have one shape (N, ...), with the samples first and none empty,"
                f" not {tuple(first.shape)} and {tuple(second.shape)}."
            )
        first, second = numbers(first, first.device), numbers(second, first.device)
        dtype = torch.promote_types(first.dtype, second.dtype)
        with _blamed(plugin), seeded(0, "metric"):
            values = similarity(plugin, Maps(first.to(dtype)), Maps(second.to(dtype)))
        return torch.from_numpy(values).to(first.device, dtype)


def randomize(
    randomization: Any,
    model: nn.Module,
    inputs: Any,
    seed: int = 0,
    repeat: int = 0,
    layers: Sequence[str] | None = None,
    *,
    training: Training | None = None,
    extra_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Stages:
    """(stage, model) pairs: the very models that `run` scores in that repeat."""
    with insulated():
        plugin = Resolver().one("randomization", randomization)
        data = _data(model, inputs, settings, None, None, None, extra_inputs)
        setup = Setup(Experiment.without_plugins(model, data, seed=seed, layers=layers, **settings))
        retrainer = (
            partial(Retrainer, setup.maker, training, setup.data, seed) if training else None
        )
        planner = StagePlanner(setup, retrainer)
        with _blamed(plugin):
            stages = [planner.with_variants(each, repeat) for each in planner.stages(plugin)]
        return Stages(setup.maker, stages, next(model.parameters()).device)


class Stages(Sequence[tuple[str, nn.Module]]):
    """Each model is made when it is asked for, so that a loop holds one at a time."""

    def __init__(self, maker: VariantMaker, stages: list[PlannedStage], device: Any) -> None:
        self._maker, self._stages, self._device = maker, stages, device

    def __len__(self) -> int:
        return len(self._stages)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        planned = self._stages[index]
        with insulated():
            model = self._maker.runner.materialize(self._maker.weights(planned.variants[0]))
            return planned.stage.name, moved(model, self._device).eval()


def _data(model: nn.Module, inputs: Any, settings: dict[str, Any], *beside: Any) -> Data:
    """It takes what concerns text out of the settings."""
    text = {key: settings.pop(key, None) for key in ("tokenizer", "max_tokens")}
    return data_for(
        unwrapped(model) if isinstance(model, nn.Module) else nn.Identity(), inputs, *beside, **text
    )


@contextmanager
def _blamed(plugin: Plugin) -> Iterator[None]:
    with located(plugin.label):
        try:
            yield
        except SalcheckError:
            raise
        except (Exception, SystemExit) as error:
            raise SalcheckError(describe(error)) from error
