"""Takes an experiment through to its result."""

import math
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from salcheck import rounds
from salcheck.engine.crew import Crew
from salcheck.engine.estimate import estimate_seconds
from salcheck.engine.progress import Progress
from salcheck.engine.setup import Setup
from salcheck.engine.store import remove_pictures
from salcheck.engine.study import Study
from salcheck.experiment import Experiment
from salcheck.inputs.paths import expanded
from salcheck.insulation import insulated
from salcheck.results import folder, record
from salcheck.results.claim import claimed
from salcheck.results.maps import map_files
from salcheck.results.pictures import pictures
from salcheck.results.result import Result, made_public
from salcheck.stats import measures, tables
from salcheck.stats.overview import unmet_requirements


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
    began, bar = time.perf_counter(), Progress()
    with insulated(), ExitStack() as stack:
        crew = None if executor is None else stack.enter_context(closing(Crew(executor)))
        stack.enter_context(bar.shown(progress))
        setup = Setup(experiment)
        identity, claim = record.identity(setup), None
        if out is not None:
            claim = stack.enter_context(claimed(expanded(out), identity, overwrite))
        maps_folder, unless_done = Path(), stack.enter_context(ExitStack())
        if claim:
            maps_folder = (claim.folder / folder.MAPS).absolute()
        elif experiment.settings.keep_maps != "none":
            maps_folder = Path(tempfile.mkdtemp(prefix="salcheck-maps-"))
            unless_done.callback(shutil.rmtree, maps_folder, ignore_errors=True)
        study = Study(setup, bar, claim.work if claim else None, maps_folder, crew)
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
        study.resume()
        result = _result(study, bar)
        result.run |= {
            "hashes": identity,
            **({"reused": study.reused} if claim else {}),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.perf_counter() - began, 2),
            **additions(result),
        }
        result = made_public(result)
        result.maps_folder = maps_folder
        if claim:
            folder.save(result, claim.folder)
        weakref.finalize(result, unless_done.pop_all().close)
    return result


def preview(experiment: Experiment) -> dict[str, Any]:
    """What a run would do, and about how long it would take. Nothing is trained or saved."""
    with insulated():
        study = Study(Setup(experiment), Progress())
        study.rehearse()
        study.make_variants(retraining=False)
        return record.describe_run(study) | {
            "seconds": estimate_seconds(study),
            "problems": [problem[:3] for problem in record.problems(study)],
            "retrained": sum(each.repeats for each in study.stages if each.stage.retrain),
        }


def _result(study: Study, bar: Progress) -> Result:
    experiment, card = study.setup.experiment, None
    if experiment.ranking is None:
        computed = rounds.until_decided(study)
    else:
        computed, card = rounds.until_ranked(study, experiment.ranking)
    bar.begin("Summing up")
    summary, pairs = tables.summary_and_pairs(computed, experiment.settings.threshold)
    result = Result(
        summary,
        pairs,
        pd.DataFrame(record.problems(study), columns=["plugin", "status", "reason", "kind"]),
        tables.agreement(computed),
        measures.measures(computed),
        pictures(computed),
        record.describe_run(study),
        sample_measures=measures.sample_measures(computed),
        differences=measures.differences(computed),
        map_files=map_files(computed),
    )
    if card is not None and experiment.ranking is not None:
        result.scorecard = card.table()
        result.run["ranking"] = card.facts() | {
            "complete": experiment.ranking.complete,
            "no_shortcut": study.shortcuts.failure,
            "shortcuts": study.shortcuts.facts,
        }
    if experiment.settings.repeats == "auto":
        most = summary.groupby(["randomization", "stage"])["repeats"].max()
        for stage in result.run["stages"]:
            stage["repeats"] = int(most.get((stage["randomization"], stage["stage"]), 0))
    result.run["unmet"] = unmet_requirements(summary, result.scorecard, experiment.settings.require)
    return result
