"""The arms of an ablation as suites of their own, and the one factor in which they differ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from salcheck.errors import SalcheckError
from salcheck.inputs.models import ModelTable
from salcheck.inputs.plan_tables import ArmTable
from salcheck.inputs.suite_file import SuiteFile, TrainingTable
from salcheck.recipe import Recipe
from salcheck.schema import validate

_RECIPE_KEYS = (*Recipe.model_fields, "fit")


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def arm_file(file: SuiteFile, name: str, arm: ArmTable, split: str) -> SuiteFile:
    """The suite as this arm sees it, with `split` as the samples to judge it on."""
    keys, where = file.keys, f"ablation.{name}"
    shared = keys.training.model_dump(exclude_unset=True) if keys.training else {}
    for place, given, allowed in (
        ("training", shared, (*_RECIPE_KEYS, "split", "limit")),
        (f"{where}.training", arm.training, _RECIPE_KEYS),
    ):
        if stray := [key for key in given if key.lower() not in allowed]:
            raise SalcheckError(
                f"{place}.{stray[0]}: all arms train on one split of [data], so an ablation takes"
                f" only these keys here: {', '.join(allowed)}."
            )
    model = _merged(keys.model.model_dump(exclude_unset=True), _lowered(arm.model))
    training = validate(TrainingTable, shared | _lowered(arm.training), f"{where}.training")
    if training.epochs is None and training.fit is None:
        raise SalcheckError(
            "training.epochs: set it, or each arm would train for another number of epochs."
        )
    own = {
        "model": validate(ModelTable, model, f"{where}.model"),
        "training": training,
        "data": keys.data.model_copy(update={"split": split}),
        "ablation": None,
    }
    return replace(file, keys=keys.model_copy(update=own))


def settings_of(arm: SuiteFile) -> dict[str, Any]:
    return flattened(arm.keys.model_dump(mode="json", include={"model", "training"}))


def factor_of(arms: Mapping[str, SuiteFile]) -> str | None:
    """The key in which the treatment differs from the baseline. None if they are identical."""
    baseline, factors = settings_of(arms["baseline"]), {}
    for name, arm in arms.items():
        factors[name] = differing(baseline, settings_of(arm))
        if len(factors[name]) > 1:
            raise SalcheckError(
                f"ablation.{name}: it differs from the baseline in more than one factor"
                f" ({', '.join(factors[name])}), so their effects are confounded. Vary one, and"
                " set the others alike for all arms."
            )
    if "matched" in arms and factors["matched"] in ([], factors["treatment"]):
        raise SalcheckError(
            "ablation.matched: it should be the baseline at the treatment's size. Change one"
            " setting, such as a width, that is not the treatment's factor."
        )
    return next(iter(factors["treatment"]), None)


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}


def _merged(table: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = (
        k for k, v in changes.items() if isinstance(v, dict) and isinstance(table.get(k), dict)
    )
    return table | changes | {key: _merged(table[key], changes[key]) for key in nested}
