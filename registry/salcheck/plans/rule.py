"""A decision rule met with its suite: the cell that it names, and that cell's value."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from salcheck.errors import SalcheckError, suggest
from salcheck.experiment import DEFAULT_PLUGINS, FOR_TEXT, Experiment, Plugins
from salcheck.inputs.plan_tables import Rule
from salcheck.inputs.suite_file import SuiteFile
from salcheck.pipeline import preview
from salcheck.registry.plugin import Plugin, Resolver
from salcheck.results.result import Result
from salcheck.stats.overview import worst_stages

_CELL = ("explainer", "view", "randomization", "stage", "metric", "measure")


def plugins_of(file: SuiteFile) -> dict[str, list[Plugin]]:
    resolver = Resolver(file.base)
    given = {key: getattr(file.keys, key) for key in DEFAULT_PLUGINS}
    usual = DEFAULT_PLUGINS | (FOR_TEXT if file.keys.data.text else {})
    tasks = {"tasks": [resolver.one("task", file.keys.task)]} if file.keys.task else {}
    return tasks | {
        key: resolver.many(key[:-1], usual[key] if specs is None else specs)
        for key, specs in given.items()
    }


def completed(rule: Rule, file: SuiteFile) -> Rule:
    """The rule with its names checked. One that it leaves out must be the suite's only choice."""
    if rule.outcome == "accuracy":
        return rule
    plugins = {key[:-1]: listed for key, listed in plugins_of(file).items()}
    known = {kind: [plugin.label for plugin in listed] for kind, listed in plugins.items()}
    known["view"] = list(file.keys.views)
    if rule.measure and not rule.randomization and not file.keys.ablation:
        known["explainer"] += file.keys.maps
    needed = ["explainer"] if rule.measure else ["explainer", "randomization", "metric"]
    found = {}
    for kind in (kind for kind in _CELL if kind in known):
        name, labels = getattr(rule, kind), known[kind]
        if name is None and kind in needed:
            if len(labels) != 1:
                raise SalcheckError(f"plan.rule.{kind}: name one of: {', '.join(labels)}.")
            found[kind] = labels[0]
        elif name is not None and name not in labels:
            raise SalcheckError(
                f"plan.rule.{kind}: the suite has no {name!r}. {suggest(name, labels)}"
            )
    rule = rule.model_copy(update=found)
    for explainer in _only(plugins["explainer"], rule.explainer):
        _check_view(rule, explainer.traits.signed, plugins["measure"])
    return rule


def _check_view(rule: Rule, is_signed: bool, measures: Sequence[Plugin]) -> None:
    if rule.view == "signed" and not is_signed:
        raise SalcheckError(
            f'plan.rule.view: the maps of {rule.explainer} are never negative. Use "magnitude".'
        )
    needs_sign = any(each.traits.needs_sign for each in _only(measures, rule.measure))
    if rule.view == "magnitude" and is_signed and needs_sign:
        raise SalcheckError(f'plan.rule.view: {rule.measure} needs the sign. Use "signed".')


def _only(plugins: Sequence[Plugin], label: str | None) -> Plugins:
    return tuple(plugin for plugin in plugins if plugin.label == label)


def narrowed(suite: Experiment, rule: Rule) -> Experiment:
    """The part of a suite that the rule reads. A signed verdict looks at all metrics."""
    return replace(
        suite,
        explainers=_only(suite.explainers, rule.explainer),
        randomizations=_only(suite.randomizations, rule.randomization),
        measures=_only(suite.measures, rule.measure),
        maps={label: maps for label, maps in suite.maps.items() if label == rule.explainer},
        settings=suite.settings.model_copy(
            update={"require": [], "pictures": 0, "keep_maps": "none"}
        ),
    )


def check_cell(suite: Experiment, rule: Rule) -> None:
    """Refuse a rule whose cell this model and data would not give."""
    seen = preview(narrowed(suite, rule))
    for label, _, reason in seen["problems"]:
        if label in cell_of(rule).values():
            raise SalcheckError(f"plan.rule: it reads {label}, which does not run here: {reason}")
    stages = [stage["stage"] for stage in seen["stages"]]
    if rule.stage is not None and rule.stage not in stages:
        raise SalcheckError(
            f"plan.rule.stage: there is no stage {rule.stage!r}. {suggest(rule.stage, stages)}"
        )
    is_costly = any(each.traits.costly for each in _only(suite.measures, rule.measure))
    if is_costly and rule.stage not in (None, *stages[-1:]):
        raise SalcheckError(
            f"plan.rule.stage: {rule.measure} is costly, so it is taken only at the last stage,"
            f" {stages[-1]!r}. Name that one, or none."
        )
    for maps in seen["suite"]["maps"]:
        _check_view(rule, maps["signed"], suite.measures)


def cell_of(rule: Rule) -> dict[str, str]:
    return {key: name for key in _CELL if (name := getattr(rule, key)) is not None}


def outcome_in(result: Result, rule: Rule) -> Any:
    """The number or verdict that the rule reads; None where it is undefined."""
    names, rows = cell_of(rule), result.measures if rule.measure else result.summary
    for column, name in ({"randomization": "none"} | names).items():
        rows = rows[rows[column] == name]
    if rows.empty:
        return None
    row = rows.iloc[-1] if rule.measure else worst_stages(rows).iloc[0]
    value = row[rule.outcome]
    if row.get("verdict") == "undefined" or value is None:
        return None
    return value if isinstance(value, str) else None if math.isnan(value) else float(value)


def outcome_words(rule: Rule) -> str:
    if rule.outcome == "accuracy":
        return "accuracy"
    names = cell_of(rule)
    if rule.randomization:
        names["stage"] = f"stage {rule.stage}" if rule.stage else "its worst stage"
        if rule.measure and not rule.stage:
            names["stage"] = "its last stage"
    return f"{rule.outcome} ({', '.join(names[key] for key in _CELL if key in names)})"
