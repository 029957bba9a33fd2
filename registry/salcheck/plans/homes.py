"""The folders in which an ablation keeps its trainings, and whether they can be reused."""

import json
import math
from contextlib import suppress
from pathlib import Path

from salcheck.errors import SalcheckError
from salcheck.inputs.plan_tables import Budget
from salcheck.plans.meter import Meter, read_ledger
from salcheck.plans.trainers import Trainers, changed_trainers
from salcheck.plans.training import Arm
from salcheck.saving import read_record, write_atomically

LEDGER, TRAINERS = "budget.json", "trainers.json"
TOLERANCE = 1e-3


def homes_of(work: Path, *keys: str) -> list[Path]:
    """Those of one plan, the latest first."""
    homes = {home for key in keys for home in work.glob(f"{key}*") if home.is_dir()}
    return sorted(homes, key=_number, reverse=True)


def new_home(work: Path, key: str, trainers: Trainers) -> Path:
    home = work / f"{key}-{max(map(_number, homes_of(work, key)), default=0) + 1}"
    home.mkdir()
    write_atomically(home / TRAINERS, json.dumps(trainers).encode())
    return home


def still_holds(
    home: Path, arms: dict[str, Arm], trainers: Trainers, seed: int, budget: Budget
) -> bool:
    """Whether each arm trains as it did, and its saved model of this seed is judged as it was."""
    then = read_record(home / TRAINERS)  # Version 0.1.0 kept none: the seed is trained again.
    if changed_trainers(then, trainers, TOLERANCE):
        return False
    outcomes = {run["arm"]: run for run in read_ledger(home / LEDGER).runs if run["seed"] == seed}
    for name, outcome in outcomes.items():
        arm, model = arms[name], None
        meter = Meter(budget.model_copy(update={"minutes": math.inf}))
        if then:
            with suppress(SalcheckError):  # The file is lost or damaged.
                model = arm.loaded(home / f"{name}.safetensors", seed)
        again = arm.judge(arm.trained(seed, meter) if model is None else model, seed, meter)
        if not all(_close(outcome[key], value) for key, value in again.items()):
            return False
    return True


def _number(home: Path) -> int:
    return int(home.name.partition("-")[2] or 0)


def _close(then: float | None, now: float | None) -> bool:
    if then is None or now is None:
        return then is now
    return math.isclose(then, now, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 10)
