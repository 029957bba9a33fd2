"""Validates a plan as far as that leaves the test split unread, and locks it."""

from pathlib import Path

from salcheck.inputs.suite_file import SuiteFile
from salcheck.pipeline import insulated
from salcheck.plans.checked import check_plan
from salcheck.plans.lock import Lock, lock_path, write_lock
from salcheck.plans.rule import check_cell
from salcheck.plans.trainers import trainer_of_suite
from salcheck.plans.training import prepare_arms


def lock_plan(file: SuiteFile, amend: bool = False) -> tuple[Path, Lock]:
    with insulated():
        checked, path = check_plan(file), lock_path(file)
        if checked.arms:
            trainers = {name: arm.trainer() for name, arm in prepare_arms(checked).items()}
        else:
            trainers = trainer_of_suite(file)
            if not checked.sealed:
                check_cell(file.suite(), checked.rule)
        return path, write_lock(path, checked, trainers, amend)
