"""Lock files, and how a run departs from one."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from salcheck.errors import SalcheckError
from salcheck.inputs.paths import reading
from salcheck.inputs.plan_tables import Plan
from salcheck.inputs.suite_file import SuiteFile
from salcheck.insulation import insulated
from salcheck.plans.arms import differing
from salcheck.plans.checked import CheckedPlan, check_plan
from salcheck.plans.rule import check_cell
from salcheck.plans.snapshot import FORMAT, Snapshot, hash_of, hashes, snapshot
from salcheck.plans.trainers import Trainers, changed_trainers, trainer_of_suite
from salcheck.plans.training import prepare_arms
from salcheck.privacy import public
from salcheck.saving import write_atomically

# Wide, as a lock is also checked on other machines, and training amplifies their rounding.
TRAINER_TOLERANCE = 0.01


class Lock(BaseModel):
    format: Literal[1, 2] = FORMAT
    locked: AwareDatetime
    hashes: dict[str, str]
    snapshot: Snapshot
    trainers: Trainers = {}
    earlier: list[Lock] = []

    @property
    def when(self) -> str:
        return f"{self.locked.astimezone(UTC):%Y-%m-%d %H:%M} UTC"

    def deviations(
        self, checked: CheckedPlan, taken: Snapshot, trainers: Trainers, unsealed: bool = False
    ) -> list[str]:
        if self.format != FORMAT:
            taken = snapshot(checked, self.format, unsealed)
        lines = []
        for part, now in taken.items():
            then = self.snapshot.get(part, {})
            for key in differing(then, now):
                plugin = key.partition("]")[0] + "].name"
                if part in ("code", "data"):
                    if "[" not in key or (key in then and key in now):
                        lines.append(f"changed: {key}")
                elif "[" not in key or (plugin in then) == (plugin in now):
                    was, value = (_shown(public({key: each.get(key)})[key]) for each in (then, now))
                    lines.append(f"{key}: was {was}, is {value}")
        changed = changed_trainers(self.trainers, trainers, TRAINER_TOLERANCE)
        lines += [f"changed: what a short training of the {name} gives" for name in changed]
        return [public(line) for line in dict.fromkeys(lines)]


def lock_path(file: SuiteFile) -> Path:
    """Beside the suite file. An installed package is not the user's to write in."""
    folder = Path("salcheck-results") if file.is_ready else file.base
    return folder / f"{file.path.stem}.lock.json"


def read_lock(path: Path) -> Lock | None:
    if not path.exists():
        return None
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
    try:
        lock = Lock.model_validate_json(text)
    except ValidationError:
        lock = None
    if lock is None or lock.hashes != _hashes(lock.snapshot, lock.trainers):
        raise SalcheckError(
            f"{path} was edited, is damaged or is from a newer salcheck. Restore it, or move it"
            " away and lock again."
        )
    return lock


def lock_plan(file: SuiteFile, amend: bool = False) -> tuple[Path, Lock]:
    """Validate a plan as far as that leaves the test split unread, and lock it."""
    with insulated():
        checked, path = check_plan(file), lock_path(file)
        if checked.arms:
            trainers = {name: arm.trainer() for name, arm in prepare_arms(checked).items()}
        else:
            trainers = trainer_of_suite(file)
            if not checked.sealed:
                check_cell(file.suite(), checked.rule)
        return path, _write_lock(path, checked, trainers, amend)


def _write_lock(path: Path, checked: CheckedPlan, trainers: Trainers, amend: bool) -> Lock:
    """A lock that already says the same keeps its date. An amended one keeps those before it."""
    taken, earlier = snapshot(checked), []
    if old := read_lock(path):
        if not (changes := old.deviations(checked, taken, trainers)):
            return old
        if not amend:
            raise SalcheckError(
                f"it differs from what was locked on {old.when}:\n  " + "\n  ".join(changes) + "\n"
                "Run it as it is, with these listed as deviations, or pass --amend, which keeps"
                " the earlier lock on record."
            )
        earlier = [*old.earlier, old.model_copy(update={"earlier": []})]
    lock = Lock(
        locked=datetime.now(UTC),
        hashes=_hashes(taken, trainers),
        snapshot=taken,
        trainers=trainers,
        earlier=earlier,
    )
    try:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, lock.model_dump_json(indent=1).encode())
    except OSError as error:
        raise SalcheckError(f"cannot write {path}: {error.strerror}.") from error
    return lock


def adherence(
    plan: Plan, lock: Lock | None, deviations: list[str], taken: Snapshot, began: datetime
) -> dict[str, Any]:
    """The plan as a result records it. `began` is when the first of that result's work did."""
    if lock is None:
        statement = "The plan was not locked, so nothing shows that it came before the result."
    else:
        if began < lock.locked:
            deviations = [*deviations, "the work in this folder began before the plan was locked"]
        verb = "deviated from" if deviations else "followed"
        amended = f" (amendment {len(lock.earlier)})" if lock.earlier else ""
        statement = f"The run {verb} the plan locked on {lock.when}{amended}."
    return plan.model_dump(exclude={"rule"}, exclude_none=True) | {
        "statement": statement,
        "deviations": deviations,
        "followed": None if lock is None else not deviations,
        "hashes": lock.hashes if lock and not deviations else hashes(taken),
    }


def _hashes(taken: Snapshot, trainers: Trainers) -> dict[str, str]:
    return hashes(taken) | ({"trainers": hash_of(trainers)} if trainers else {})


def _shown(value: Any) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)
