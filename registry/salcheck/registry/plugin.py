"""Turns a name, a dict or an object into a plugin that is ready to call."""

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import PlainValidator, ValidationInfo

from salcheck.contracts import Traits, traits_of
from salcheck.digest import digest
from salcheck.errors import SalcheckError, describe, located
from salcheck.importing import import_object
from salcheck.privacy import public
from salcheck.registry.discovery import Registry, package_of
from salcheck.registry.options import description, validated_options
from salcheck.sources import code_of, source_hash

# Each level multiplies the passes: three of SmoothGrad are 15,625 for one map.
MOST_NESTING = 3


@dataclass(eq=False)
class Plugin:
    kind: str
    name: str
    label: str
    target: Any
    options: dict[str, Any]
    traits: Traits
    where: str = ""
    package: str = ""
    version: str = ""
    repeats: int | None = None

    @cached_property
    def bound(self) -> Any:
        """The function with its options filled in, or the class's instance."""
        if inspect.isclass(self.target):
            return self.target(**self.options)
        return partial(self.target, **self.options) if self.options else self.target

    @cached_property
    def identity(self) -> Hashable:
        """Equal for two plugins of one process that compute the same."""
        options = (v.identity if isinstance(v, Plugin) else v for v in self.options.values())
        return id(self.target), digest(*options, other=id)

    def fingerprint(self) -> str:
        """Changes with the plugin's name, version, source files and options."""
        options = {
            name: value.fingerprint() if isinstance(value, Plugin) else value
            for name, value in self.options.items()
        }
        named = self.kind, self.name, self.version, self.source_hash()
        return digest(named, self.target, options, other=code_of)

    def source_hash(self) -> str:
        return source_hash(self.target, installed=bool(self.package))

    def with_inner(self) -> Iterator[Plugin]:
        """This plugin, and the explainers that its options name."""
        yield self
        for value in self.options.values():
            if isinstance(value, Plugin):
                yield from value.with_inner()

    def record(self) -> dict[str, Any]:
        """The plugin as `run.json` describes it."""
        return {
            "name": self.name,
            "label": self.label,
            "description": description(self.target),
            "package": self.package,
            "version": self.version,
            "options": {name: plain(value) for name, value in self.options.items()},
        }


