"""Keeps the workers of any `concurrent.futures` executor supplied with calls."""

import pickle
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from salcheck.engine.carriers import carrier_for
from salcheck.engine.remote import Outcome, Parcel, WorkersFailed, forget, new_run
from salcheck.errors import describe

SECONDS_BETWEEN_HEAD_COUNTS = 3.0
MOST_LOSSES = 4


@dataclass
class _Call:
    number: int
    parcels: list[Parcel]
    place: str = ""
    asked_for: set[str] = field(default_factory=set)
    losses: int = 0


class Dispatcher:
    """For one run. It remembers from one `map` to the next what the workers have been sent."""

    def __init__(self, executor: Executor) -> None:
        self._carrier, self._run = carrier_for(executor), new_run()
        self._sent: set[tuple[str, str]] = set()
        self._seen: set[str] = set()

    def close(self) -> None:
        forget(self._run)

    def map(
        self, calls: Iterable[list[Parcel]], on_wait: Callable[[], None]
    ) -> Iterator[tuple[int, Any]]:
        """Each call's number and value, as they come back. A call is a function and its arguments.

        Calls are taken only when there is room for them.
        """
        fresh, again = starmap(_Call, enumerate(calls)), deque[_Call]()
        running: dict[Future[Outcome], _Call] = {}
        try:
            while True:
                places = _or_lost(self._carrier.places)
                while places and len(running) < max(len(places), 2 * len(self._seen)):
                    if not (call := again.popleft() if again else next(fresh, None)):
                        break
                    busy = Counter(each.place for each in running.values())
                    call.place = min(places, key=busy.__getitem__)
                    running[self._submit(call)] = call
                if places and not running:
                    return
                if not running:
                    time.sleep(SECONDS_BETWEEN_HEAD_COUNTS)
                done = wait(running, SECONDS_BETWEEN_HEAD_COUNTS, FIRST_COMPLETED).done
                for future in done:
                    call = running.pop(future)
                    if outcome := self._outcome(call, future):
                        yield call.number, pickle.loads(outcome.value)
                    else:
                        again.append(call)
                if not done:
                    self._warn_if_deserted()
                    on_wait()
        finally:
            for future in running:
                future.cancel()

    def _submit(self, call: _Call) -> Future[Outcome]:
        enclosed = {
            each
            for each in call.parcels
            if not each.name
            or each.name in call.asked_for
            or (call.place, each.name) not in self._sent
        }
        self._sent |= {(call.place, each.name) for each in enclosed if each.name}
        return _or_lost(self._carrier.submit, call.place, self._run, call.parcels, enclosed)

    def _outcome(self, call: _Call, future: Future[Outcome]) -> Outcome | None:
        """None if the call must be sent again."""
        if future.cancelled() and call.losses < MOST_LOSSES:
            call.losses += 1
            return None
        outcome = _or_lost(future.result)
        self._seen.add(outcome.worker)
        for message in outcome.warned:
            warnings.warn(message, stacklevel=2)
        call.asked_for |= outcome.lacks or set()
        return outcome if outcome.lacks is None else None

    def _warn_if_deserted(self) -> None:
        """No error, since a cluster may start its workers on demand or wait in a queue for them."""
        if not _or_lost(self._carrier.places):
            warnings.warn(
                "The cluster has no workers, so the run waits. Start one with `dask worker"
                " ADDRESS`, or stop with Ctrl-C.",
                stacklevel=2,
            )


def _or_lost[T](function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        raise WorkersFailed(
            f"a worker could not finish its unit: {describe(error)} If the run has a folder, the"
            " same command goes on from what was saved."
        ) from error
