"""True and repeatable float32. By default, recent GPUs round convolutions to 10 bits (TF32)."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

import torch

# The `fp32_precision` switches overrule the older ones, which libraries still read.
_NEWER = "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.conv", "mkldnn.rnn", "mkldnn.matmul"
_SWITCHES = [
    ("cudnn", "deterministic", (True,)),
    ("cudnn", "benchmark", (False,)),
    ("cudnn", "allow_tf32", (False,)),
    *((backend, "fp32_precision", ("ieee", "none")) for backend in _NEWER),
]
_lock, _undo, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def true_float32() -> Iterator[None]:
    """The switches hold for the whole process, so the last thread to leave puts them back."""
    global _users
    with _lock:
        if not _users:
            _set_switches()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _set_switches() -> None:
    # An older switch refuses to be read once the caller has set a newer one.
    with suppress(RuntimeError):
        if (before := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            _undo.callback(torch.set_float32_matmul_precision, before)
    for path, name, right in _SWITCHES:
        with suppress(RuntimeError):
            backend = attrgetter(path)(torch.backends)
            if (before := getattr(backend, name)) not in right:
                setattr(backend, name, right[0])
                _undo.callback(setattr, backend, name, before)
