"""Tries a plugin against its contract."""

from typing import Any

from salcheck.errors import NotApplicable, OptionError, SalcheckError
from salcheck.insulation import insulated
from salcheck.kit.cases import own_case, small_cases, task_cases
from salcheck.kit.faults import Fault, Findings
from salcheck.kit.results import check_results
from salcheck.kit.stages import check_stages
from salcheck.kit.suites import check_suite
from salcheck.kit.tasks import check_task
from salcheck.registry.catalogue import checked_kind
from salcheck.registry.plugin import Resolver


def check(
    kind: str, plugin: Any, /, *, model: Any = None, inputs: Any = None, **options: Any
) -> None:
    """Raise `AssertionError` if a plugin breaks its contract, saying how and how to mend it.

    >>> salcheck.check("explainer", "captum", method="Saliency")

    The plugin is a name, "file.py:function", a dict or the object itself. It is tried on small
    models of images, signals, tables and volumes, or on your `model` and `inputs`.
    """
    __tracebackhide__ = True
    findings = examine(kind, plugin, options, model, inputs)
    if findings.faults:
        raise AssertionError(str(findings))


def examine(
    kind: str, spec: Any, options: dict[str, Any], model: Any = None, inputs: Any = None
) -> Findings:
    """What is wrong with a plugin. What is wrong with the request is a `SalcheckError`."""
    kind, own = checked_kind(kind), model is not None or inputs is not None
    if kind == "suite" and (options or own):
        raise SalcheckError("a suite takes no options, model or inputs: its file holds them.")
    with insulated():
        if kind == "suite":
            return check_suite(spec)
        given = (spec if isinstance(spec, dict) else {"name": spec}) | options
        try:
            plugin = Resolver().one(kind, given)
        except SalcheckError as error:
            if error.__cause__ is None:  # Only the plugin's own code gives an error a cause.
                raise
            findings = Findings(f"The {kind} {given['name']!r}")
            findings.add(Fault("loading", str(error).removeprefix(f"{kind}: ")))
            return findings
        findings, misfits = Findings(f"The {plugin.kind} {plugin.label!r}"), []
        checks = {"randomization": check_stages, "task": check_task}.get(kind, check_results)
        usual = task_cases(findings.tried) if kind == "task" else small_cases(findings.tried)
        for case in [own_case(model, inputs, examined=kind != "task")] if own else usual:
            try:
                for fault in checks(plugin, case, findings.notes):
                    findings.add(fault, case.name)
                findings.tried.append(case.name)
            except (NotApplicable, OptionError) as reason:
                findings.skipped[case.name] = str(reason)
                misfits += [reason] * isinstance(reason, OptionError)
    if not findings.tried:
        if misfits:
            raise SalcheckError(f"{plugin.label}.{misfits[0]}")
        findings.add(Fault("applies", "it applies to none of the models, so nothing was checked"))
    return findings
