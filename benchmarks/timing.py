"""Time and memory of a block of code, seen from outside."""

import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from types import SimpleNamespace

import psutil
import torch

# The functions of torch through which every forward and every backward pass goes.
PASSES = {"_call_impl", "_engine_run_backward"}


class TooSlow(KeyboardInterrupt):
    """An interrupt, so that salcheck does not take it for a plugin's error."""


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


@contextmanager
def sampled(limit):
    """Seconds spent in a model's passes on the CPU. It raises `TooSlow` after `limit` seconds.

    It samples the call stack, since hooks on the model would change what salcheck does.
    """
    found, began = SimpleNamespace(in_passes=0), time.perf_counter()
    last = began

    def sample(_, frame):
        nonlocal last
        now = time.perf_counter()
        while frame and frame.f_code.co_name not in PASSES:
            frame = frame.f_back
        # A signal waits for a running operation, so a sample counts for all since the last one.
        found.in_passes += (now - last) * bool(frame)
        last = now
        if now - began > limit:
            raise TooSlow
        signal.setitimer(signal.ITIMER_REAL, 0.002)

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    try:
        yield found
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def in_a_new_process(function, *arguments, **options):
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def _now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
