"""Whatever goes wrong in a plugin costs only its own cells."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from salcheck.errors import NotApplicable, OptionError, SalcheckError, describe
from salcheck.model.rows import is_out_of_memory
from salcheck.values import Problem


class Dropped(Exception):
    """The plugin has failed, and that is on record."""


class Starved(MemoryError):
    """A plugin lacks memory for even one row. The others need not go on at that size."""

    def __init__(self, key: str, problem: Problem) -> None:
        self.key, self.problem = key, problem


class Guard:
    """`can_shrink` says whether a smaller batch may cure a lack of memory. The `starved`
    plugins have shown that it cannot.

    With `where`, which gives a key's place in the suite, an option that does not fit stops the run,
    unless the plugin has no place there.
    """

    def __init__(self, can_shrink: bool, starved: Mapping[str, Problem]) -> None:
        self.failed = set(starved)
        self.where: Callable[[str], str] | None = None
        self._can_shrink, self._new = can_shrink, dict(starved)

    @contextmanager
    def __call__(self, key: str) -> Iterator[None]:
        if key in self.failed:
            raise Dropped
        try:
            yield
        except Dropped, Starved:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                if self._can_shrink:
                    raise
                raise Starved(key, Problem("failed", describe(error))) from None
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
