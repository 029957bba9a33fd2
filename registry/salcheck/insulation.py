"""Keeps a call of salcheck and its caller from disturbing each other."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from salcheck.arithmetic import true_float32
from salcheck.errors import SalcheckError, describe
from salcheck.seeding import preserved


@contextmanager
def insulated() -> Iterator[None]:
    """Work the same whatever mode the caller is in, and leave the caller's generators alone."""
    with preserved(), standard_modes(), _warning_once():
        try:
            yield
        except SystemExit as error:
            raise SalcheckError(
                f"your model or other code of yours stopped the run: {describe(error)}"
            ) from error


@contextmanager
def standard_modes() -> Iterator[None]:
    """No inference mode, autocast or TF32, and new tensors on the CPU."""
    with true_float32(), torch.inference_mode(False), ExitStack() as modes:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if not torch.empty(0).is_cpu:  # This mode slows every operation down.
            modes.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _warning_once() -> Iterator[None]:
    """Python forgets which warnings it has shown whenever a library touches the filters."""
    show, shown, active = warnings.showwarning, set[str](), True

    def show_if_new(message: Warning | str, *where: Any, **more: Any) -> None:
        if not active or str(message) not in shown:
            shown.add(str(message))
            show(message, *where, **more)

    warnings.showwarning = show_if_new
    try:
        yield
    finally:
        active = False  # A run in another thread may have taken this function over.
        if warnings.showwarning is show_if_new:
            warnings.showwarning = show
