"""All that a plan commits to, as plain values: what a lock holds, and a run is compared with."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from salcheck.data.dataset import Data
from salcheck.digest import digest
from salcheck.engine.setup import Setup
from salcheck.errors import located
from salcheck.experiment import DEFAULT_PLUGINS
from salcheck.importing import import_object
from salcheck.inputs.paths import find_entry
from salcheck.inputs.suite_file import SuiteFile, data_of
from salcheck.inputs.text_samples import reader_for
from salcheck.plans import first_format
from salcheck.plans.arms import flattened
from salcheck.plans.checked import CheckedPlan
from salcheck.plans.rule import plugins_of
from salcheck.plans.splits import file_hash
from salcheck.privacy import public
from salcheck.registry.plugin import plain
from salcheck.saving import checksum
from salcheck.sources import code_of, file_of, files_hash, is_own, source_hash

Snapshot = dict[str, dict[str, Any]]
"""`plan` and `suite` hold settings by their keys; `code` and `data` hold hashes by name."""

FORMAT: Final = 2
FREE_KEYS = {"device", "batch_size", "out", "overwrite", "progress", "keep_maps"}


def snapshot(checked: CheckedPlan, lock_format: int = FORMAT, unsealed: bool = False) -> Snapshot:
    """A lock of format 1 is compared with a snapshot of just what that format recorded.

    A default that has changed for tables shows only where the samples may be read: in a run, which
    has them `unsealed`, or if they are no test split.
    """
    file, planned = checked.file, {"plan", "ablation"}
    first = lock_format == 1
    code_hash = first_format.code_hash if first else source_hash

    def written(**which: Any) -> dict[str, Any]:
        return flattened(file.keys.model_dump(mode="json", exclude_defaults=True, **which))

    def is_table() -> bool:
        if checked.sealed and not checked.arms and not unsealed:
            return False
        return Setup(checked.arms.get("baseline", file).suite()).runner.anatomy.is_table

    suite, code = written(exclude={*FREE_KEYS, *planned, *DEFAULT_PLUGINS}), {}
    for key, plugins in plugins_of(file).items():
        suite[key] = [first_format.label_of(p) if first else p.label for p in plugins]
        for plugin, label in zip(plugins, suite[key], strict=True):
            options = first_format.options_of(plugin, is_table) if first else plain(plugin.options)
            own = {"name": plugin.name, "repeats": plugin.repeats, **options}
            suite |= flattened(own, f"{key}[{label}].")
            if not first:
                versions = (f"{p.package} {p.version}" for p in plugin.with_inner() if p.package)
                suite[f"{key}[{plugin.label}] is from"] = ", ".join(dict.fromkeys(versions))
                code[f"the code of {key}[{plugin.label}]"] = hash_of(
                    [p.source_hash() for p in plugin.with_inner()]
                )
            elif not plugin.package:
                code[f"the code of {plugin.label}"] = code_hash(plugin.target)
    for label, name in file.keys.maps.items():
        code[f"the maps {label}"] = file_hash(find_entry(name, file.base)[0])
    for name, arm in (checked.arms or {"model": file}).items():
        code |= _model_hashes(arm, name, not checked.arms, code_hash)
    taken = {"plan": written(include=planned), "suite": suite, "code": code, "data": _data(checked)}
    hidden = {part: public(taken[part], paths=False) for part in ("plan", "suite")}
    as_stored: Snapshot = json.loads(json.dumps(taken if first else taken | hidden))
    return as_stored


def hash_of(value: Any) -> str:
    return checksum(json.dumps(value, sort_keys=True).encode())


def hashes(taken: Snapshot) -> dict[str, str]:
    return {part: hash_of(values) for part, values in taken.items()}


def load_samples(file: SuiteFile, **changes: Any) -> Data:
    """The suite's samples, with these changes to [data]."""
    return data_of(file.load(file.keys.data.model_copy(update=changes)))


def _model_hashes(
    file: SuiteFile, name: str, trained: bool, code_hash: Callable[[Any], str]
) -> dict[str, str]:
    model, training, found = file.keys.model, file.keys.training, {}
    if trained or model.weights or model.hub:
        found[f"the weights of the {name}"] = digest(file.model.model.state_dict(), other=code_of)
    if (model.hub or model.tokenizer) and (tokenizer := file.model.tokenizer) is not None:
        found[f"the vocabulary of the {name}"] = hash_of(tokenizer.get_vocab())
    for key, reference in (
        ("model.factory", model.factory),
        ("training.fit", training and training.fit),
    ):
        if reference:
            with located(key):
                target = import_object(reference.replace("\\", "/"), file.base)
            found[f"the code of {reference}"] = code_hash(target)
    for checkpoint in training.checkpoints if training else ():
        found[f"the checkpoint {checkpoint}"] = file_hash(file.base / checkpoint)
    return found


def _data(checked: CheckedPlan) -> dict[str, str]:
    file = checked.arms.get("baseline", checked.file)
    found = {"the splits, groups, labels or test files": checked.splits.hash(checked.sealed)}
    if checked.arms or not checked.sealed:
        data = load_samples(file, limit=None) if checked.arms else load_samples(file)
        found["the samples that the rule reads"] = _samples_hash(data)
    if checked.sealed and (reference := file.keys.data.factory):
        # Only its own file: following its names could lead into the sealed samples.
        factory = import_object(reference.replace("\\", "/"), file.base)
        module = sys.modules.get(getattr(factory, "__module__", ""))
        own = [Path(path)] if is_own(module) and (path := file_of(module)) else []
        found[f"the code of {reference}"] = files_hash(own)
    if file.keys.training and (given := file.training()).inputs is not None:
        read = reader_for(file.model, file.keys.data)
        data = read(given.inputs, given.labels, given.groups, None, given.extra_inputs)
        found["the training samples"] = _samples_hash(data)
    return found


def _samples_hash(data: Data) -> str:
    labels = None if data.labels is None else data.labels.tolist()
    return hash_of([data.hash(), labels, data.groups.tolist(), data.masks and data.masks.hash])
