"""A suite with everything checked that can be checked without running the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from salcheck.digest import digest
from salcheck.errors import SalcheckError, suggest
from salcheck.plugins.resolve import Plugin, Resolver
from salcheck.schema import validate
from salcheck.suite.samples import Indices, Samples, check_length, class_indices, group_codes
from salcheck.suite.settings import Settings
from salcheck.suite.training import Training

DEFAULT_PLUGINS = {
    "explainers": ("gradcam", "integrated_gradients", "gradient"),
    "randomizations": ("cascading",),
    "metrics": ("spearman", "ssim", "topk"),
    "controls": ("sobel", "gaussian"),
    "measures": (),
}
TABLE_CONTROLS = ("deviation",)


@dataclass
class Names:
    """What the user's files call things."""

    ids: Indices | None = None
    samples: list[str] | None = None
    classes: list[str] | None = None
    features: list[str] | None = None


@dataclass
class Data:
    inputs: Samples
    labels: Indices | None
    groups: Indices
    masks: Samples | None
    extras: dict[str, Samples]
    valid: Samples | None = None
    names: Names = field(default_factory=Names)

    @classmethod
    def of(
        cls,
        inputs: Any,
        labels: Any = None,
        groups: Any = None,
        masks: Any = None,
        extra_inputs: Any = None,
        valid: Any = None,
    ) -> "Data":
        samples = Samples(inputs)
        count = len(samples)

        def beside(source: Any, name: str) -> Samples:
            rows = Samples(source, name, floating=False)
            check_length(len(rows), count, name)
            return rows

        if extra_inputs is not None and not isinstance(extra_inputs, Mapping):
            raise SalcheckError("extra_inputs: expected a dict from keywords of forward to arrays.")
        return cls(
            samples,
            samples.labels if labels is None else class_indices(labels, count, "labels"),
            group_codes(groups, count),
            None if masks is None else beside(masks, "masks"),
            {k: beside(v, f"extra_inputs.{k}") for k, v in (extra_inputs or {}).items()},
            None if valid is None else beside(valid, "valid"),
        )

    def read(self, indices: Indices) -> tuple[Tensor, dict[str, Tensor]]:
        """Inputs and extra inputs."""
        return self.inputs.read(indices), {k: v.read(indices) for k, v in self.extras.items()}

    def hash(self) -> str:
        """Of what the model is given, and of the positions that count."""
        extras = {name: rows.hash for name, rows in self.extras.items()}
        return digest(self.inputs.hash, extras, *[self.valid.hash] if self.valid else [])


@dataclass
class Suite:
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


def build_suite(
    model: Any, data: Data, targets: Any, training: Any, base: Path = Path(), **given: Any
) -> Suite:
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
    return Suite(model, data, targets, settings, supply, **plugins)  # type: ignore[arg-type]


def checked_targets(targets: Any, data: Data, settings: Settings) -> Indices | None:
    """A class for each sample. A single number stands for all of them."""
    if targets is None:
        return None
    if settings.top_classes:
        raise SalcheckError("top_classes takes the place of targets: give only one of them.")
    if np.isscalar(targets) or getattr(targets, "ndim", None) == 0:
        targets = [targets.item() if hasattr(targets, "item") else targets] * len(data.inputs)
    return class_indices(targets, len(data.inputs), "targets")
