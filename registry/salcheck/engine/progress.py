"""A progress bar with the time left, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """Shows nothing until `shown` is entered with a true value."""

    def __init__(self) -> None:
        self._bar: Any = None

    @contextmanager
    def shown(self, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        if not (console.is_terminal or console.is_jupyter):
            yield
            return
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("Looking at the model", total=None)
        try:
            with self._bar:
                yield
        finally:
            self._bar = None

    def begin(self, what: str, total: int | None = None) -> None:
        if self._bar:
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(what, total=total)

    def describe(self, what: str) -> None:
        if self._bar:
            self._bar.update(self._task, description=what)

    def advance(self, amount: int) -> None:
        if self._bar:
            self._bar.advance(self._task, amount)
