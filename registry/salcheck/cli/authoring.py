"""`salcheck new` and `salcheck check`."""

import tomllib
from typing import Annotated, Any

import typer
from typer import Argument

from salcheck.contracts import KINDS
from salcheck.errors import SalcheckError

KindArgument = Annotated[str, Argument(help=f"One of: {', '.join(KINDS)}.")]


def new(
    kind: KindArgument,
    name: Annotated[str, Argument(help="Of the plugin and of its folder, such as my_method.")],
) -> None:
    """Write an installable package with a working plugin and its test, in the folder NAME."""
    from salcheck.kit.scaffold import scaffold
    from salcheck.registry.catalogue import checked_kind

    kind = checked_kind(kind)
    written = scaffold(kind, name)
    print(f"Wrote {name}/. Put your {kind} in {written[0]}, then:")
    print(f"  pip install -e ./{name}\n  salcheck check {kind} {name}")


def check(
    kind: KindArgument,
    name: Annotated[str, Argument(help="An installed plugin, file.py:function, or a suite file.")],
    options: Annotated[
        list[str] | None,
        Argument(help="The plugin's options, such as steps=8.", metavar="OPTION=VALUE"),
    ] = None,
) -> None:
    """Try a plugin on small models, and say what breaks its contract and how to mend it."""
    given = dict(map(_option, options or []))
    from salcheck.kit.checks import examine
    from salcheck.report.text import plain

    findings = examine(kind, name, given)
    for line in str(findings).splitlines():
        print(plain(line))
    raise typer.Exit(1 if findings.faults else 0)


def _option(text: str) -> tuple[str, Any]:
    """The value is read as in a suite file, except that text needs no quotes."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise SalcheckError(f"{text!r} should read OPTION=VALUE, such as steps=8.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
