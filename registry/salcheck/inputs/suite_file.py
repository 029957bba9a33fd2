"""Suite files: their keys, and the suite that they describe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, PositiveInt

from salcheck.data.arrays import RowReader
from salcheck.data.dataset import Data, Names
from salcheck.errors import SalcheckError, located, suggest
from salcheck.experiment import DEFAULT_PLUGINS, Experiment, build_experiment
from salcheck.importing import import_object
from salcheck.inputs.arrays import Array
from salcheck.inputs.data import DataTable, LoadedData, load_data
from salcheck.inputs.data_table import Group, LabelNames
from salcheck.inputs.maps import map_reader, open_maps
from salcheck.inputs.models import LoadedModel, ModelTable, load_model
from salcheck.inputs.paths import expanded, reading
from salcheck.inputs.plan_tables import Ablation, Plan
from salcheck.inputs.toml import read_toml
from salcheck.recipe import Recipe, Training
from salcheck.registry.discovery import Registry
from salcheck.schema import listed, validate
from salcheck.seeding import seeded
from salcheck.settings import Settings

_SOURCE_KEYS = ("inputs", "factory", "arguments", "labels", "metadata", "extra_inputs", "group")


class TrainingTable(Recipe):
    """The [training] table. What it does not say about the data is as in [data]."""

    split: str | None = None
    limit: PositiveInt | None = None
    inputs: str | None = None
    factory: str | None = None
    arguments: dict[str, Any] | None = None
    labels: LabelNames | None = None
    metadata: str | None = None
    extra_inputs: dict[str, str] | None = None
    group: Group = None
    fit: str | None = None
    checkpoints: Annotated[list[str], BeforeValidator(listed)] = []


class Keys(Settings):
    """The top level of a suite file."""

    model: ModelTable
    data: DataTable
    training: TrainingTable | None = None
    targets: Literal["labels", "predicted"] | int | list[int] | None = None
    task: Any = None
    explainers: Any = None
    randomizations: Any = None
    metrics: Any = None
    controls: Any = None
    measures: Any = None
    maps: dict[str, str] = {}
    plan: Plan | None = None
    ablation: Ablation | None = None
    out: str | None = None
    overwrite: bool = False
    progress: bool = True


@dataclass
class SuiteFile:
    path: Path
    keys: Keys
    out: Path | None

    @classmethod
    def find(cls, path_or_name: str | Path, out: Any = None, **changes: Any) -> SuiteFile:
        """Read a file or a ready suite. `changes` that are not None replace its keys."""
        path = _locate(path_or_name)
        changes = {key: value for key, value in changes.items() if value is not None}
        written = {k: v for k, v in read_toml(path).items() if k.lower() not in changes}
        with located(path.name):
            keys = validate(Keys, written | changes)
        own = None if keys.out is None else path.parent / expanded(keys.out)
        return cls(path, keys, own if out is None else expanded(out))

    @property
    def base(self) -> Path:
        return self.path.parent

    @property
    def is_ready(self) -> bool:
        """Whether the file came with an installed package."""
        for name in Registry().entry_points("suite"):
            with suppress(Exception):  # A stranger's broken suite is not this file.
                if _ready_path(name).samefile(self.path):
                    return True
        return False

    @cached_property
    def model(self) -> LoadedModel:
        with seeded(self.keys.seed, "model"):
            return load_model(self.keys.model, self.base, _task_name(self.keys.task))

    @property
    def task(self) -> Any:
        """As written, or else as the model's configuration settles it."""
        return self.keys.task or self.model.task

    def load(self, table: DataTable, features_of: DataTable | None = None) -> LoadedData:
        model, task = self.model, _task_name(self.task)
        with seeded(self.keys.seed, "data"):
            return load_data(
                table, self.base, model, self.keys.seed, features_of, task, self.keys.explained
            )

    def refuse_ablation(self) -> None:
        if self.keys.ablation:
            name = self.path.stem if self.is_ready else self.path
            raise SalcheckError(
                f"it has an [ablation], whose arms must be trained. Run: salcheck ablate {name}"
            )

    def suite(self, complete: bool | None = None) -> Experiment:
        """With `complete`, true or false, it is a ranking."""
        self.refuse_ablation()
        keys = self.keys
        data = data_of(loaded := self.load(keys.data))
        maps = {k: _of_chosen(v, k, loaded) for k, v in open_maps(keys.maps, self.base).items()}
        if keys.targets == "labels" and data.labels is None:
            raise SalcheckError('targets = "labels", but [data] has no labels.')
        targets: Any = "labels" if keys.targets is None else keys.targets
        if isinstance(keys.targets, str):
            targets = data.labels if keys.targets == "labels" else None
        given = {name: getattr(keys, name) for name in (*Settings.model_fields, *DEFAULT_PLUGINS)}
        if complete is not None:
            is_set = "repeats" in keys.model_fields_set
            given |= {"complete": complete, "repeats": keys.repeats if is_set else "auto"}
        shown = {"model", "data", "training", "targets"}
        return replace(
            build_experiment(
                self.model.model, data, targets, None, self.base, task=self.task, maps=maps, **given
            ),
            training=self.training if keys.training or keys.data.split else None,
            name=self.path.stem,
            sources=keys.model_dump(mode="json", include=shown, exclude_defaults=True),
        )

    def training(self) -> Training:
        """Read only if a randomization or a plan asks for it."""
        table = self.keys.training or TrainingTable()
        checkpoints = [self.base / name for name in table.checkpoints]
        own = table.model_dump(include={*_SOURCE_KEYS, "split", "limit"}, exclude_none=True)
        if checkpoints and not own:
            return Training(checkpoints=checkpoints)
        inherited = self.keys.data.model_dump(
            exclude_unset=True, exclude={"limit", "masks", "valid"}
        )
        if table.inputs or table.factory:
            inherited = {k: v for k, v in inherited.items() if k not in (*_SOURCE_KEYS, "split")}
        elif self.keys.data.split:
            inherited["split"] = "train"
        # No interval is taken over training samples, so they need no `group`.
        keys = {"group": False} | inherited | own
        elsewhere = table.inputs or table.factory or table.arguments is not None
        with located("training"):
            loaded = self.load(validate(DataTable, keys), self.keys.data if elsewhere else None)
        with located("training.fit"):
            fit = import_object(table.fit, self.base) if table.fit else None
        return Training(
            loaded.inputs, loaded.labels, loaded.groups, fit,
            extra_inputs=loaded.extra_inputs,
            checkpoints=checkpoints,
            **table.model_dump(include=set(Recipe.model_fields)),
        )  # fmt: skip


