"""Time and memory of a block of code, seen from outside."""

import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from types import SimpleNamespace

import psutil
import torch


@contextmanager
def measured():
    """Seconds taken, and the peak memory in GB: of the whole process, and of its GPU's tensors."""
    process, done, found = psutil.Process(), threading.Event(), SimpleNamespace(gigabytes=0)

    def watch():
        while True:
            found.gigabytes = max(found.gigabytes, process.memory_info().rss / 1e9)
            if done.wait(0.05):
                return

    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    watcher = threading.Thread(target=watch)
    watcher.start()
    began = _now()
    try:
        yield found
    finally:
        found.seconds = _now() - began
        found.gpu_gigabytes = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0
        done.set()
        watcher.join()


def in_a_new_process(function, *arguments, **options):
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def _now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
