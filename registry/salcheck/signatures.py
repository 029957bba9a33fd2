"""Reads other people's functions, whose annotations may name what only a type checker imports."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    return get_annotations(function, format=Format.FORWARDREF)