def _task_name(task: Any) -> str | None:
    if isinstance(task, Mapping):
        task = next((value for key, value in task.items() if str(key).lower() == "name"), "")
    return None if task is None else str(task).lower()


def _of_chosen(maps: Array, label: str, data: LoadedData) -> RowReader:
    """A file that had only the maps for `limit` could not say which samples those are."""
    assert data.pool is not None
    if len(maps) not in (data.total, len(data.pool)):
        split = f", or for the {len(data.pool)} of the split" * (len(data.pool) < data.total)
        raise SalcheckError(
            f"maps.{label}: it holds {len(maps)} maps. Give one for each of the {data.total}"
            f" samples of [data]{split}, in their order."
        )
    rows = data.ids if len(maps) == data.total else np.searchsorted(data.pool, data.ids)
    return map_reader(maps, f"maps.{label}", rows)


def data_of(loaded: LoadedData) -> Data:
    data = loaded.read(
        loaded.inputs, loaded.labels, loaded.groups, loaded.masks, loaded.extra_inputs, loaded.valid
    )
    data.names = Names(loaded.ids, loaded.names, loaded.class_names, loaded.feature_names)
    return data


def _locate(path_or_name: str | Path) -> Path:
    path, ready = expanded(path_or_name), Registry().entry_points("suite")
    with reading(path):
        if path.is_file():
            return path.absolute()
    if str(path_or_name).lower() in map(str.lower, ready):
        return _ready_path(str(path_or_name))
    files = [str(file) for file in path.parent.glob("*.toml")]
    raise SalcheckError(
        f"there is no suite file or ready suite {str(path_or_name)!r}."
        f" {suggest(path_or_name, [*ready, *files])}"
    )


def _ready_path(name: str) -> Path:
    found = Registry().load("suite", name)[0]
    return Path(str(found() if callable(found) else found))
