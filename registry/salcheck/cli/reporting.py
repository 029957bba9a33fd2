"""`salcheck report` and `salcheck compare`, which need only saved results."""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from salcheck.errors import SalcheckError


class FigureFormat(StrEnum):
    PDF = "pdf"
    PNG = "png"


def report(
    folder: Annotated[Path, Argument(help="A result folder.", metavar="DIR")],
    figures: Annotated[
        FigureFormat | None,
        Option(help="Also write the figures into DIR/figures.", case_sensitive=False),
    ] = None,
    no_pictures: Annotated[
        bool, Option("--no-pictures", help="Leave your inputs and their maps out.")
    ] = False,
) -> None:
    """Write a result's report.html again, and its matrix as Markdown and LaTeX."""
    from salcheck.report import exports, page
    from salcheck.report.wording import printable
    from salcheck.results.folder import DECISION, FIGURES, load_tables, write_figures, write_views
    from salcheck.results.ownership import OwnFiles
    from salcheck.results.result import made_public

    if (folder / DECISION).is_file() and not (folder / "run.json").exists():
        if figures:
            raise SalcheckError(f"{folder} holds an ablation, which has no figures to write.")
        return _report_ablation(folder / DECISION)
    result = made_public(load_tables(folder))
    OwnFiles(folder).refuse_others(["summary.csv", "report.html"])
    had_pictures = not result.pictures.empty
    if no_pictures:
        result = replace(result, pictures=result.pictures[:0])
    try:
        write_views(result, folder)
        with warnings.catch_warnings(record=True) as caught:
            written = write_figures(exports.files(result, figures), folder)
    except OSError as error:
        raise SalcheckError(f"cannot write into {folder}: {error}.") from error
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"Warning: {message}", file=sys.stderr)
    print(page.saved_note(result))
    if no_pictures and had_pictures:
        print("They remain in pictures.parquet, and in any cascade figure written earlier.")
    drawn = f", and {written - 2} figures" if figures else ""
    print(f"In {printable(folder / FIGURES)}: the matrix as Markdown and LaTeX{drawn}.")


def _report_ablation(decision: Path) -> None:
    from jinja2 import UndefinedError

    from salcheck.report.ablation import as_page
    from salcheck.results.ownership import OwnFiles

    page = decision.with_name("report.html")
    try:
        content, own = as_page(json.loads(decision.read_bytes())).encode(), OwnFiles(page.parent)
        own.refuse_others([page.name])
        own.write(page.name, content)
    except OSError as error:
        raise SalcheckError(f"cannot write {page}: {error}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, UndefinedError) as error:
        raise SalcheckError(
            f"{decision} is damaged, or is not salcheck's. Running `salcheck ablate` into its"
            " folder again restores one of salcheck's."
        ) from error
    print(f"Wrote {page}")


def compare(
    first: Annotated[Path, Argument(help="A result folder.", metavar="DIR")],
    second: Annotated[Path, Argument(help="Another, such as a later checkpoint's.", metavar="DIR")],
) -> None:
    """Show which cells moved between two runs by more than their intervals allow."""
    from salcheck.report import comparison, text
    from salcheck.results.folder import load_tables

    text.print_all(comparison.parts(load_tables(first), load_tables(second)), text.console())


COMMANDS: list[Callable[..., None]] = [report, compare]
