"""What travels to a worker, and how the worker carries it out.

A call names the parcels that it needs. A worker that lacks one says so, and the call is sent again
with it; so a worker needs no shared disk, and one that replaces a dead one catches up by itself.
"""

import importlib
import io
import os
import socket
import sys
import uuid
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle

from salcheck.contracts import KINDS
from salcheck.errors import SalcheckError
from salcheck.insulation import standard_modes
from salcheck.registry.discovery import Registry
from salcheck.seeding import GENERATORS
from salcheck.sources import file_of, is_own

MOST_RUNS_HELD = 2

_held: dict[str, dict[str, Any]] = {}
"""For each of the latest runs, the opened parcels by name."""


class WorkersFailed(SalcheckError):
    """Work did not reach the workers, or did not come back. No plugin is to blame."""


@dataclass(frozen=True, eq=False)
class Parcel:
    """Something pickled. One that has a `name` is opened once by a worker, which then holds it."""

    content: bytes
    name: str | None = None


@dataclass(frozen=True)
class Outcome:
    """What a call returned, unless the worker `lacks` something. And the warnings that it met.

    `value` is pickled here: a pool would pass each tensor as an open file of shared memory.
    """

    worker: str
    value: bytes = b""
    lacks: frozenset[str] | None = None
    warned: tuple[str, ...] = ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        # cloudpickle takes along each submodule that a function may mean, such as `torch.classes`
        # for `batch.classes`, but cannot pickle one that has a class of its own.
        if issubclass(type(thing), ModuleType) and type(thing) is not ModuleType:
            for name, module in list(sys.modules.items()):
                if module is thing:
                    return importlib.import_module, (name,)
        return super().reducer_override(thing)


def pack(thing: Any) -> bytes:
    """Pickle `thing`, with the code that it needs from modules that no plugin's package holds."""
    registry, content = Registry(), io.BytesIO()
    claims = (each for kind in KINDS for each in registry.entry_points(kind).values())
    packaged = {claim.module.partition(".")[0] for each in claims for claim in each}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if file_of(module) and module.__name__ == name and is_own(module)
        if name.partition(".")[0] not in packaged
        if name not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(content).dump(thing)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return content.getvalue()


def process_name() -> str:
    return f"{socket.gethostname()} {os.getpid()}"


def new_run() -> str:
    return f"{process_name()}/{uuid.uuid4().hex}"


def forget(run: str) -> None:
    _held.pop(run, None)


def serve(run: str, names: list[str | None], *contents: bytes | None) -> Outcome:
    """All work on a worker runs in here.

    It calls what the first parcel holds with what the others hold. Named ones may come empty.
    """
    me = process_name()
    # The caller shows each warning once, however many processes meet it.
    catching: Any = (
        nullcontext([]) if run.startswith(f"{me}/") else warnings.catch_warnings(record=True)
    )
    # Threads of one process take turns: they share the generators and the working model.
    with GENERATORS, standard_modes(), catching as caught:
        while run not in _held and len(_held) >= MOST_RUNS_HELD:
            del _held[next(iter(_held))]
        held, parcels = _held.setdefault(run, {}), list(zip(names, contents, strict=True))
        for name, content in parcels:
            if name and content and name not in held:
                held[name] = cloudpickle.loads(content)
        if lacks := frozenset(name for name in names if name and name not in held):
            return Outcome(me, lacks=lacks)
        function, *arguments = (held[n] if n else cloudpickle.loads(c) for n, c in parcels)
        value = cloudpickle.dumps(function(*arguments))
    return Outcome(me, value, warned=tuple(dict.fromkeys(str(each.message) for each in caught)))
