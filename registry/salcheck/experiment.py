"""One description of a run, with everything checked that needs no pass through the model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import nn

from salcheck.criteria import criteria, installed_explainers
from salcheck.data.arrays import RowReader
from salcheck.data.columns import Indices, class_indices
from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError, suggest
from salcheck.recipe import Training
from salcheck.registry.plugin import Plugin, Resolver
from salcheck.schema import validate
from salcheck.settings import Settings

DEFAULT_PLUGINS = {
    "explainers": ("gradcam", "integrated_gradients", "gradient"),
    "randomizations": ("cascading",),
    "metrics": ("spearman", "ssim", "topk"),
    "controls": ("sobel", "gaussian"),
    "measures": (),
}

FOR_TEXT = {
    "explainers": ("integrated_gradients", "gradient", "input_x_gradient"),
    "metrics": ("spearman", "pearson", "topk"),
    "controls": ("embedding_norm", "position"),
}

Plugins = tuple[Plugin, ...]


@dataclass(frozen=True)
class Ranking:
    """The labels of the plugins that `rank` goes by. `fills` has a measure for each fill.

    The `optional` explainers were not named by the user, and are left out if they cost too much.
    """

    complete: bool
    optional: frozenset[str]
    cascading: str
    faithfulness: str
    instability: str
    localization: str | None
    fills: dict[str, str]


@dataclass(frozen=True)
class Experiment:
    """A `task` or `controls` of None is chosen once the model's output has been seen.

    `targets` of "labels" stands for the labels if they are classes to explain, else for None.
    `training` is called only if a randomization trains, since it reads the training data.
    `maps` were made elsewhere.
    """

    model: nn.Module
    data: Data
    targets: Indices | Literal["labels"] | None
    settings: Settings
    task: Plugin | None = None
    explainers: Plugins = ()
    randomizations: Plugins = ()
    metrics: Plugins = ()
    controls: Plugins | None = ()
    measures: Plugins = ()
    maps: dict[str, RowReader] = field(default_factory=dict)
    training: Callable[[], Training] | None = None
    name: str = ""
    sources: dict[str, Any] = field(default_factory=dict)
    resolver: Resolver = field(default_factory=Resolver)
    ranking: Ranking | None = None

    @classmethod
    def without_plugins(
        cls,
        model: Any,
        data: Data,
        targets: Any = None,
        resolver: Resolver | None = None,
        **given: Any,
    ) -> Experiment:
        """`given` are the settings and the task."""
        spec, resolver = given.pop("task", None), resolver or Resolver()
        task = None if spec is None else resolver.one("task", spec)
        settings = validate(Settings, given)
        if settings.words and not (data.text and data.text.truncated is not None):
            raise SalcheckError("words: merging tokens into words needs texts and their tokenizer.")
        return cls(
            model,
            data,
            _checked_targets(targets, data, settings),
            settings,
            task,
            resolver=resolver,
        )


def build_experiment(
    model: Any, data: Data, targets: Any, training: Any, base: Path = Path(), **given: Any
) -> Experiment:
    """Check the arguments of `run()`. Those in `given` are plugins and settings.

    With `complete`, true or false, it is a ranking.
    """
    if training is not None and not isinstance(training, Training):
        raise SalcheckError(f"training: expected salcheck.Training, not {type(training).__name__}.")
    resolver, plugins = Resolver(base), dict[str, Any](controls=None)
    complete, optional = given.pop("complete", None), []
    if complete is not None and given.get("explainers") is None:
        given["explainers"] = optional = installed_explainers(resolver, data)
    for key, default in (DEFAULT_PLUGINS | (FOR_TEXT if data.text else {})).items():
        if (specs := given.pop(key, None)) is not None or key != "controls":
            plugins[key] = tuple(resolver.many(key[:-1], default if specs is None else specs))
    maps = given.pop("maps", {})
    bare = Experiment.without_plugins(model, data, targets, resolver, **given)
    if complete is not None:
        added, chosen = criteria(plugins, data, resolver)
        ranking = Ranking(bool(complete), frozenset(each.label for each in optional), **chosen)
        bare, plugins = replace(bare, ranking=ranking), plugins | added
    plugins["randomizations"] *= bool(plugins["explainers"])
    _refuse_nothing_to_do(plugins, bool(maps), bare.settings)
    for index, requirement in enumerate(bare.settings.require):
        if requirement.is_of_ranking and complete is None:
            raise SalcheckError(f"require[{index}]: eligible and tier are for `salcheck rank`.")
        for column, name in requirement.cells().items():
            labels = [plugin.label for plugin in plugins.get(f"{column}s", [])]
            known = list(bare.settings.views) if column == "view" else labels
            if column != "stage" and name not in known:
                raise SalcheckError(
                    f"require[{index}].{column}: the suite has no {name!r}. {suggest(name, known)}"
                )
    reads = None if training is None else lambda: training
    return replace(bare, training=reads, maps=maps, **plugins)


def _refuse_nothing_to_do(plugins: dict[str, Any], has_maps: bool, settings: Settings) -> None:
    stands_alone = plugins["measures"] or settings.keep_maps != "none"
    for key, is_needed, instead in (
        ("explainers", not has_maps, ", or give `maps`"),
        ("randomizations", not (stands_alone or has_maps), ", or a measure"),
        ("metrics", plugins["randomizations"] or not stands_alone, ""),
    ):
        if is_needed and not plugins[key]:
            raise SalcheckError(f"{key}: the list is empty. Name at least one{instead}.")


def _checked_targets(targets: Any, data: Data, settings: Settings) -> Any:
    """A number for each sample. A single one stands for all of them."""
    if targets is None or (isinstance(targets, str) and targets == "labels"):
        return targets
    if settings.top_classes:
        raise SalcheckError("top_classes takes the place of targets: give only one of them.")
    if np.isscalar(targets) or getattr(targets, "ndim", None) == 0:
        targets = [targets.item() if hasattr(targets, "item") else targets] * len(data.inputs)
    return class_indices(targets, len(data.inputs), "targets")
