"""For locks of format 1: plugins' options and hashes of code, as the first release wrote them."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from salcheck.registry.options import parameters
from salcheck.registry.plugin import Plugin, plain
from salcheck.sources import file_of, files_hash, is_own

_CURVES = ("deletion", "insertion")
_OPTIONS = {
    "captum": "method layer arguments",
    "deeplift": "baseline",
    "expected_gradients": "samples background local_smoothing layer statistic",
    "integrated_gradients": "steps baseline multiply_by_inputs",
    "occlusion": "window stride baseline",
    "shap_gradient": "samples background local_smoothing",
    "gaussian": "width",
    "topk": "k fraction",
    "mask_iou": "fraction",
    **dict.fromkeys(("gradcam", "guided_gradcam"), "layer"),
    **dict.fromkeys(("smoothgrad", "vargrad"), "explainer samples noise"),
    **dict.fromkeys(("bottom_up", "cascading", "full", "independent"), "weights statistics"),
    **dict.fromkeys(_CURVES, "steps baseline"),
}


def options_of(plugin: Plugin, is_table: Callable[[], bool]) -> dict[str, Any]:
    """A built-in's later options count only if they are set, and a baseline is what it comes to."""
    built_in, options = plugin.package == "salcheck", dict[str, Any]()
    for name, parameter in parameters(plugin.target).items():
        value = plugin.options[name]
        if built_in and name not in _OPTIONS.get(plugin.name, "").split():
            if plain(value) == plain(parameter.default):
                continue
        elif built_in and name == "baseline" and value is None:
            value = "mean" if plugin.name in _CURVES and is_table() else 0.0
        elif isinstance(value, Plugin):
            value = {"name": value.name, **options_of(value, is_table)}
        options[name] = plain(value)
    return options


def label_of(plugin: Plugin) -> str:
    """Where one plugin is listed twice, its label shows the options that differ."""
    if plugin.package != "salcheck":
        return plugin.label
    return re.sub(r"(\bbaseline=|'baseline': )None", r"\g<1>0.0", plugin.label)


def code_hash(target: Any) -> str:
    """It covers the modules that the code's names reach."""
    modules: set[ModuleType | None] = set()
    seen, stack = {}, [target]
    while stack:
        if id(thing := stack.pop()) not in seen:
            seen[id(thing)] = thing
            named = thing if isinstance(thing, type | FunctionType) else type(thing)
            module = thing if isinstance(thing, ModuleType) else sys.modules.get(named.__module__)
            modules.update([module] * is_own(module))
            stack += _reached_from(thing, is_own(module))
    files = (Path(file) for module in modules if (file := file_of(module)))
    return files_hash(file for file in files if file.suffix == ".py")


def _reached_from(thing: Any, own: bool) -> Iterable[Any]:
    match thing:
        case list() | tuple() | set() | frozenset():
            return thing
        case Mapping():
            return (*thing, *thing.values())
        case partial():
            return thing.func, thing.args, thing.keywords
        case MethodType():
            return thing.__func__, thing.__self__
        case staticmethod() | classmethod():
            return [thing.__func__]
        case property() | cached_property():
            return [thing.fget if isinstance(thing, property) else thing.func]
        case FunctionType():
            used = [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
            found = [*used, thing.__defaults__, thing.__kwdefaults__] if own else []
            for cell in thing.__closure__ or ():
                with suppress(ValueError):  # Not assigned yet.
                    found.append(cell.cell_contents)
            return found
        case type() if own:
            members = vars(thing).items()
            kept = (v for k, v in members if inspect.isfunction(v) or not k.startswith("__"))
            return (*thing.__bases__, *kept)
        case ModuleType() if own:
            return [value for name, value in vars(thing).items() if not name.startswith("__")]
        case type() | ModuleType():
            return ()
    opened = own or isinstance(thing, nn.Module) or "__wrapped__" in getattr(thing, "__dict__", ())
    return (type(thing), getattr(thing, "__dict__", None)) if opened else ()


def _names_in(code: CodeType) -> Iterable[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
