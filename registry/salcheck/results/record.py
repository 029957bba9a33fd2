"""The description of a run that goes into `run.json`."""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import salcheck
from salcheck.data.columns import are_classes
from salcheck.digest import digest
from salcheck.engine.setup import Setup
from salcheck.engine.study import Study
from salcheck.experiment import DEFAULT_PLUGINS
from salcheck.sources import code_of

LIBRARIES = ("torch", "numpy", "captum", "shap", "skimage", "scipy", "timm", "transformers")
# Accuracy is near chance below this share of the way from chance to 1.
NEAR_CHANCE = 0.15


def identity(setup: Setup) -> dict[str, str]:
    weights = setup.runner.template.state_dict()
    return {"weights": digest(weights, other=code_of), "data": setup.data.hash()}


def warnings_about(setup: Setup) -> Iterator[str]:
    found, labels, runner = setup.quality, setup.data.labels, setup.runner
    if found is not None and labels is not None:
        has_classes = found.name == "accuracy" and are_classes(labels) and runner.anatomy.choices
        chance = 1 / runner.anatomy.choices if has_classes else 0
        if found.value < chance + NEAR_CHANCE * (1 - chance):
            figure = f"accuracy on {found.samples} samples is {found.value:.0%}, near chance"
            figure += f" ({chance:.1%})"
            if found.name == "r2":
                figure = (
                    f"R² on {found.samples} samples is {found.value:.2f}, and a constant's is 0"
                )
            yield (
                f"The model's {figure}. Likely causes: wrong weights,"
                f" wrong preprocessing, or {'another class order' if chance else 'other labels'}."
                " Verdicts about such a model mean little."
            )
    if (text := setup.data.text) is not None and text.truncated:
        yield (
            f"{len(text.truncated)} of {len(text.words)} texts were cut to {text.words.shape[1]}"
            " tokens. The model did not see the rest, and the maps do not cover it."
        )
    if runner.ignores_padding is False:
        yield (
            "The model's output changes with the padding, so a sample's map depends on the longest"
            " text. Let the model take an `attention_mask`."
        )
    if runner.anatomy.left_on_cpu:
        yield runner.anatomy.left_on_cpu
    if "probabilities" in runner.head.explained:
        yield f"What was explained: {runner.head.explained}."


def problems(study: Study) -> list[tuple[str, str, str, str]]:
    """The label, status, reason and kind of each plugin that lost cells."""
    found = [
        (plugin.label, *problem, plugin.where.partition("s[")[0])
        for plugin, problem in study.problems.items()
    ]
    reason = "its magnitude view: with a single logit, the other class is only the negative."
    flipped = (each.randomization.label for each in study.stages if each.only_flips_sign)
    for measure, maps in study.gaps():
        lacking = f"for {maps.label}: it explains other inputs, and these maps were made elsewhere."
        found.append((measure.label, "skipped", lacking, "measure"))
    return [(label, "skipped", reason, "randomization") for label in flipped] + found


def describe_run(study: Study) -> dict[str, Any]:
    setup, job = study.setup, study.job
    experiment, runner, names = setup.experiment, setup.runner, setup.data.names
    anatomy, task = runner.anatomy, runner.task
    pictured = [int(setup.indices[row]) for row in job.pictured]
    shown = {int(setup.targets[row]) for row in job.pictured}
    learned = set(setup.maker.everything)
    return {
        "name": experiment.name,
        "suite": _plugins(study) | experiment.settings.model_dump(mode="json") | experiment.sources,
        "task": task.plugin.record() | {"target": task.traits.target},
        "model": {
            "class": type(runner.template).__name__,
            "parameters": sum(p.numel() for p in runner.template.parameters()),
            "classes": anatomy.choices if task.traits.target in ("class", "label") else None,
            "explained": runner.head.explained,
            "layers": [layer.name for layer in anatomy.layers],
            "findings": [*anatomy.findings(), *_about_positions(setup)],
            "constant_buffers": [name for name in runner.trained if name not in learned],
        },
        "data": {
            "samples": len(setup.data.inputs),
            "groups": int(setup.data.groups.max()) + 1,
            "shape": list(setup.data.inputs.shape),
            "channel_axis": anatomy.channel_axis,
            "accuracy": None,
            **({setup.quality.name: setup.quality.value} if setup.quality else {}),
            "sample_names": {
                str(i if names.ids is None else names.ids[i]): names.samples[i]
                for i in pictured
                if names.samples
            },
            "class_names": {str(i): n for i, n in enumerate(names.classes or ()) if i in shown},
            "feature_names": names.features,
            **_about_text(setup, shown),
        },
        "stages": [each.record() for each in study.stages],
        "execution": {
            "device": str(anatomy.device),
            "path": study.store.notes.get("path", runner.path),
            "rows": runner.rows,
            "chance_draws": job.chance_draws,
        },
        "versions": {"salcheck": salcheck.__version__, "python": platform.python_version()}
        | {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules},
        "warnings": list(warnings_about(setup)),
    }


def _plugins(study: Study) -> dict[str, list[dict[str, Any]]]:
    declared = {
        "explainers": ("signed", "ignores_target"),
        "metrics": ("distance",),
        "measures": ("lower_is_better", "costly"),
    }
    found: dict[str, list[dict[str, Any]]] = {role: [] for role in DEFAULT_PLUGINS}
    for role, entries in found.items():
        for plugin in getattr(study.setup.experiment, role):
            entries.append(entry := plugin.record())
            entry |= {trait: getattr(plugin.traits, trait) for trait in declared.get(role, ())}
            if layers := sorted(filter(None, study.job.places.get(study.keys.get(plugin, ""), ()))):
                entry["layers"] = layers
    found["maps"] = [
        {"label": each.label, "signed": each.traits.signed, "hash": each.options["content"]}
        for each in study.plugins["imported"]
    ]
    return found


def _about_text(setup: Setup, targets: set[int]) -> dict[str, Any]:
    if (text := setup.data.text) is None:
        return {}
    ids, entry = setup.data.names.ids, setup.runner.head.entry
    cut = [int(index if ids is None else ids[index]) for index in text.truncated or ()]
    shifts = None if text.shifts is None else text.shifts.numpy()[setup.indices].tolist()
    found: dict[str, Any] = {
        "text": {"embedding": entry.embedding, "truncated": cut, "shifts": shifts}
    }
    if entry.last_token:
        found["class_names"] = {str(token): text.name_of(token) for token in targets}
    return found


def _about_positions(setup: Setup) -> Iterator[str]:
    valid = setup.samples(0, min(2, setup.chunk_rows)).valid
    if valid is not None and not valid.all() and setup.data.text is None:
        why = "are not `valid`" if setup.data.valid else "cannot move the explained score"
        share = 1 - float(valid.float().mean())
        yield f"Some positions {why}, and count for nothing: {share:.1%} in the first samples."
