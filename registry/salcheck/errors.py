"""The errors meant for users, and the wording they share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class SalcheckError(Exception):
    """Base of every error meant for users."""


class NotApplicable(SalcheckError):
    """Raised by a plugin that does not apply here. Its cells are skipped, with this reason."""


class OptionError(SalcheckError):
    """Raised by a plugin whose option does not fit the model or data. The run does not start."""

    def __init__(self, option: str, cause: str) -> None:
        super().__init__(option, cause)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


class BudgetSpent(SalcheckError):
    """A run stopped at its deadline. What it finished is saved, and nothing is concluded."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or lists them."""
    names = list(known)
    if close := get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return f"Choose from: {listed}." if names else "There are none."


def describe(error: BaseException) -> str:
    """An error as a reason: ours in their own words, others with their type."""
    if isinstance(error, SystemExit):
        return f"SystemExit: it called sys.exit({'' if error.code is None else repr(error.code)})"
    return str(error) if isinstance(error, SalcheckError) else f"{type(error).__name__}: {error}"


@contextmanager
def located(where: object, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Put the place (a file, a key) in front of the errors raised inside."""
    try:
        yield
    except but:
        raise
    except OptionError as error:
        raise SalcheckError(f"{where}.{error}") from error.__cause__
    except SalcheckError as error:
        error.args = (f"{where}: {error}",)
        raise


@contextmanager
def user_code(place: str) -> Iterator[None]:
    """Whatever stops the user's code, even sys.exit(), becomes an error at this place."""
    try:
        yield
    except SystemExit as error:
        call = f"sys.exit({'' if error.code is None else repr(error.code)})"
        raise SalcheckError(
            f"{place}: it called {call}. Remove that call; a command-line parser can make it too."
        ) from error
    except Exception as error:
        raise SalcheckError(f"{place}: {describe(error)}") from error
