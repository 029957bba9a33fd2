"""The executors behind `--workers` and `--scheduler`."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from salcheck.errors import SalcheckError, describe


@contextmanager
def local_workers(count: int) -> Iterator[Executor]:
    """Processes that share the cores and take the GPUs in turn. They talk through pipes."""
    context = multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // count)
    pool = ProcessPoolExecutor(count, context, _settle, (threads, context.Value("i", 0)))
    try:
        yield pool
    except BaseException:
        for process in multiprocessing.active_children():
            process.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _settle(threads: int, started: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    with started.get_lock():
        index, started.value = started.value, started.value + 1
    take_gpu(index)


def take_gpu(turn: int) -> None:
    """Make one of the GPUs that this process sees the current one of this thread."""
    if torch.cuda.is_available():
        torch.cuda.set_device(turn % torch.cuda.device_count())


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise SalcheckError(
            "--scheduler needs Dask: pip install 'dask[distributed]', or the extra `dask`."
        ) from error
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SalcheckError(f"no Dask scheduler answers at {address}: {describe(error)}") from error
    with client:
        yield client.get_executor()