def plain(value: Any) -> Any:
    """An option's value in a form that JSON can hold."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if np.isfinite(value) else str(value)
        case Plugin():
            return {"name": value.name, **value.record()["options"]}
        case torch.Tensor() | np.ndarray():
            return f"array of shape {tuple(value.shape)}, hash {digest(value, other=str)[:8]}"
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
    return getattr(value, "__qualname__", None) or str(value)


@dataclass
class Resolver:
    """Resolves plugins for one suite, whose files lie at `base`."""

    base: Path = field(default_factory=Path)
    registry: Registry = field(default_factory=Registry)
    nesting: int = 0

    def one(self, kind: str, spec: Any, where: str = "") -> Plugin:
        if isinstance(spec, Plugin):
            return spec
        where = where or kind
        given = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
        own = {"name", "label", "repeats"} if kind == "randomization" else {"name", "label"}
        keys = {key.lower(): given.pop(key) for key in list(given) if str(key).lower() in own}
        with located(where):
            plugin = self._find(kind, keys.get("name"))
            plugin.label, plugin.repeats = keys.get("label", plugin.name), keys.get("repeats")
            if not isinstance(plugin.label, str) or not plugin.label.strip():
                raise SalcheckError(f"the label should be text, not {plugin.label!r}.")
            if plugin.repeats is not None and (
                not isinstance(plugin.repeats, int | np.integer) or plugin.repeats < 1
            ):
                raise SalcheckError(f"repeats should be 1 or more, not {plugin.repeats!r}.")
        plugin.where, plugin.repeats = where, plugin.repeats and int(plugin.repeats)
        plugin.options = validated_options(plugin.target, given, where, self)
        with located(where):
            try:
                ready = plugin.bound
                if callable(direction := plugin.traits.lower_is_better):
                    lower = bool(direction(dict(plugin.options)))
                    plugin.traits = replace(plugin.traits, lower_is_better=lower)
            except SalcheckError:
                raise
            except (Exception, SystemExit) as error:
                raise SalcheckError(f"setting it up failed: {describe(error)}") from error
            methods = {"metric": ("prepare", "compare"), "task": ("score",)}.get(kind, ())
            if not (callable(ready) or (methods and all(hasattr(ready, m) for m in methods))):
                raise SalcheckError(f"{plugin.target!r:.80} is not a name, dict or function.")
        return plugin

    def many(self, kind: str, specs: Any) -> list[Plugin]:
        """A list of plugins with distinct labels."""
        if isinstance(specs, str) or not isinstance(specs, Sequence):
            specs = [specs]
        plugins = [self.one(kind, spec, f"{kind}s[{index}]") for index, spec in enumerate(specs)]
        for label, count in Counter(plugin.label for plugin in plugins).items():
            if count > 1:
                _tell_apart([plugin for plugin in plugins if plugin.label == label == plugin.name])
        for label, count in Counter(plugin.label for plugin in plugins).items():
            if count > 1:
                raise SalcheckError(
                    f"{kind}s: {label!r} is listed {count} times. Remove one, or give each its"
                    " own label."
                )
        return plugins

    def _find(self, kind: str, target: Any) -> Plugin:
        package = version = ""
        if target is None:
            raise SalcheckError("the name is missing.")
        if not isinstance(target, str):
            inner = target.func if isinstance(target, partial) else target
            name = getattr(inner, "__name__", type(inner).__name__)
        elif ":" in target:
            name, target = target.rpartition(":")[2], import_object(target, self.base)
        else:
            explainers, controls = map(self.registry.entry_points, ("explainer", "control"))
            if kind == "explainer" and target not in explainers and target.lower() in controls:
                kind = "control"
            target, entry_point = self.registry.load(kind, target)
            name, (package, version) = entry_point.name, package_of(entry_point)
        traits = traits_of(target)
        return Plugin(kind, name, name, target, {}, traits, package=package, version=version)


def _tell_apart(plugins: list[Plugin]) -> None:
    """Append to each label the options in which the plugins differ."""
    options = [public(plugin.record()["options"]) for plugin in plugins]
    for number, (plugin, own) in enumerate(zip(plugins, options, strict=True), 1):
        shown = [f"{k}={v}" for k, v in own.items() if any(o.get(k) != v for o in options)]
        if shown:
            plugin.label += f"({', '.join(shown)})"
        if any(
            p.label == plugin.label and p.identity != plugin.identity for p in plugins[: number - 1]
        ):
            plugin.label += f" {number}"


def _inner_explainer(spec: Any, info: ValidationInfo) -> Plugin:
    resolver: Resolver = info.context or Resolver()
    if resolver.nesting == MOST_NESTING:
        raise ValueError(
            f"explainers are nested more than {MOST_NESTING} deep, which is the limit: each level"
            " multiplies the work. Remove a level."
        )
    try:
        return replace(resolver, nesting=resolver.nesting + 1).one("explainer", spec)
    except SalcheckError as error:
        raise ValueError(str(error).removeprefix("explainer").lstrip(".: ")) from error


def _number_or_array(value: Any, info: ValidationInfo) -> float | torch.Tensor:
    if isinstance(value, int | float | np.number):
        return value.item() if isinstance(value, np.number) else value
    try:
        if isinstance(value, str | Path):
            value = np.load((info.context or Resolver()).base / value, allow_pickle=False)
        if isinstance(value, list | tuple):
            value = torch.stack([torch.as_tensor(item) for item in value])
        array = torch.as_tensor(value).detach().cpu().clone()
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"should be a number, an array, a list of samples of one shape or a .npy file: {error}"
        ) from error
    if not array.isfinite().all():
        raise ValueError("holds NaN or infinity.")
    return array


InnerExplainer = Annotated[Any, PlainValidator(_inner_explainer)]
"""The type of an option that names another explainer, to be run with `batch.explain`."""

NumberOrArray = Annotated[float | torch.Tensor, PlainValidator(_number_or_array)]
"""The type of an option that takes a number, an array, a list of samples or a `.npy` file."""
