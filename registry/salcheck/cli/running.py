"""`salcheck run` and `salcheck init`."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from salcheck.errors import SalcheckError, located

SuiteArgument = Annotated[str, Argument(help="A suite file, or the name of a ready suite.")]
OutOption = Annotated[
    Path | None, Option(help="The result folder. [default: salcheck-results/NAME]", metavar="DIR")
]
OverwriteOption = Annotated[
    bool,
    Option("--overwrite", help="Start afresh: reuse nothing, and replace salcheck's own files."),
]


def run(
    suite: SuiteArgument,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the stages, accuracy and time; run nothing.")
    ] = False,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="The most rows in one pass.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Local worker processes.")] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler.", metavar="ADDRESS")] = None,
) -> None:
    """Run a suite, print its matrix and save the result. An interrupted run goes on."""
    if workers and scheduler:
        raise SalcheckError("give --workers or --scheduler, not both.")
    with _never_collected():
        from salcheck import api, pipeline
        from salcheck.engine import executors
        from salcheck.inputs.suite_file import SuiteFile
        from salcheck.report import page, preview, terminal, text
        from salcheck.results.claim import default_folder

    changes: dict[str, Any] = {"device": device, "batch_size": batch_size}
    file, console = SuiteFile.find(suite, out, **changes), text.console()
    if dry_run:
        with located(file.path.name):
            experiment = file.suite()
            if file.keys.plan:
                from salcheck.plans.single import check_planned

                check_planned(file, experiment)
            return preview.show(pipeline.preview(experiment), console)
    folder = file.out or default_folder(file)
    with ExitStack() as stack:
        executor = None
        if scheduler:
            executor = stack.enter_context(executors.dask_cluster(scheduler))
        elif workers and workers > 1:
            executor = stack.enter_context(executors.local_workers(workers))
        result = api.run_suite(
            file.path, folder, overwrite=overwrite or None, executor=executor, **changes
        )
    terminal.show(result, console)
    print(page.saved_note(result))
    raise typer.Exit(0 if result.ok else 1)


def init(
    file: Annotated[Path, Argument(help="Where to write it.")] = Path("suite.toml"),
) -> None:
    """Write a commented suite file to start from."""
    try:
        with file.open("xb") as new:
            new.write(files("salcheck.cli").joinpath("suite.toml").read_bytes())
    except FileExistsError:
        raise SalcheckError(f"{file} exists, and is left as it is. Name another file.") from None
    except OSError as error:
        raise SalcheckError(f"cannot write {file}: {error.strerror}.") from error
    print(f"Wrote {file}. Fill in [model] and [data], then: salcheck run {file} --dry-run")


@contextmanager
def _never_collected() -> Iterator[None]:
    """Searching imported libraries for garbage, as they load and at exit, takes about a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
