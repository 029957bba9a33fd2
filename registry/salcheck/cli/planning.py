"""`salcheck lock` and `salcheck ablate`."""

from typing import Annotated

import typer
from typer import Option

from salcheck.cli.running import OutOption, OverwriteOption, SuiteArgument
from salcheck.errors import located


def lock(
    suite: SuiteArgument,
    amend: Annotated[
        bool, Option("--amend", help="Lock a changed plan. The earlier lock stays on record.")
    ] = False,
) -> None:
    """Validate a suite's plan, and record it with the suite, its code and its data."""
    from salcheck.inputs.suite_file import SuiteFile
    from salcheck.plans.lock import lock_plan
    from salcheck.report.text import plain

    file = SuiteFile.find(suite)
    with located(file.path.name):
        path, locked = lock_plan(file, amend)
    print(plain(f"Locked on {locked.when} in {path}"))
    print(", ".join(f"{part} {value}" for part, value in locked.hashes.items()))
    command = "ablate" if file.keys.ablation else "run"
    print(plain(f"Commit or publish the lock, then: salcheck {command} {suite}"))


def ablate(
    suite: SuiteArgument,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1.")] = None,
) -> None:
    """Train the arms of a plan in pairs, decide by its rule, then score the test split once."""
    from salcheck.inputs.suite_file import SuiteFile
    from salcheck.plans import ablation
    from salcheck.report.ablation import show
    from salcheck.report.text import console, plain
    from salcheck.results.claim import default_folder

    file = SuiteFile.find(suite, out, overwrite=overwrite or None, device=device)
    folder = file.out or default_folder(file)
    with located(file.path.name):
        decision = ablation.ablate(file, folder)
    show(decision, console())
    if decision["repeated"]:
        print("This is the recorded result, which a short check confirmed. No test data was read.")
    elif decision["reused_runs"]:
        print(f"Reused {decision['reused_runs']} saved trainings, which a short check confirmed.")
    print(plain(f"Saved in {folder}: decision.json, report.html"))
    raise typer.Exit(0 if decision["chosen"] else 1)
