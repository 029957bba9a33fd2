"""The description of a run that goes into `run.json`."""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import salcheck
from salcheck.digest import digest
from salcheck.engine.setup import Setup
from salcheck.engine.study import Study
from salcheck.experiment import DEFAULT_PLUGINS
from salcheck.sources import code_of

LIBRARIES = ("torch", "numpy", "captum", "shap", "skimage", "scipy", "timm", "transformers")
# Accuracy is near chance below this share of the way from chance to 1.
NEAR_CHANCE = 0.15


def identity(setup: Setup) -> dict[str, str]:
    return {
        "weights": digest(setup.template.state_dict(), other=code_of),
        "data": setup.data.hash(),
    }


def warnings_about(setup: Setup) -> Iterator[str]:
    head = setup.network.head
    if setup.accuracy is not None:
        (accuracy, count), chance = setup.accuracy, 1 / head.classes
        if accuracy < chance + NEAR_CHANCE * (1 - chance):
            yield (
                f"The model's accuracy on {count} samples is {accuracy:.0%}, near chance"
                f" ({chance:.1%}). Likely causes: wrong weights, wrong preprocessing, or another"
                " class order. Verdicts about such a model mean little."
            )
    if "probabilities" in head.explained:
        yield f"What was explained: {head.explained}."


def _findings(setup: Setup) -> Iterator[str]:
    """What the experiments on the model have changed about the run."""
    network, anatomy = setup.network, setup.network.anatomy
    yield from network.notes
    if anatomy.dead_ends:
        names = ", ".join(anatomy.dead_ends[:5]) + ", ..." * (len(anatomy.dead_ends) > 5)
        yield f"These modules do not reach the explained output, and are in no stage: {names}."
    if anatomy.cut:
        yield f"A part of the gradient is missing: {anatomy.cut.cause}."
    first = setup.rows(0, min(8, setup.chunk_rows))
    if first.valid is not None and not first.valid.all():
        why = "are not `valid`" if setup.data.valid else "are ignored by the model"
        share = 1 - float(first.valid.float().mean())
        yield f"Some positions {why}, and count for nothing: {share:.1%} in the first samples."


def describe_run(study: Study) -> dict[str, Any]:
    suite, setup, network = study.suite, study.setup, study.setup.network
    names, notes = setup.data.names, study.store.notes
    plugins = {key: [p.record() for p in getattr(suite, key)] for key in DEFAULT_PLUGINS}
    for entry, plugin in zip(plugins["explainers"], suite.explainers, strict=True):
        entry |= {"signed": plugin.traits.signed} | notes.get(study.keys.get(plugin, ""), {})
    for entry, plugin in zip(plugins["metrics"], suite.metrics, strict=True):
        entry["distance"] = plugin.traits.distance
    for entry, plugin in zip(plugins["measures"], suite.measures, strict=True):
        entry["lower_is_better"] = plugin.traits.lower_is_better
    pictured = [int(setup.samples[row]) for row in study.job.pictured]
    shown = {int(setup.targets[row]) for row in study.job.pictured}
    learned = set(setup.maker.everything)
    return {
        "name": suite.name,
        "suite": plugins | suite.settings.model_dump(mode="json") | suite.sources,
        "model": {
            "class": type(setup.template).__name__,
            "parameters": sum(p.numel() for p in setup.template.parameters()),
            "classes": network.head.classes,
            "explained": network.head.explained,
            "layers": [layer.name for layer in network.layers],
            "findings": list(_findings(setup)),
            "constant_buffers": [name for name in network.trained if name not in learned],
        },
        "data": {
            "samples": len(setup.data.inputs),
            "groups": int(setup.data.groups.max()) + 1,
            "shape": list(setup.data.inputs.shape),
            "channel_axis": network.channel_axis,
            "accuracy": setup.accuracy and setup.accuracy[0],
            "sample_names": {
                str(i if names.ids is None else names.ids[i]): names.samples[i]
                for i in pictured
                if names.samples
            },
            "class_names": {str(i): n for i, n in enumerate(names.classes or ()) if i in shown},
            "feature_names": names.features,
        },
        "stages": [trial.record() for trial in study.trials],
        "execution": {
            "device": str(network.device),
            "path": notes.get("path", network.path),
            "rows": network.rows,
            "chance_draws": study.job.chance_draws,
        },
        "versions": {"salcheck": salcheck.__version__, "python": platform.python_version()}
        | {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules},
        "warnings": list(warnings_about(setup)),
    }
