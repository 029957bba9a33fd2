"""Whatever goes wrong in a plugin costs only its own cells."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from salcheck.errors import NotApplicable, OptionError, SalcheckError, describe
from salcheck.model.devices import is_out_of_memory
from salcheck.values import Problem


class Dropped(Exception):
    """The plugin has failed, and that is on record."""


class Guard:
    """`can_shrink` says whether a smaller batch may cure a lack of memory.

    With `where`, which gives a key's place in the suite, an option that does not fit stops the run,
    unless the plugin has no place there.
    """

    def __init__(self, can_shrink: bool) -> None:
        self.failed: set[str] = set()
        self.where: Callable[[str], str] | None = None
        self._can_shrink, self._new = can_shrink, dict[str, Problem]()

    @contextmanager
    def __call__(self, key: str) -> Iterator[None]:
        if key in self.failed:
            raise Dropped
        try:
            yield
        except Dropped:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) and self._can_shrink:
                raise
            if isinstance(error, OptionError) and self.where and self.where(key):
                raise SalcheckError(f"{self.where(key)}.{error}") from error
            is_misfit = isinstance(error, SalcheckError) and self.where and not self.where(key)
            status = "skipped" if isinstance(error, NotApplicable) or is_misfit else "failed"
            self.failed.add(key)
            self._new[key] = Problem(status, describe(error))
            raise Dropped from None

    def take_problems(self) -> dict[str, Problem]:
        problems, self._new = self._new, {}
        return problems
