"""Describes the installed plugins."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from os import PathLike
from typing import Any

from salcheck.contracts import KINDS, Traits, traits_of
from salcheck.errors import SalcheckError, describe, suggest
from salcheck.registry.discovery import Registry, package_of
from salcheck.registry.options import description, parameters


def checked_kind(kind: str) -> str:
    if (singular := str(kind).lower().removesuffix("s")) not in KINDS:
        raise SalcheckError(f"there is no kind of plugin {kind!r}. {suggest(kind, KINDS)}")
    return singular


def catalogue(kind: str) -> list[dict[str, Any]]:
    """An entry for each entry point. One that cannot be used carries the cause as `error`."""
    registry, entries = Registry(), []
    for name, claims in sorted(registry.entry_points(kind).items()):
        try:
            with redirect_stdout(sys.stderr):  # What a plugin prints on import is not the list.
                about = _about(registry.load(kind, name)[0])
        except Exception as error:
            about = {"description": "", "options": [], "declares": {}, "error": describe(error)}
        for package, version in map(package_of, claims):
            entries.append(
                {"kind": kind, "name": name, "package": package, "version": version} | about
            )
    return entries


def _about(target: Any) -> dict[str, Any]:
    from salcheck.registry.plugin import plain  # It imports torch, which `new` does without.

    options = [
        {"name": key, "required": p.default is p.empty}
        | {"default": None if p.default is p.empty else plain(p.default)}
        for key, p in parameters(target).items()
    ]
    traits, usual = asdict(traits_of(target)), asdict(Traits())
    return {
        "description": "" if isinstance(target, str | PathLike) else description(target),
        "options": options,
        "declares": {
            key: "by its options" if callable(value) else value
            for key, value in traits.items()
            if value != usual[key]
        },
        "error": None,
    }
