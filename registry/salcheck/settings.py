"""The plain settings of a suite, the same in `run()` and in a suite file."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from salcheck.schema import Table, listed

MOST_PICTURES = 32
_POSITIVE, _NUMBERS = TypeAdapter(PositiveInt), TypeAdapter(list[int])


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _repeats(value: Any) -> Any:
    if isinstance(value, str) and not value.strip().isdigit():
        if value.lower() != "auto":
            raise ValueError(f'expected a number or "auto", not {value!r}.')
        return "auto"
    return _POSITIVE.validate_python(value)


def _precision(value: Any) -> Any:
    return str(value).lower().removeprefix("torch.")


def _kept(value: Any) -> Any:
    return "none" if value is None else _lowered(value)


def _count_or_samples(value: Any) -> int | list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, list | tuple | range)
    numbers = _NUMBERS.validate_python(list(value) if is_list else [value])
    if not 0 <= (len(numbers) if is_list else numbers[0]) <= MOST_PICTURES:
        raise ValueError(f"expected a count or a list of samples, {MOST_PICTURES} at most.")
    return numbers if is_list else numbers[0]


View = Annotated[Literal["magnitude", "signed"], BeforeValidator(_lowered)]
Verdict = Literal["sensitive", "insensitive", "unchanged", "inconclusive", "undefined"]


class Requirement(Table):
    """What a suite demands of the cells that match all the names given.

    `eligible` and `tier` are demands of `rank`'s scorecard. One row that meets them will do.
    """

    explainer: str | None = None
    view: View | None = None
    randomization: str | None = None
    stage: str | None = None
    metric: str | None = None
    verdict: Annotated[Verdict, BeforeValidator(_lowered)] | None = None
    min_retained: float | None = None
    max_retained: float | None = None
    eligible: bool | None = None
    tier: PositiveInt | None = None

    @model_validator(mode="after")
    def _demands_something(self) -> Self:
        if not self.is_of_cells and not self.is_of_ranking:
            raise ValueError("give a verdict, min_retained or max_retained; or eligible or tier.")
        return self

    @property
    def is_of_cells(self) -> bool:
        return (self.verdict, self.min_retained, self.max_retained) != (None, None, None)

    @property
    def is_of_ranking(self) -> bool:
        return (self.eligible, self.tier) != (None, None)

    def cells(self) -> dict[str, str]:
        return self.model_dump(
            exclude={"verdict", "min_retained", "max_retained", "eligible", "tier"},
            exclude_none=True,
        )


class Settings(Table):
    views: Annotated[list[View], BeforeValidator(listed), Field(min_length=1)] = [
        "magnitude",
        "signed",
    ]
    layers: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)] | None = None
    repeats: Annotated[int | Literal["auto"], PlainValidator(_repeats)] = 5
    seed: int = 0
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    top_classes: PositiveInt | None = None
    channel_axis: int | None = None
    explained: str | None = None
    output: int | str | None = None
    require: Annotated[list[Requirement], BeforeValidator(listed)] = []
    pictures: Annotated[int | list[int], PlainValidator(_count_or_samples)] = 4
    keep_maps: Annotated[Literal["none", "trained", "all"], BeforeValidator(_kept)] = "none"
    batch_size: PositiveInt | None = None
    device: Annotated[str, BeforeValidator(str)] | None = None
    precision: Annotated[Literal["float32", "bfloat16"], BeforeValidator(_precision)] = "float32"
    tuned: bool = True
    words: bool = False
