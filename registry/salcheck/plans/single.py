"""One run of a suite under its plan."""

import json
import math
from concurrent.futures import Executor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from salcheck.errors import SalcheckError
from salcheck.experiment import Experiment
from salcheck.inputs.plan_tables import Rule
from salcheck.inputs.suite_file import SuiteFile
from salcheck.pipeline import execute
from salcheck.plans.checked import check_plan
from salcheck.plans.lock import adherence, lock_path, read_lock
from salcheck.plans.meter import Ledger, Meter
from salcheck.plans.rule import check_cell, outcome_in, outcome_words
from salcheck.plans.snapshot import hash_of, snapshot
from salcheck.plans.trainers import trainer_of_suite
from salcheck.results.folder import WORK
from salcheck.results.result import Result

ACCOUNT = Path(WORK, "budget.json")


def run_planned(file: SuiteFile, executor: Executor | None) -> Result:
    """Run a suite file that has a plan or a lock, and hold it to that."""
    file.refuse_ablation()
    if file.keys.plan is None:
        raise SalcheckError(
            f"its plan is locked in {lock_path(file).name}, but the [plan] table is gone. Put it"
            " back, or move the lock away."
        )
    arguments = file.out, file.keys.overwrite, executor, file.keys.progress
    meter, lock = Meter(file.keys.plan.budget), read_lock(lock_path(file))
    checked, suite = check_plan(file), file.suite()
    _check_run(file, suite, checked.rule)
    taken = snapshot(checked)
    deviations = (
        lock.deviations(checked, taken, trainer_of_suite(file), unsealed=True) if lock else []
    )
    earlier = _earlier_work(file.out) if file.out else []  # Read before --overwrite removes it.

    def deadline() -> float:
        if file.out:
            meter.resume(file.out / ACCOUNT)
            meter.ledger.began = min([meter.ledger.began, *earlier])
        if meter.ledger.finished == hash_of(taken):
            return math.inf  # Done within its budget before: showing it again is free.
        meter.check()
        return meter.deadline

    def additions(result: Result) -> dict[str, Any]:
        if "failed" not in set(result.problems["status"]):
            meter.ledger.finished = hash_of(taken)
        record = adherence(checked.plan, lock, deviations, taken, meter.ledger.began)
        return {"plan": record | _decision(result, checked.rule)}

    with meter.running():
        return execute(suite, *arguments, deadline, additions)


def check_planned(file: SuiteFile, experiment: Experiment) -> None:
    """Refuse a plan that the run would refuse."""
    _check_run(file, experiment, check_plan(file).rule)


def _check_run(file: SuiteFile, experiment: Experiment, rule: Rule) -> None:
    keys = file.keys
    if experiment.data.text and not keys.data.text and None in (keys.explainers, keys.metrics):
        raise SalcheckError(
            "plan: text has its own default explainers and metrics, and the plan cannot tell that"
            " these samples are text before it reads them. Name `explainers` and `metrics`."
        )
    check_cell(experiment, rule)


def _earlier_work(folder: Path) -> list[datetime]:
    """Times at which the folder was worked on, with a plan or without."""
    times = []
    with suppress(OSError, ValueError):
        times.append(Ledger.model_validate_json((folder / ACCOUNT).read_bytes()).began)
    with suppress(OSError, ValueError, LookupError, TypeError):
        run = json.loads((folder / "run.json").read_bytes())
        if "plan" not in run:
            times.append(datetime.fromisoformat(run["finished"]))
    return times


def _decision(result: Result, rule: Rule) -> dict[str, Any]:
    value, outcome = outcome_in(result, rule), outcome_words(rule)
    demand = rule.equals or f"{rule.side} {rule.bound:g}"
    if value is None:
        accepted, decision = None, f"No decision: {outcome} is undefined or was not computed."
    else:
        accepted = value == rule.equals if rule.equals else rule.beyond(value, rule.bound)
        decision = (
            f"{'Accepted' if accepted else 'Not accepted'}: {outcome} is"
            f" {value if rule.equals else format(value, 'z.4g')}; the rule asks for {demand}."
        )
    written = rule.model_dump(exclude_none=True)
    return {"rule": written, "value": value, "accepted": accepted, "decision": decision}
