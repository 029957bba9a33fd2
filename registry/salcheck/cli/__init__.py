"""The `salcheck` command. Each command imports what it needs, so that `--help` is instant."""

import io
import sys
import warnings

import typer

from salcheck.cli import authoring, listing, planning, reporting, running
from salcheck.errors import BudgetSpent, SalcheckError
from salcheck.report.wording import printable

app = typer.Typer(
    help="Tells you whether your saliency maps explain your model. Try: salcheck rank tabular",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(running.run)
app.command()(running.rank)
app.command()(running.init)
app.command("list")(listing.list_plugins)
app.command()(reporting.report)
app.command()(reporting.compare)
app.command()(authoring.new)
app.command()(authoring.check)
app.command()(planning.lock)
app.command()(planning.ablate)


def main() -> None:
    """Exit status: 0 done; 1 a plugin, check or requirement failed; 2 bad input."""
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows is not UTF-8.
    try:
        app()
    except SalcheckError as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"salcheck: {message}", file=sys.stderr)
        sys.exit(1 if isinstance(error, BudgetSpent) else 2)


def _show_warning(message: object, *where: object, **more: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)
