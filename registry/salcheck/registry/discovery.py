"""Finds installed plugins through their entry points, and imports one only when it is asked for."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from typing import Any

from stevedore import DriverManager

from salcheck.contracts import KINDS
from salcheck.errors import SalcheckError, describe, suggest


class Registry:
    """The plugins that are installed at this moment."""

    def __init__(self) -> None:
        self._installed = _scan(tuple(_installation_stamps()))

    def entry_points(self, kind: str) -> dict[str, list[metadata.EntryPoint]]:
        """For each name, the packages that claim it."""
        return self._installed[kind]

    def load(self, kind: str, name: str) -> tuple[Any, metadata.EntryPoint]:
        known = self.entry_points(kind)
        claims = known.get(name) or known.get(name.lower())
        if not claims:
            others = [other for other in KINDS if name in self.entry_points(other)]
            hint = f"That is one of the {others[0]}s." if others else suggest(name, known)
            raise SalcheckError(f"there is no {kind} {name!r}. {hint}")
        if len(claims) > 1:
            packages = " and ".join(sorted(package_of(claim)[0] for claim in claims))
            raise SalcheckError(
                f"the {kind} {name!r} is claimed by {packages}. Uninstall one of them, or name"
                f" the one you mean by its path, such as {claims[0].value!r}."
            )
        try:
            return _Driver(claims[0]).driver, claims[0]
        except (Exception, SystemExit) as error:
            package = package_of(claims[0])[0]
            raise SalcheckError(
                f"the {kind} {name!r} of {package} is broken: {describe(error)}"
            ) from error


class _Driver(DriverManager[Any]):
    """Loads one given entry point: stevedore's own lists go stale and do not know the package."""

    def __init__(self, entry_point: metadata.EntryPoint) -> None:
        self._entry_point = entry_point
        super().__init__(entry_point.group, entry_point.name)

    def list_entry_points(self) -> list[metadata.EntryPoint]:
        return [self._entry_point]


def package_of(entry_point: metadata.EntryPoint) -> tuple[str, str]:
    """The name and version of the distribution that holds an entry point."""
    return _name_and_version(entry_point.dist)


@lru_cache(maxsize=64)
def _name_and_version(distribution: Any) -> tuple[str, str]:
    fields = distribution.metadata
    return fields["Name"], fields["Version"]


def _installation_stamps() -> Iterator[tuple[object, ...]]:
    """Changes whenever an entry point can have changed, at a fraction of the cost of a scan."""
    for folder in sys.path:
        yield (folder,)
        with suppress(OSError), os.scandir(folder or ".") as entries:
            for entry in entries:
                if entry.name.endswith("-info"):
                    with suppress(OSError):
                        status = os.stat(f"{entry.path}/entry_points.txt")  # noqa: PTH116
                        yield entry.name, status.st_ctime_ns, status.st_size


@lru_cache(maxsize=1)
def _scan(_stamps: object) -> dict[str, dict[str, list[metadata.EntryPoint]]]:
    everything = metadata.entry_points()
    found: dict[str, dict[str, list[metadata.EntryPoint]]] = {kind: {} for kind in KINDS}
    for kind in KINDS:
        for entry_point in everything.select(group=f"salcheck.{kind}s"):
            found[kind].setdefault(entry_point.name, []).append(entry_point)
    return found
