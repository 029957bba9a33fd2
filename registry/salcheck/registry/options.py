"""A plugin's options are its keyword-only parameters."""

import inspect
import typing
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from pydantic import ConfigDict, RootModel

from salcheck.errors import SalcheckError, suggest
from salcheck.schema import validate
from salcheck.signatures import annotations_of, parameters_of


def parameters(target: Any) -> dict[str, inspect.Parameter]:
    """The options of a function, of a class's constructor, or of a callable object."""
    return {name: p for name, p in _signature(target).items() if p.kind is p.KEYWORD_ONLY}


def _signature(target: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return parameters_of(target)
    except TypeError, ValueError:  # Not callable, or written in C.
        return {}


def description(target: Any) -> str:
    target = target.func if isinstance(target, partial) else target
    return (inspect.getdoc(target) or "").partition("\n")[0]


def validated_options(
    target: Any, given: dict[str, Any], where: str, context: Any
) -> dict[str, Any]:
    """Every option's value, defaults included."""
    declared = parameters(target)
    if not declared and not given:
        return {}
    for name in (given.keys() - declared.keys()) & _signature(target).keys():
        raise SalcheckError(
            f"{where}: {name!r} is not an option, as it is not keyword-only. Put * before it."
        )
    lowered = {name.lower(): name for name in declared}
    given = {k if k in declared else lowered.get(str(k).lower(), k): v for k, v in given.items()}
    for name in given.keys() - declared.keys():
        raise SalcheckError(f"{where}: unknown option {name!r}. {suggest(name, declared)}")
    values = {}
    for name, parameter in declared.items():
        values[name] = given.get(name, parameter.default)
        if values[name] is parameter.empty:
            raise SalcheckError(f"{where}.{name}: this option is required.")
        # A default is the author's word, unless it names something that the host must look up.
        if name in given or isinstance(values[name], str | dict):
            hint = _hints(target).get(name, Any)
            checked: Any = validate(_table(hint), values[name], f"{where}.{name}", context)
            values[name] = checked.root
    return values


def _hints(target: Any) -> dict[str, Any]:
    if isinstance(target, partial):
        return _hints(target.func)
    if not inspect.isfunction(target) and not inspect.ismethod(target):
        target = target.__init__ if inspect.isclass(target) else target.__call__
    hints: dict[str, Any] = {}
    for name, annotation in annotations_of(target).items():
        try:
            holder = type("_", (), {"__annotations__": {name: annotation}})
            scope = inspect.unwrap(target).__globals__
            hints |= typing.get_type_hints(holder, scope, scope, include_extras=True)
        except NameError:  # Imported only for the type checker.
            continue
    return hints


@lru_cache(maxsize=128)
def _table(hint: Any) -> Any:
    config = ConfigDict(arbitrary_types_allowed=True)
    return type("Option", (RootModel,), {"__annotations__": {"root": hint}, "model_config": config})
