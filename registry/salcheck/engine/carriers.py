"""How calls reach the workers of a pool, and those of a Dask cluster."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch

from salcheck.engine.executors import take_gpu
from salcheck.engine.remote import Outcome, Parcel, process_name, serve
from salcheck.errors import SalcheckError

LARGEST_INLINE_BYTES = 1 << 20


def carrier_for(executor: Executor) -> PoolCarrier | DaskCarrier:
    if not hasattr(executor, "submit"):
        raise SalcheckError(f"executor: expected a concurrent.futures executor, not {executor!r}.")
    is_dask = hasattr(getattr(executor, "_client", None), "scatter")
    return DaskCarrier(executor) if is_dask else PoolCarrier(executor)


class PoolCarrier:
    """Any executor. It chooses the worker itself, so a place is only a guess."""

    def __init__(self, executor: Any) -> None:
        self._executor: Executor = executor
        context = getattr(executor, "_mp_context", None)
        self._forks = context is not None and context.get_start_method() == "fork"
        # Processes that are there already may have been forked before CUDA was touched.
        if self._forks and not executor._processes and torch.cuda.is_available():
            raise SalcheckError(
                "executor: it forks its processes, and on a machine with CUDA a forked process can"
                " neither use the GPU nor compute gradients. Make it with ProcessPoolExecutor(...,"
                ' mp_context=multiprocessing.get_context("spawn")).'
            )

    def places(self) -> list[str]:
        return [str(number) for number in range(getattr(self._executor, "_max_workers", 2))]

    def submit(
        self, place: str, run: str, parcels: list[Parcel], enclosed: set[Parcel]
    ) -> Future[Outcome]:
        contents = (each.content if each in enclosed else None for each in parcels)
        function = _serve_on_one_thread if self._forks else serve
        return self._executor.submit(function, run, [each.name for each in parcels], *contents)


class DaskCarrier:
    """A parcel goes to the cluster once, and from there the workers pass it among themselves."""

    def __init__(self, executor: Any) -> None:
        self._executor, self._client = executor, executor._client
        # The cluster lets a parcel go when this process does.
        self._scattered: WeakKeyDictionary[Parcel, Any] = WeakKeyDictionary()
        self._seats: dict[str, tuple[str, str | None, int]] = {}

    def places(self) -> list[str]:
        """The workers. Those of one host that see the same GPUs are numbered from 0."""
        from distributed.comm import get_address_host

        alive = self._client.nthreads().keys()
        seats = self._seats = {each: seat for each, seat in self._seats.items() if each in alive}
        if new := list(alive - seats.keys()):
            seen = self._client.run(
                os.getenv, "CUDA_VISIBLE_DEVICES", workers=new, on_error="ignore"
            )
            for address, gpus in sorted(seen.items()):
                possible = ((get_address_host(address), gpus, turn) for turn in count())
                seats[address] = next(seat for seat in possible if seat not in seats.values())
        return list(seats)

    def submit(
        self, place: str, run: str, parcels: list[Parcel], enclosed: set[Parcel]
    ) -> Future[Outcome]:
        """The future is cancelled if a worker is lost with the only copy of a parcel."""
        # Left alone, Dask piles the calls on the workers that hold their parcels.
        where = {"workers": [place], "allow_other_workers": True}
        if self._executor._kwargs.keys() & {"workers", "resources"}:
            where = {}
        call, *others = parcels
        try:
            is_small = len(call.content) <= LARGEST_INLINE_BYTES
            contents = [call.content if is_small else self._on_cluster(call, place)]
            contents += [self._on_cluster(p, place) if p in enclosed else None for p in others]
        except OSError, KeyError:  # The worker has just gone.
            lost = Future[Outcome]()
            lost.cancel()
            lost.set_running_or_notify_cancel()
            return lost
        turns = {address: turn for address, (_, _, turn) in self._seats.items()}
        arguments = turns, run, [each.name for each in parcels], *contents
        submit: Callable[..., Future[Outcome]] = self._executor.submit
        return submit(_serve_on_own_gpu, *arguments, pure=False, **where)

    def _on_cluster(self, parcel: Parcel, place: str) -> Any:
        if parcel not in self._scattered or self._scattered[parcel].status != "finished":
            workers = self._executor._kwargs.get("workers", [place])
            self._scattered[parcel] = self._client.scatter(parcel.content, workers, hash=False)
        return self._scattered[parcel]


def _serve_on_one_thread(*arguments: Any) -> Outcome:
    """A forked process lacks its parent's OpenMP threads, and would wait for them forever."""
    torch.set_num_threads(1)
    return serve(*arguments)


def _serve_on_own_gpu(turns: dict[str, int], *arguments: Any) -> Outcome:
    from distributed import get_worker

    if (turn := turns.get(get_worker().address)) is None:  # It joined after the call was sent.
        return Outcome(process_name(), lacks=frozenset())
    take_gpu(turn)  # For each call, since it holds for one thread only.
    return serve(*arguments)
