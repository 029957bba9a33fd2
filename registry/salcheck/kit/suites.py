"""The checks of a suite. They read its file; no model is built."""

from pathlib import Path

import torch

from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError, describe, located, suggest
from salcheck.experiment import DEFAULT_PLUGINS, build_experiment
from salcheck.importing import import_object
from salcheck.inputs.paths import find_entry
from salcheck.inputs.suite_file import SuiteFile
from salcheck.kit.faults import Fault, Findings
from salcheck.plans.checked import check_plan
from salcheck.registry.discovery import Registry
from salcheck.schema import listed
from salcheck.settings import Settings

_CODE_KEYS = ("factory", "fit")
_FILE_KEYS = ("weights", "inputs", "metadata", "masks", "valid", "checkpoints", "extra_inputs")


def check_suite(name: str | Path) -> Findings:
    ready = Registry().entry_points("suite")
    if not Path(name).is_file() and str(name).lower() not in ready:
        raise SalcheckError(
            f"there is no suite file or ready suite {str(name)!r}. {suggest(name, ready)}"
        )
    findings = Findings(f"The suite {str(name)!r}", ["its keys, plugins, code and files"])
    try:
        file = SuiteFile.find(name)
        with located(file.path.name):
            _check_plugins(file)
            _check_sources(file)
            if file.keys.plan or file.keys.ablation:
                check_plan(file)
    except Exception as error:
        findings.add(Fault("suite", describe(error)))
        return findings
    if not file.keys.ablation:
        findings.notes.add(f"To try its model and data too: salcheck run {name} --dry-run")
    return findings


def _check_plugins(file: SuiteFile) -> None:
    given = {key: getattr(file.keys, key) for key in (*Settings.model_fields, *DEFAULT_PLUGINS)}
    del given["words"]  # It is checked against the samples.
    build_experiment(
        None, Data.of(torch.zeros(1, 1)), None, None, file.base, task=file.keys.task, **given
    )


def _check_sources(file: SuiteFile) -> None:
    tables = file.keys.model_dump(include={"model", "data", "training"}, exclude_none=True)
    if file.keys.data.text:  # These are then columns.
        tables["data"] = {k: v for k, v in tables["data"].items() if k not in ("masks", "valid")}
    for table, keys in tables.items():
        for key, value in keys.items():
            with located(f"{table}.{key}"):
                if key in _CODE_KEYS and not callable(import_object(value, file.base)):
                    raise SalcheckError(f"{value} is not a function or a class.")
                if key in _FILE_KEYS:
                    for path in listed(list(value.values()) if isinstance(value, dict) else value):
                        find_entry(path, file.base)
