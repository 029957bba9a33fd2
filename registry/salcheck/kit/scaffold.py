"""Writes an installable package that holds one working plugin and its test."""

import ast
import keyword
import re
import shutil
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from salcheck.errors import SalcheckError
from salcheck.registry.discovery import Registry, package_of


def scaffold(kind: str, name: str) -> list[Path]:
    """Create the folder `name` here. The first of the returned files is the one to edit."""
    function = name.replace("-", "_")
    module = f"salcheck_{function}"
    _check_name(kind, name, function, module)
    templates = {
        **({f"{module}/{name}.toml": "suite.toml"} if kind == "suite" else {}),
        f"{module}/__init__.py": f"{kind}.py",
        f"tests/test_{function}.py": "test.py",
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
    }
    words = {"kind": kind, "name": name, "function": function, "module": module}
    words["distribution"] = module.replace("_", "-")
    folder = Path(name)
    try:
        folder.mkdir()
    except FileExistsError:
        raise SalcheckError(
            f"{folder} exists, and is left as it is. Choose another name."
        ) from None
    except OSError as error:
        raise SalcheckError(f"cannot create {folder}: {error.strerror}.") from error
    try:
        for path, template in templates.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(_template(template).substitute(words), encoding="utf-8")
    except OSError as error:
        shutil.rmtree(folder)
        raise SalcheckError(f"cannot write {folder}: {error.strerror}.") from error
    return [folder / path for path in templates]


def _check_name(kind: str, name: str, function: str, module: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise SalcheckError(
            f"{name!r} cannot name a plugin. Start with a letter, and use small letters and digits"
            " joined by _ or -, as in my_method."
        )
    code = ast.parse(_template(f"{kind}.py").substitute(name="_", function="_"))
    used = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}
    if keyword.iskeyword(function) or function in used:
        raise SalcheckError(f"{name!r} has a meaning in the plugin's code. Choose another name.")
    # A control can be listed as an explainer, so the two kinds share their names.
    for rival in ("explainer", "control") if kind in ("explainer", "control") else (kind,):
        if claims := Registry().entry_points(rival).get(name):
            raise SalcheckError(
                f"{name!r} is taken by the {rival} of {package_of(claims[0])[0]}. Choose another"
                " name."
            )
    if find_spec(module):
        raise SalcheckError(f"{name!r} is taken: {module} is installed. Choose another name.")


def _template(name: str) -> Template:
    return Template(files("salcheck.kit").joinpath("templates", f"{name}.in").read_text("utf-8"))
