"""A suite with everything checked that can be checked without running the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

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
TABLE_CONTROLS = ("deviation",)


@dataclass
class Experiment:
    model: nn.Module
    data: Data
    targets: Indices | None
    settings: Settings
    training: Callable[[], Training] | None
    explainers: list[Plugin]
    randomizations: list[Plugin]
    metrics: list[Plugin]
    controls: list[Plugin]
    measures: list[Plugin]
    name: str = ""
    sources: dict[str, Any] = field(default_factory=dict)


def build_experiment(
    model: Any, data: Data, targets: Any, training: Any, base: Path = Path(), **given: Any
) -> Experiment:
    """Check the arguments of `run()`. Those in `given` are plugin lists and settings."""
    if training is not None and not isinstance(training, Training):
        raise SalcheckError(f"training: expected salcheck.Training, not {type(training).__name__}.")
    resolver = Resolver(base)
    plugins = {}
    defaults = DEFAULT_PLUGINS | (
        {"controls": TABLE_CONTROLS} if len(data.inputs.shape) < 2 else {}
    )
    for key, default in defaults.items():
        specs = given.pop(key, None)
        plugins[key] = resolver.many(key[:-1], default if specs is None else specs)
        if not plugins[key] and key not in ("controls", "measures"):
            raise SalcheckError(f"{key}: the list is empty. Name at least one.")
    settings = validate(Settings, given)
    targets = checked_targets(targets, data, settings)
    for index, requirement in enumerate(settings.require):
        for column, name in requirement.cells().items():
            labels = [plugin.label for plugin in plugins.get(f"{column}s", [])]
            known = list(settings.views) if column == "view" else labels
            if column != "stage" and name not in known:
                raise SalcheckError(
                    f"require[{index}].{column}: the suite has no {name!r}. {suggest(name, known)}"
                )
    supply = None if training is None else lambda: training
    return Experiment(model, data, targets, settings, supply, **plugins)  # type: ignore[arg-type]


def checked_targets(targets: Any, data: Data, settings: Settings) -> Indices | None:
    """A class for each sample. A single number stands for all of them."""
    if targets is None:
        return None
    if settings.top_classes:
        raise SalcheckError("top_classes takes the place of targets: give only one of them.")
    if np.isscalar(targets) or getattr(targets, "ndim", None) == 0:
        targets = [targets.item() if hasattr(targets, "item") else targets] * len(data.inputs)
    return class_indices(targets, len(data.inputs), "targets")
