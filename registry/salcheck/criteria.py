"""The plugins of a ranking: the explainers that it tries, and what it judges them by."""

from dataclasses import replace
from functools import partial
from typing import Any

from salcheck.contracts import Traits
from salcheck.data.dataset import Data
from salcheck.errors import NotApplicable, SalcheckError
from salcheck.registry.options import parameters
from salcheck.registry.plugin import Plugin, Resolver, plain

MOST_PASSES = 300
TOO_COSTLY = f"it takes over {MOST_PASSES} passes for a map. Name it in `explainers` to try it."


def installed_explainers(resolver: Resolver, data: Data) -> list[Plugin]:
    """Those that need no option. One that is broken or costly is skipped, with that reason.

    Zero is no neutral value in a table's raw columns, so there the mean is tried as a baseline too.
    """
    found, is_raw = [], _has_raw_columns(data)
    for name in resolver.registry.entry_points("explainer"):
        try:
            target = resolver.registry.load("explainer", name)[0]
            if any(option.default is option.empty for option in parameters(target).values()):
                continue
            plugin = resolver.one("explainer", name)
            found.append(_skipped(name, TOO_COSTLY) if plugin.traits.costly else plugin)
            is_ours = plugin.package == "salcheck" and not plugin.traits.costly
            if is_raw and is_ours and "baseline" in plugin.options:
                spec = {"name": name, "label": f"{name}(baseline=mean)", "baseline": "mean"}
                found.append(resolver.one("explainer", spec))
        except SalcheckError as error:
            found.append(_skipped(name, str(error)))
    # Of rows that are equal in all else, the first is recommended, so the plainer name leads.
    return sorted(found, key=lambda plugin: (len(plugin.name), plugin.name))


def criteria(
    plugins: dict[str, Any], data: Data, resolver: Resolver
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The randomizations and measures with what the user has not listed, and the chosen labels."""
    listed: dict[str, list[Plugin]] = {
        "randomization": [*plugins["randomizations"]],
        "measure": [*plugins["measures"]],
    }

    def chosen(kind: str, name: str) -> Plugin:
        if not any(plugin.name == name for plugin in listed[kind]):
            listed[kind].append(resolver.one(kind, name, f"{kind}s[{len(listed[kind])}]"))
        return next(plugin for plugin in listed[kind] if plugin.name == name)

    faithfulness = chosen("measure", "faithfulness")
    labels: dict[str, Any] = {
        "cascading": chosen("randomization", "cascading").label,
        "faithfulness": faithfulness.label,
        "instability": chosen("measure", "instability").label,
        "localization": chosen("measure", "mass_in_mask").label if data.masks else None,
        "fills": {},
    }
    usual = ["mean", "sample"]
    if data.text is not None:
        usual = [name for name in ("mask", "unknown") if name in data.text.specials]
    fills = faithfulness.options["fills"] or usual
    for fill in fills if len(fills) > 1 else ():
        label = labels["fills"][str(plain(fill))] = f"{faithfulness.label} ({plain(fill)})"
        options = faithfulness.options | {"fills": [fill]}
        listed["measure"].append(replace(faithfulness, label=label, options=options))
    return {f"{kind}s": tuple(each) for kind, each in listed.items()}, labels


def _has_raw_columns(data: Data) -> bool:
    if data.text is not None or len(data.inputs.shape) > 1 or len(data.inputs) < 2:
        return False
    rows = data.inputs.read(data.inputs.spread(256, 0)).double()
    return bool((rows.mean(0).abs() > rows.std(0)).any())


def _skipped(name: str, reason: str) -> Plugin:
    return Plugin("explainer", name, name, partial(_decline, reason), {}, Traits(), "explainer")


def _decline(reason: str, batch: object) -> None:
    raise NotApplicable(reason)
