"""Spreads units over any `concurrent.futures` executor.

A unit travels alone. A worker that does not hold the job yet says so, and the unit is sent again
with it; so a worker needs no shared disk, and one that replaces a dead one catches up by itself.
"""

import importlib
import io
import os
import socket
import sys
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from salcheck.contracts import KINDS
from salcheck.engine.job import Job, Record, Unit
from salcheck.engine.worker import Worker
from salcheck.errors import SalcheckError, describe
from salcheck.registry.discovery import Registry
from salcheck.seeding import GENERATORS
from salcheck.sources import file_of, is_own

MOST_JOBS_HELD = 2
SECONDS_BETWEEN_HEAD_COUNTS = 3.0

Outcome = tuple[str, list[Record] | None, list[str]]
"""The worker's name; its records, or None if it lacks the job; and the warnings that it met."""

_workers: dict[str, Worker] = {}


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


def run_remotely(executor: Executor, job: Job, units: Iterator[Unit]) -> Iterator[Record]:
    try:
        packed = pack(job)
    except Exception as error:
        raise SalcheckError(
            f"executor: the model or a plugin cannot be sent to a worker: {describe(error)}"
        ) from error
    name, seen = f"{_process()}/{uuid.uuid4().hex}", set[str]()
    size = unsent = getattr(executor, "_max_workers", 2)
    running: dict[Future[Outcome], bytes] = {}
    try:
        while True:
            while len(running) < max(size, 2 * len(seen)) and (unit := next(units, None)):
                sent = bytes(cloudpickle.dumps(unit))
                running[executor.submit(_run, name, sent, packed if unsent > 0 else None)] = sent
                unsent -= 1
            if not running:
                return
            done = wait(running, SECONDS_BETWEEN_HEAD_COUNTS, FIRST_COMPLETED).done
            if not done:
                _warn_if_deserted(executor)
            for future in done:
                sent = running.pop(future)
                worker, records, warned = _outcome(future)
                for message in warned:
                    warnings.warn(message, stacklevel=2)
                seen.add(worker)
                if records is None:
                    running[executor.submit(_run, name, sent, packed)] = sent
                yield from records or ()
    except BrokenExecutor as error:
        raise _lost(error) from error
    finally:
        for future in running:
            future.cancel()
        _workers.pop(name, None)


def _warn_if_deserted(executor: Executor) -> None:
    """No error, since a cluster may start its workers on demand or wait in a queue for them."""
    client = getattr(executor, "_client", None)  # Dask's.
    if hasattr(client, "nthreads") and not client.nthreads():  # type: ignore[union-attr]
        warnings.warn(
            "The cluster has no workers, so the run waits. Start one with `dask worker ADDRESS`,"
            " or stop with Ctrl-C.",
            stacklevel=2,
        )


def _outcome(future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except (Exception, SystemExit) as error:
        raise _lost(error) from error


def _lost(error: BaseException) -> SalcheckError:
    return SalcheckError(
        f"a worker could not finish its unit: {describe(error)} If the run has a folder, the"
        " same command goes on from what was saved."
    )


def _process() -> str:
    return f"{socket.gethostname()} {os.getpid()}"


def _run(name: str, unit: bytes, job: bytes | None) -> Outcome:
    me = _process()
    # The caller shows each warning once, however many processes meet it.
    catching: Any = (
        nullcontext([]) if name.startswith(f"{me}/") else warnings.catch_warnings(record=True)
    )
    # Threads of one process take turns: they share the generators and the working model.
    with GENERATORS, torch.inference_mode(False), catching as caught:
        if name not in _workers:
            if job is None:
                return me, None, []
            while len(_workers) >= MOST_JOBS_HELD:
                del _workers[next(iter(_workers))]
            _workers[name] = Worker(cloudpickle.loads(job))
        records = list(_workers[name].run(cloudpickle.loads(unit)))
    return me, records, list(dict.fromkeys(str(warning.message) for warning in caught))
