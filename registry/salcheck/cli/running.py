"""`salcheck run`, `salcheck rank` and `salcheck init`."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from salcheck.errors import SalcheckError, located

if TYPE_CHECKING:
    from salcheck.inputs.suite_file import SuiteFile

SuiteArgument = Annotated[str, Argument(help="A suite file, or the name of a ready suite.")]
OutOption = Annotated[
    Path | None, Option(help="The result folder. [default: salcheck-results/NAME]", metavar="DIR")
]
OverwriteOption = Annotated[
    bool,
    Option("--overwrite", help="Start afresh: reuse nothing, and replace salcheck's own files."),
]
DeviceOption = Annotated[str | None, Option(help="Such as cpu or cuda:1.")]
BatchOption = Annotated[int | None, Option(min=1, help="The most rows in one pass.")]
WorkersOption = Annotated[int | None, Option(min=1, help="Local worker processes.")]
SchedulerOption = Annotated[str | None, Option(help="A Dask scheduler.", metavar="ADDRESS")]


def run(
    suite: SuiteArgument,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the stages, accuracy and time; run nothing.")
    ] = False,
    device: DeviceOption = None,
    batch_size: BatchOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Run a suite, print its matrix and save the result. An interrupted run goes on."""
    changes: dict[str, Any] = {"device": device, "batch_size": batch_size}
    file = _suite_file(suite, out, changes, workers, scheduler)
    if dry_run:
        return _preview(file)
    _carry_out(file, workers, scheduler, "", overwrite=overwrite or None, **changes)


def rank(
    suite: SuiteArgument,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    complete: Annotated[
        bool, Option("--complete", help="Test even the explainers that cannot win, for a paper.")
    ] = False,
    device: DeviceOption = None,
    batch_size: BatchOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Say which explainer to use on a suite's model. An interrupted ranking goes on."""
    changes: dict[str, Any] = {"device": device, "batch_size": batch_size}
    file = _suite_file(suite, out, changes, workers, scheduler)
    changes |= {"rank": True, "complete": complete, "overwrite": overwrite or None}
    _carry_out(file, workers, scheduler, "-rank", **changes)


def _suite_file(
    suite: str,
    out: Path | None,
    changes: dict[str, Any],
    workers: int | None,
    scheduler: str | None,
) -> SuiteFile:
    if workers and scheduler:
        raise SalcheckError("give --workers or --scheduler, not both.")
    with _never_collected():
        import_module("salcheck.api")
        from salcheck.inputs.suite_file import SuiteFile
    return SuiteFile.find(suite, out, **changes)


def _preview(file: SuiteFile) -> None:
    from salcheck import pipeline
    from salcheck.report import preview, text

    with located(file.path.name):
        experiment = file.suite()
        if file.keys.plan:
            from salcheck.plans.single import check_planned

            check_planned(file, experiment)
        preview.show(pipeline.preview(experiment), text.console())


def _carry_out(
    file: SuiteFile, workers: int | None, scheduler: str | None, ending: str, **arguments: Any
) -> None:
    """`ending` goes after the suite's name in that of the default folder."""
    from salcheck import api
    from salcheck.engine import executors
    from salcheck.report import page, terminal, text
    from salcheck.results.claim import default_folder

    folder = file.out or default_folder(file, ending)
    with ExitStack() as stack:
        executor = None
        if scheduler:
            executor = stack.enter_context(executors.dask_cluster(scheduler))
        elif workers and workers > 1:
            executor = stack.enter_context(executors.local_workers(workers))
        result = api.run_suite(file.path, folder, executor=executor, **arguments)
    terminal.show(result, text.console())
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
