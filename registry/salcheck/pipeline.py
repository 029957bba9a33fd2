"""Takes an experiment through to its result."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from salcheck.engine.estimate import estimate_seconds
from salcheck.engine.progress import Progress
from salcheck.engine.setup import Setup
from salcheck.engine.store import remove_pictures
from salcheck.engine.study import Study
from salcheck.errors import SalcheckError, describe
from salcheck.experiment import Experiment
from salcheck.inputs.paths import expanded
from salcheck.results import folder, record
from salcheck.results.claim import claimed
from salcheck.results.pictures import pictures
from salcheck.results.result import Result, made_public
from salcheck.seeding import preserved
from salcheck.settings import Settings
from salcheck.stats import tables
from salcheck.stats.overview import unmet_requirements
from salcheck.values import Computed


@contextmanager
def insulated() -> Iterator[None]:
    """Work the same whatever mode the caller is in, and leave the caller's generators alone."""
    with (
        preserved(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        _warning_once(),
    ):
        try:
            yield
        except SystemExit as error:
            raise SalcheckError(
                f"your model or other code of yours stopped the run: {describe(error)}"
            ) from error


@contextmanager
def _warning_once() -> Iterator[None]:
    """Python forgets which warnings it has shown whenever a library touches the filters."""
    show, shown, active = warnings.showwarning, set[str](), True

    def show_if_new(message: Warning | str, *where: Any, **more: Any) -> None:
        if not active or str(message) not in shown:
            shown.add(str(message))
            show(message, *where, **more)

    warnings.showwarning = show_if_new
    try:
        yield
    finally:
        active = False  # A run in another thread may have taken this function over.
        if warnings.showwarning is show_if_new:
            warnings.showwarning = show


def execute(
    experiment: Experiment,
    out: str | Path | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: bool = True,
    deadline: Callable[[], float] = lambda: math.inf,
    additions: Callable[[Result], dict[str, Any]] = lambda result: {},
) -> Result:
    """Run it. Past `deadline()`, on the monotonic clock, it stops with `BudgetSpent`.

    The deadline is asked for once the folder is this run's. `additions` go into the run's record.
    """
    if executor is not None and not hasattr(executor, "submit"):
        raise SalcheckError(f"executor: expected a concurrent.futures executor, not {executor!r}.")
    began, bar = time.perf_counter(), Progress()
    with insulated(), ExitStack() as stack:
        stack.enter_context(bar.shown(progress))
        setup = Setup(experiment)
        identity, claim = record.identity(setup), None
        if out is not None:
            claim = stack.enter_context(claimed(expanded(out), identity, overwrite))
        study = Study(setup, claim.work if claim else None, bar)
        study.rehearse()
        for warning in record.warnings_about(setup):
            warnings.warn(warning, stacklevel=3)
        study.make_variants(retraining=False)
        if claim:
            claim.begin()
            if not experiment.settings.pictures:
                remove_pictures(claim.work)
        study.deadline = deadline()
        study.make_variants(retraining=True)
        computed = study.compute(executor)
        bar.begin("Summing up")
        result = _result(
            computed, record.describe_run(study), record.problems(study), experiment.settings
        )
        result.run |= {
            "hashes": identity,
            **({"reused": study.reused} if claim else {}),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.perf_counter() - began, 2),
            **additions(result),
        }
        result = made_public(result)
        if claim:
            folder.save(result, claim.folder)
    return result


def preview(experiment: Experiment) -> dict[str, Any]:
    """What a run would do, and about how long it would take. Nothing is trained or saved."""
    with insulated():
        study = Study(Setup(experiment), None, Progress())
        study.rehearse()
        study.make_variants(retraining=False)
        return record.describe_run(study) | {
            "seconds": estimate_seconds(study),
            "problems": [problem[:3] for problem in record.problems(study)],
            "retrained": sum(each.repeats for each in study.stages if each.stage.retrain),
        }


def _result(computed: Computed, run: dict[str, Any], problems: Any, settings: Settings) -> Result:
    summary, pairs = tables.summary_and_pairs(computed, settings.threshold)
    return Result(
        summary,
        pairs,
        pd.DataFrame(problems, columns=["plugin", "status", "reason", "kind"]),
        tables.agreement(computed),
        tables.measures(computed),
        pictures(computed),
        run | {"unmet": unmet_requirements(summary, settings.require)},
    )
