"""Objects named as `file.py:name` or `package.module:name`."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from salcheck.errors import SalcheckError, describe, suggest
from salcheck.saving import checksum
from salcheck.sources import file_of, is_own_file

# For each folder, the modules that were imported from it, with the text that they had then.
_loaded: dict[Path, dict[str, tuple[ModuleType, bytes | None]]] = {}


def import_object(reference: str, base: Path) -> Any:
    """The object that `reference` names. Files, and what they import, are looked for at `base`."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise SalcheckError(f"{reference!r} should read 'file.py:name' or 'package.module:name'.")
    file = (base / source).resolve() if source.endswith(".py") else None
    if file and not file.is_file():
        raise SalcheckError(f"there is no file {file}.")
    try:
        with _modules_of(file.parent if file else base.resolve(), base.resolve()):
            module = _run_file(file) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise SalcheckError(f"importing {source} failed: {describe(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
        raise SalcheckError(f"{source} has no {name!r}. {suggest(name, public)}") from None


@contextmanager
def _modules_of(folder: Path, base: Path) -> Iterator[None]:
    """Import from `folder`, with the helper modules of other projects out of sight."""
    _forget_if_edited(folder)
    _forget_if_edited(base)
    others = [
        name
        for owner, modules in _loaded.items()
        for name, (module, _) in modules.items()
        if owner not in (folder, base) and sys.modules.get(name) is module
    ]
    for name in list(_namesakes(folder)):
        del sys.modules[name]
    hidden = {name: sys.modules.pop(name) for name in others if name in sys.modules}
    own = _loaded.setdefault(folder, {})
    sys.modules.update({name: module for name, (module, _) in own.items()})
    before = set(sys.modules)
    shared = {Path(entry).resolve() for entry in sys.path} - {folder}
    sys.path.insert(0, str(folder))
    try:
        importlib.invalidate_caches()
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            if _root_of(name) not in (None, *shared):
                own[name] = sys.modules[name], _text(sys.modules[name])
        # Code that was loaded before may still import them from inside a function.
        taken = {name.partition(".")[0] for name in sys.modules}
        sys.modules.update({k: v for k, v in hidden.items() if k.partition(".")[0] not in taken})


def _namesakes(folder: Path) -> Iterator[str]:
    """The user's loaded modules from elsewhere, whose names are also those of modules here."""
    here = {path.stem for path in folder.glob("*.py")}
    here |= {path.parent.name for path in folder.glob("*/__init__.py")}
    here.discard("__main__")
    for name in list(sys.modules):
        if name.partition(".")[0] in here and _root_of(name) not in (None, folder):
            yield name


def _root_of(name: str) -> Path | None:
    """The folder in which a module's top-level package was found, if it is the user's own."""
    module = sys.modules[name]
    if (file := file_of(module)) is None:  # A package without `__init__.py`.
        folders = vars(module).get("__path__", ()) if isinstance(module, ModuleType) else ()
        file = next((f"{folder}/__init__.py" for folder in folders), None)
    if file is None or not is_own_file(name.partition(".")[0], file):
        return None
    path = Path(file).absolute()
    depth = name.count(".") + (path.stem == "__init__")
    return path.parents[depth].resolve() if depth < len(path.parents) else None


def _forget_if_edited(folder: Path) -> None:
    """All of a folder's modules go together, since each may hold values from the others."""
    modules = _loaded.get(folder, {})
    if any(_text(module) != text for module, text in modules.values()):
        for name, (module, _) in _loaded.pop(folder).items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
            if compiled := vars(module).get("__cached__"):
                with suppress(OSError):  # Python's own check misses an edit within one second.
                    Path(compiled).unlink()


def _text(module: ModuleType) -> bytes | None:
    file = file_of(module)
    return Path(file).read_bytes() if file and Path(file).is_file() else None


def _run_file(file: Path) -> ModuleType:
    """Run a file once for each content."""
    text = file.read_bytes()
    name = f"_salcheck_file_{checksum(bytes(file) + text)}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
