"""The files that settings name, and the errors of reading them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from salcheck.errors import SalcheckError, describe, suggest


def find(name: str | Path, base: Path) -> Path:
    """The existing file or folder that `name` means, seen from the folder `base`."""
    text = str(name)
    if any(character < " " for character in text):
        raise SalcheckError(
            f"{text!r} holds a control character: between double quotes a backslash starts an "
            "escape. Write the path with forward slashes."
        )
    with reading(text):
        path = (base / expanded(text.replace("\\", "/"))).absolute()
        if path.exists():
            return path
        siblings = sorted(each.name for each in path.parent.glob("[!.]*"))
    hint = f" {suggest(path.name, siblings)}" if siblings else ""
    raise SalcheckError(f"there is no file or folder {path}.{hint}")


def expanded(name: str | Path) -> Path:
    """The path, with the home folder in place of `~`."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise SalcheckError(
            f"{name} begins with a home folder that does not exist. Yours is written ~/"
        ) from None


def find_entry(name: str | Path, base: Path) -> tuple[Path, str | None]:
    """The file and the entry in it, for a name such as `data.npz:images`."""
    file, _, entry = str(name).rpartition(":")
    if Path(file).suffix and not {"/", "\\"} & set(entry):
        return find(file, base), entry
    return find(name, base), None


@contextmanager
def reading(
    path: str | Path, remedy: str = "Save it again as UTF-8.", encoding: str = "utf-8"
) -> Iterator[None]:
    """Turn the system's refusal to read a file into an error for users."""
    try:
        yield
    except OSError as error:
        raise SalcheckError(f"cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise SalcheckError(f"{path} is not {encoding.upper()} text. {remedy}") from error


@contextmanager
def decoding(what: str, remedy: str) -> Iterator[None]:
    """Turn a decoder's failure into an error for users. Each has exceptions of its own."""
    try:
        yield
    except SalcheckError:
        raise
    except Exception as error:
        raise SalcheckError(f"cannot read {what}: {describe(error)}. {remedy}") from error
