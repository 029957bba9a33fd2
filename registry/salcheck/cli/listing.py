"""`salcheck list`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from salcheck.contracts import KINDS
from salcheck.errors import SalcheckError, suggest

Entry = dict[str, Any]


def list_plugins(
    kind: Annotated[str | None, Argument(help=f"One of: {', '.join(KINDS)}.")] = None,
    package: Annotated[str | None, Option(help="Only this package's.", metavar="NAME")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_markdown: Annotated[bool, Option("--markdown", help="Print a Markdown page.")] = False,
) -> None:
    """Show every plugin with its package, options and description; broken ones with the cause."""
    if as_json and as_markdown:
        raise SalcheckError("give --json or --markdown, not both.")
    from salcheck.registry.catalogue import catalogue, checked_kind

    kinds = KINDS if kind is None else [checked_kind(kind)]
    entries = [entry for each in kinds for entry in catalogue(each)]
    if package is not None:
        packages = sorted({entry["package"] for entry in entries})
        if package not in packages:
            raise SalcheckError(f"no such plugin is from {package!r}. {suggest(package, packages)}")
        entries = [entry for entry in entries if entry["package"] == package]
    if as_json:
        return print(json.dumps(entries, indent=1))
    by_kind: dict[str, list[Entry]] = {}
    for entry in entries:
        by_kind.setdefault(entry["kind"], []).append(entry)
    (_print_markdown if as_markdown else _print_tables)(by_kind)


def _print_tables(by_kind: dict[str, list[Entry]]) -> None:
    from salcheck.report.text import console, plain, table

    out = console()
    for kind, entries in by_kind.items():
        rows = table([f"{kind}s", "package", "description and options"])
        for entry in entries:
            text = plain(_summary(entry), "red" if entry["error"] else "")
            if options := _options(entry):
                text += "\n"
                text += plain(", ".join(options), "dim")
            package = plain(f"{entry['package']} {entry['version']}")
            rows.add_row(plain(entry["name"], "bold"), package, text)
        out.print(rows, "")


def _print_markdown(by_kind: dict[str, list[Entry]]) -> None:
    print("# Catalogue of plugins\n\nGenerated from the registry by `salcheck list --markdown`.")
    for kind, entries in by_kind.items():
        print(f"\n## {kind.capitalize()}s\n")
        print("| name | description | options and defaults | declares |\n|---|---|---|---|")
        for entry in entries:
            cells = (
                f"`{entry['name']}`",
                _summary(entry),
                ", ".join(f"`{option}`" for option in _options(entry)),
                ", ".join(f"`{key}={value}`" for key, value in entry["declares"].items()),
            )
            print("|", " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells), "|")


def _summary(entry: Entry) -> str:
    return f"BROKEN: {entry['error']}" if entry["error"] else str(entry["description"])


def _options(entry: Entry) -> list[str]:
    return [
        f"{o['name']} (required)" if o["required"] else f"{o['name']}={o['default']!r}"
        for o in entry["options"]
    ]
