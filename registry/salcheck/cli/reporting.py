"""`salcheck report` and `salcheck compare`, which need only saved results."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from salcheck.errors import SalcheckError
from salcheck.report.wording import counted, joined, printable
from salcheck.saving import read_record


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
    """Write a result's report.html again, and its tables as Markdown and LaTeX."""
    try:
        if (folder / "decision.json").is_file() and not (folder / "run.json").exists():
            if figures:
                raise SalcheckError(f"{folder} holds an ablation, which has no figures to write.")
            _report_ablation(folder)
        else:
            _report_run(folder, figures, no_pictures)
    except OSError as error:
        raise SalcheckError(f"cannot write into {folder}: {error}.") from error


def _report_run(folder: Path, figures: FigureFormat | None, no_pictures: bool) -> None:
    from salcheck.report.markup import table_files
    from salcheck.report.page import saved_note
    from salcheck.results.folder import FIGURES, load_tables, views, write_figures
    from salcheck.results.ownership import OwnFiles
    from salcheck.results.result import made_public

    result = made_public(load_tables(folder))
    had_pictures = not result.pictures.empty
    if no_pictures:
        result.pictures = result.pictures[:0]
    OwnFiles(folder).write_unless_taken(views(result))
    tables = table_files(result)
    files = {name: text.encode() for name, text in tables.items()}
    with warnings.catch_warnings(record=True) as caught:
        if figures:
            from salcheck.report.exports import figure_files

            files.update(figure_files(result, figures))
        write_figures(files, folder)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"Warning: {message}", file=sys.stderr)
    print(saved_note(result))
    if no_pictures and had_pictures:
        print("They remain in pictures.parquet, and in any cascade figure written earlier.")
    drawn = f", and {counted(len(files) - len(tables), 'figure')}" if figures else ""
    print(f"In {printable(folder / FIGURES)}: the tables, as {joined(tables)}{drawn}.")


def _report_ablation(folder: Path) -> None:
    from jinja2 import UndefinedError

    from salcheck.report.ablation import as_page
    from salcheck.results.ownership import OwnFiles

    try:
        page = as_page(read_record(folder / "decision.json")).encode()
    except (ValueError, LookupError, TypeError, AttributeError, UndefinedError) as error:
        raise SalcheckError(
            f"{folder / 'decision.json'} is damaged, or is not salcheck's. Running `salcheck"
            " ablate` into its folder again restores one of salcheck's."
        ) from error
    OwnFiles(folder).write_unless_taken({"report.html": page})
    print(f"Wrote {folder / 'report.html'}")


def compare(
    first: Annotated[Path, Argument(help="A result folder.", metavar="DIR")],
    second: Annotated[Path, Argument(help="Another, such as a later checkpoint's.", metavar="DIR")],
) -> None:
    """Show which cells moved between two runs by more than their intervals allow."""
    from salcheck.report import comparison, text
    from salcheck.results.folder import load_tables

    text.print_all(comparison.parts(load_tables(first), load_tables(second)), text.console())
