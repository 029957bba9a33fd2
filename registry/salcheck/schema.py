"""Strict tables of settings, and their errors in plain words."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from salcheck.errors import SalcheckError, suggest


class Table(BaseModel):
    """Settings in which an unknown key is an error and the letter case of keys is free."""

    model_config = ConfigDict(
        extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _fold_case(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = {name.lower(): name for name in cls.model_fields}
        folded: dict[str, Any] = {}
        for key, value in given.items():
            name = key if key in cls.model_fields else known.get(str(key).lower(), str(key))
            if name in folded:
                raise ValueError(f"{name!r} is given twice, in different letter case")
            folded[name] = value
        return folded


def listed(value: Any) -> Any:
    """One value stands for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def validate[T: BaseModel](table: type[T], given: Any, where: str = "", context: Any = None) -> T:
    """Check `given` against a table, or raise one error that names the first fault."""
    try:
        return table.model_validate(given, context=context)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    path, owner = where, table
    for part in fault["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif part in owner.model_fields:
            path += f".{part}"
            owner = _table_in(owner.model_fields[part].annotation) or owner
    if fault["type"] == "extra_forbidden":
        key = fault["loc"][-1]
        cause = f"unknown key {key!r}. {suggest(key, owner.model_fields)}"
    elif fault["type"] == "missing":
        cause = "this key is required."
    elif fault["type"] == "value_error":
        cause = fault["msg"].removeprefix("Value error, ")
    else:
        cause = f"{fault['msg'].replace('Input should', 'should')}, not {fault['input']!r:.80}."
    raise SalcheckError(f"{path.lstrip('.')}: {cause}" if path else cause)


def _table_in(annotation: Any) -> type[Any] | None:
    if not get_args(annotation):
        is_table = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return annotation if is_table else None
    return next(filter(None, map(_table_in, get_args(annotation))), None)
