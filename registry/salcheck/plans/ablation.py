"""Takes an ablation from its plan to its decision, and then once to the test split."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import salcheck
from salcheck.engine.progress import Progress
from salcheck.errors import BudgetSpent, SalcheckError, located
from salcheck.inputs.suite_file import SuiteFile
from salcheck.insulation import insulated
from salcheck.plans.checked import check_plan
from salcheck.plans.homes import LEDGER, homes_of, new_home, still_holds
from salcheck.plans.lock import adherence, lock_path, read_lock
from salcheck.plans.meter import Meter, read_ledger
from salcheck.plans.paired import decide
from salcheck.plans.snapshot import Snapshot, hash_of, snapshot
from salcheck.plans.training import Arm, prepare_arms
from salcheck.report.ablation import as_page
from salcheck.results.claim import ABLATION, ABLATION_FILES, claimed
from salcheck.results.folder import DECISION
from salcheck.results.ownership import OwnFiles
from salcheck.saving import read_record, write_atomically

Decision = dict[str, Any]


def ablate(file: SuiteFile, out: Path) -> Decision:
    """Run the ablation into a folder, or show the result that the folder has recorded for it."""
    ablation, bar = file.keys.ablation, Progress()
    if ablation is None:
        raise SalcheckError(
            "it has no [ablation]. Add one with a baseline and a treatment, or use `salcheck run`."
        )
    with insulated(), bar.shown(file.keys.progress):
        checked, lock = check_plan(file), read_lock(lock_path(file))
        meter = Meter(checked.plan.budget)
        arms, taken = prepare_arms(checked), snapshot(checked)
        seeds = [file.keys.seed + index for index in range(ablation.seeds)]
        trainers = {name: arm.trainer() for name, arm in arms.items()}
        with claimed(out, ABLATION, file.keys.overwrite) as claim:
            keys = _study_key(taken), _study_key(snapshot(checked, lock_format=1))
            homes = homes_of(claim.work, *keys)
            # Read before --overwrite removes any.
            began = [read_ledger(each / LEDGER).began for each in homes]
            claim.begin()
            usable = (
                h for h in homes if still_holds(h, arms, trainers, seeds[0], checked.plan.budget)
            )
            home = None if file.keys.overwrite else next(usable, None)
            home = home or new_home(claim.work, keys[0], trainers)
            reused_runs = len(read_ledger(home / LEDGER).runs)
            if not (repeated := (home / DECISION).exists()):
                OwnFiles(out).remove(ABLATION_FILES)  # An earlier decision stays in its own home.
                deviations = lock.deviations(checked, taken, trainers) if lock else []
                meter.resume(home / LEDGER)
                meter.ledger.began = min([meter.ledger.began, *began])
                with meter.running():
                    _train_all(arms, seeds, meter, home, bar)
                sizes = {name: arm.parameters for name, arm in arms.items()}
                decision = decide(checked, sizes, seeds, meter.ledger.runs) | {
                    "name": file.path.stem,
                    "plan": adherence(checked.plan, lock, deviations, taken, meter.ledger.began),
                    "used": {"minutes": meter.seconds / 60, "runs": len(meter.ledger.runs)},
                    "versions": {"salcheck": salcheck.__version__, "torch": torch.__version__},
                }
                decision |= _test(decision, arms, ablation.held_out, home)
                write_atomically(home / DECISION, json.dumps(decision, indent=1).encode())
            return _publish(home, out, reused_runs) | {"repeated": repeated}


def _study_key(taken: Snapshot) -> str:
    """Without the budget, so that a raised one goes on with the finished runs."""
    plan = {k: v for k, v in taken["plan"].items() if not k.startswith("plan.budget.")}
    return hash_of(taken | {"plan": plan})


def _train_all(
    arms: dict[str, Arm], seeds: list[int], meter: Meter, home: Path, bar: Progress
) -> None:
    runs = meter.ledger.runs
    bar.begin("Training", len(seeds) * len(arms))
    for seed, (name, arm) in product(seeds, arms.items()):
        bar.describe(f"Training the {name} arm, seed {seed}")
        tried = [run["value"] for run in runs if (run["arm"], run["seed"]) == (name, seed)]
        while tried in ([], [None]):
            meter.check()
            if meter.budget.runs and len(runs) >= meter.budget.runs:
                raise BudgetSpent(
                    "the budget of runs is spent, as some gave NaN and were repeated."
                )
            with located(f"the {name} arm, seed {seed}"):
                model = arm.trained(seed, meter)
                outcome = arm.judge(model, seed, meter)
            if seed == seeds[0]:
                state = {k: v.cpu().contiguous().clone() for k, v in model.state_dict().items()}
                write_atomically(home / f"{name}.safetensors", safetensors.torch.save(state))
            tried.append(outcome["value"])
            runs.append({"arm": name, "seed": seed, "attempt": len(tried), **outcome})
            meter.save()
        bar.advance(1)
    meter.check()


def _test(decision: Decision, arms: dict[str, Arm], splits: list[str], home: Path) -> Decision:
    """Score the chosen arm's model of the first seed: picking the best seed would flatter it."""
    if (chosen := decision["chosen"]) is None:
        return {"test": {}, "weights": None, "look": None, "second_look": False}
    arm, weights = arms[chosen], home / f"{chosen}.safetensors"
    model = arm.loaded(weights, decision["seeds"][0])
    earlier = _other_looks(home)
    return {
        "test": {split: arm.score(model, split) for split in splits},
        "weights": weights.relative_to(home.parent.parent).as_posix(),
        "look": len(earlier) + 1,
        "second_look": bool(earlier),
    }


def _other_looks(home: Path) -> list[Decision]:
    """The decisions after which other runs in this folder read the test split."""
    others = [_read(path) for path in home.parent.glob(f"*/{DECISION}") if path.parent != home]
    kept = ("look", "decision", "rule", "test")
    looks = [{key: other[key] for key in kept} for other in others if other["test"]]
    return sorted(looks, key=lambda look: look["look"])


def _publish(home: Path, out: Path, reused_runs: int) -> Decision:
    decision = _read(home / DECISION)
    decision |= {"other_looks": _other_looks(home), "reused_runs": reused_runs}
    own = OwnFiles(out)
    own.write(DECISION, json.dumps(decision, indent=1).encode())
    own.write("report.html", as_page(decision).encode())
    return decision


def _read(path: Path) -> Decision:
    if not (decision := read_record(path)):
        raise SalcheckError(f"{path} is damaged. Choose another folder.")
    return decision
