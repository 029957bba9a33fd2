"""Seeds derived from names, and the global generators lent out and given back."""

import hashlib
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.process import ProcessState

# The generators are shared by all threads, so only one thread may hold them seeded.
GENERATORS = threading.RLock()
_must_restore = True
# The devices in use besides the CPU, each with the state that its generator was found in.
_FIRST_STATES: dict[torch.device, Tensor] = {}


def derive(*parts: int | str) -> int:
    """A seed of 32 bits, which is all that torch's CPU generator reads."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest())


def keyed_uniform(samples: list[int], size: int, *parts: int | str) -> NDArray[np.float64]:
    """`size` numbers in (0, 1) for each sample, whatever chunk it is in."""
    stream, first = np.random.PCG64(derive(*parts)), min(samples)
    stream.advance(first * size)
    values = np.random.Generator(stream).random((max(samples) - first + 1, size))
    return np.maximum(values[np.subtract(samples, first)], 2.0**-54)


def watch(device: torch.device) -> None:
    """From now on, this device's generator is seeded and restored with the others."""
    if device.type != "cpu" and device not in _FIRST_STATES:
        _FIRST_STATES[device] = getattr(torch, device.type).get_rng_state(device)


def _devices() -> list[torch.device]:
    for index in range(len(torch.cuda.default_generators)):  # There are none until CUDA starts.
        watch(torch.device("cuda", index))
    return list(_FIRST_STATES)


def _device_states() -> dict[torch.device, Tensor]:
    return {device: getattr(torch, device.type).get_rng_state(device) for device in _devices()}


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the generators of torch, NumPy and `random` as they were found."""
    with GENERATORS:
        states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
        on_devices = _device_states()
    try:
        yield
    finally:
        with GENERATORS:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])
            for device, state in (_FIRST_STATES | on_devices).items():
                getattr(torch, device.type).set_rng_state(state, device)


def seed_globals(*parts: int | str) -> None:
    """Seed the global generators. For loops that run inside one `seeded` block."""
    seed = derive(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    for backend in {getattr(torch, device.type) for device in _devices()}:
        getattr(backend, "manual_seed_all", backend.manual_seed)(seed)


@contextmanager
def borrowed() -> Iterator[None]:
    """Hold the generators for many `seeded` blocks in a row, and restore them only at the end."""
    with GENERATORS, preserved() if _must_restore else nullcontext(), _restoring(False):
        yield


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Run other people's code with seeded global generators, and undo what it leaves behind."""
    with GENERATORS, preserved() if _must_restore else nullcontext(), _restoring(True):
        state = ProcessState()
        seed_globals(*parts)
        try:
            yield
        finally:
            state.restore()


@contextmanager
def _restoring(wanted: bool) -> Iterator[None]:
    global _must_restore
    before, _must_restore = _must_restore, wanted
    try:
        yield
    finally:
        _must_restore = before


def generator_states() -> tuple[object, ...]:
    """Equal before and after code that drew no random number."""
    states = torch.get_rng_state(), *_device_states().values()
    of_torch = [state.numpy().tobytes() for state in states]
    return of_torch, pickle.dumps(np.random.get_state(legacy=False)), random.getstate()
