"""Spreads a study's units and trainings over workers, which keep its model between rounds."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import cloudpickle

from salcheck.data.samples import Samples
from salcheck.engine.dispatch import Dispatcher
from salcheck.engine.job import ROLES, Job, Record, Unit
from salcheck.engine.remote import Parcel, WorkersFailed, pack
from salcheck.engine.worker import Worker
from salcheck.errors import BudgetSpent, describe
from salcheck.model.revival import CALIBRATION_SAMPLES
from salcheck.model.variants import Variant
from salcheck.training.workshop import Untrained

KEPT_CHUNK_BYTES = 256 << 20


@dataclass
class _Station:
    """The job as it was first sent. Later calls say only how it has changed."""

    job: Job

    @cached_property
    def worker(self) -> Worker:
        return Worker(self.job)


class Crew:
    def __init__(self, executor: Executor) -> None:
        self._dispatcher, self._numbers = Dispatcher(executor), count()
        self._first: tuple[Job, Parcel] | None = None
        self._variants: dict[str, Parcel] = {}
        self._materials: dict[object, Parcel] = {}
        self._chunks: dict[int, Parcel] = {}

    def close(self) -> None:
        """A cluster keeps each parcel for as long as this process does."""
        self._dispatcher.close()
        self._first, self._variants, self._materials, self._chunks = None, {}, {}, {}

    def records(
        self, job: Job, units: Iterator[Unit], on_wait: Callable[[], None]
    ) -> Iterator[Record]:
        first, station = self._station(job)
        if new := job.variants.keys() - first.variants.keys() - self._variants.keys():
            parcel = self._held({key: job.variants[key] for key in new})
            self._variants |= dict.fromkeys(new, parcel)
        variants = list(dict.fromkeys(self._variants.values()))
        dropped = frozenset(
            key for role in ROLES for key in getattr(first, role).keys() - getattr(job, role).keys()
        )
        changes = {"scope": job.scope, "last_variants": job.last_variants}

        def call(unit: Unit) -> list[Parcel]:
            parts = {name: part for name, part in vars(unit).items() if name != "samples"}
            function = Parcel(_pickled(partial(_run_unit, dropped, changes, parts)))
            return [function, station, self._chunk(unit.samples), *variants]

        for _, records in self._dispatcher.map(map(call, units), on_wait):
            yield from records

    def trainings(
        self,
        job: Job,
        material: object,
        calls: Sequence[Callable[..., Any]],
        deadline: float,
        on_wait: Callable[[int], None],
    ) -> list[Callable[[], Any]]:
        """As `Workshop.start`, but a result may be `Untrained`. `on_wait` gets the number done."""
        _, station = self._station(job)
        try:
            if material not in self._materials:
                self._materials[material] = self._held(material)
        except Exception as error:
            return [partial(Untrained, describe(error))] * len(calls)

        def parcels(call: Callable[..., Any]) -> list[Parcel]:
            function = Parcel(_pickled(partial(_train, call, deadline - time.monotonic())))
            return [function, station, self._materials[material]]

        done: dict[int, Any] = {}
        coming = self._dispatcher.map(map(parcels, calls), lambda: on_wait(len(done)))

        def result(number: int) -> Any:
            while number not in done:
                on_wait(len(done))
                done.update([next(coming)])
            return done[number]

        return [partial(result, number) for number in range(len(calls))]

    def _station(self, job: Job) -> tuple[Job, Parcel]:
        if self._first is None:
            job.pool.take(CALIBRATION_SAMPLES)  # Only a variant may ask, and none has run here.
            try:
                self._first = job, self._held(_Station(job))
            except Exception as error:
                raise WorkersFailed(
                    "executor: the model or a plugin cannot be sent to a worker:"
                    f" {describe(error)}. Make such an object inside the function that uses it, or"
                    " run without workers."
                ) from error
        return self._first

    def _held(self, thing: object) -> Parcel:
        return Parcel(pack(thing), str(next(self._numbers)))

    def _chunk(self, samples: Samples) -> Parcel:
        """The latest is kept for its other units, and the first few for later rounds too."""
        if samples.start not in self._chunks:
            if sum(len(each.content) for each in self._chunks.values()) > KEPT_CHUNK_BYTES:
                self._chunks.popitem()
            self._chunks[samples.start] = Parcel(_pickled(samples))
        return self._chunks[samples.start]


def _pickled(thing: Any) -> bytes:
    return bytes(cloudpickle.dumps(thing))


def _run_unit(
    dropped: frozenset[str],
    changes: dict[str, Any],
    parts: dict[str, Any],
    station: _Station,
    samples: Samples,
    *added: dict[str, Variant],
) -> list[Record]:
    variants = {key: each for some in (station.job.variants, *added) for key, each in some.items()}
    station.worker.go_on_with(replace(station.job.without(dropped), variants=variants, **changes))
    return list(station.worker.run(Unit(samples, **parts)))


def _train(call: Callable[..., Any], seconds: float, station: _Station, material: object) -> Any:
    maker, deadline = station.worker.maker, time.monotonic() + seconds

    def on_step(what: str) -> None:
        if time.monotonic() > deadline:
            raise BudgetSpent("the time budget is spent.")

    try:
        return call(material, maker, on_step)
    except (Exception, SystemExit) as error:
        return Untrained(describe(error))
