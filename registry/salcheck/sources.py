"""Which code is the user's own, and hashes of the source files behind a function or class."""

import ast
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from salcheck.saving import checksum

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def file_of(module: object) -> str | None:
    """Read without `getattr`, which makes a lazy module load."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else None


def is_own(module: ModuleType | None) -> bool:
    """Whether a module is the user's, and so has no version that vouches for its content."""
    file = file_of(module)
    if module is None or module.__name__ in ("__main__", "__mp_main__"):
        return True
    return file is not None and is_own_file(module.__name__.partition(".")[0], file)


def is_own_file(top: str, file: str) -> bool:
    if top == "salcheck" or top in sys.stdlib_module_names or file.startswith(_STANDARD_LIBRARY):
        return False
    if "site-packages" in file or "dist-packages" in file:
        return False
    path = Path(file)  # A relative one is made up, as for `torch.classes`.
    return path.is_absolute() and not any(
        each.name in _installed_in(each.parent) for each in (path, *path.parents)
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    """What pip put into a folder, as it does with `--target`."""
    lines = (
        line
        for record in folder.glob("*.dist-info/RECORD")
        for line in record.read_text(encoding="utf-8", errors="replace").splitlines()
    )
    return {line.partition(",")[0].partition("/")[0] for line in lines}


def code_of(thing: Any) -> tuple[Any, ...]:
    """Stands for an object in a `digest`: its name and its source, and a partial's arguments."""
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    return getattr(_definition(thing), "__qualname__", ""), source_hash(thing)


def source_hash(thing: Any, installed: bool = False) -> str:
    """Of the file that defines `thing`, and of the user's files that it imports, however deep.

    In a library, its version stands for the imports, unless `installed` asks to follow them.
    """
    definition = _definition(thing)
    name = getattr(definition, "__module__", None) or ""
    module, top = sys.modules.get(name), name.partition(".")[0]
    file = file_of(module)
    files = [Path(file)] if file and Path(file).suffix == ".py" and Path(file).is_file() else []
    if not (installed or is_own(module)):
        version = vars(sys.modules.get(top, sys)).get("__version__", "")
        return f"{top} {version} {checksum(b''.join(each.read_bytes() for each in files))}"
    for each in files:
        files += sorted(set(_imported_files(each, top if installed else "")) - set(files))
    if name != "__main__":
        return files_hash(files)
    # A script also holds the call of salcheck, which is edited to make a suite grow.
    with suppress(Exception):  # A notebook or a prompt may keep no source.
        return checksum((files_hash(files[1:]) + inspect.getsource(definition)).encode())
    return files_hash(files[1:])


def files_hash(files: Iterable[Path]) -> str:
    """Without comments and layout."""
    return checksum(json.dumps(sorted(_parsed(file.read_bytes())[0] for file in files)).encode())


def _definition(thing: Any) -> Any:
    while isinstance(thing, partial):
        thing = thing.func
    return thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)


def _imported_files(file: Path, package: str) -> Iterator[Path]:
    """Found without importing: an import inside a function may not have happened yet."""
    for level, name in _parsed(file.read_bytes())[1]:
        top, *inner = name.split(".")
        if level:
            place = file.parents[min(level, len(file.parents)) - 1] / top
        elif (found := _place_of(top, file.parent)) and (
            top == package or is_own_file(top, str(found))
        ):
            place = found.with_suffix("")
        else:
            continue
        for part in ("", *inner):
            place /= part
            yield from filter(Path.is_file, (place / "__init__.py", Path(f"{place}.py")))


def _place_of(top: str, beside: Path) -> Path | None:
    """The file of a top-level module, or the folder of a package."""
    if top in sys.stdlib_module_names or top == "__main__":
        return None
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if spec is None or (spec.origin and is_own_file(top, spec.origin)):
        spec = PathFinder.find_spec(top, [str(beside)]) or spec or PathFinder.find_spec(top)
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place) if place else None


@lru_cache(maxsize=1024)
def _parsed(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """The code in a standard layout, and each name it imports with its number of leading dots."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # A file that is imported on a path that is never taken.
        return checksum(source), []
    imports: list[tuple[int, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, each.name) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{each.name}") for each in node.names]
    return ast.unparse(tree), imports
