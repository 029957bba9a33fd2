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


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _kept(value: Any) -> Any:
    return "none" if value is None else _lowered(value)


def _count_or_samples(value: Any) -> int | list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, list | tuple | range)
    numbers = TypeAdapter(list[int]).validate_python(list(value) if is_list else [value])
    if not 0 <= (len(numbers) if is_list else numbers[0]) <= MOST_PICTURES:
        raise ValueError(f"expected a count or a list of samples, {MOST_PICTURES} at most.")
    return numbers if is_list else numbers[0]


View = Annotated[Literal["magnitude", "signed"], BeforeValidator(_lowered)]
Verdict = Literal["sensitive", "insensitive", "unchanged", "inconclusive", "undefined"]


class Requirement(Table):
    """What a suite demands of the cells that match all the names given."""

    explainer: str | None = None
    view: View | None = None
    randomization: str | None = None
    stage: str | None = None
    metric: str | None = None
    verdict: Annotated[Verdict, BeforeValidator(_lowered)] | None = None
    min_retained: float | None = None
    max_retained: float | None = None

    @model_validator(mode="after")
    def _demands_something(self) -> Self:
        if (self.verdict, self.min_retained, self.max_retained) == (None, None, None):
            raise ValueError("give a verdict, min_retained or max_retained.")
        return self

    def cells(self) -> dict[str, str]:
        return self.model_dump(
            exclude={"verdict", "min_retained", "max_retained"}, exclude_none=True
        )


class Settings(Table):
    views: Annotated[list[View], BeforeValidator(listed), Field(min_length=1)] = [
        "magnitude",
        "signed",
    ]
    layers: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)] | None = None
    repeats: PositiveInt = 5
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
    tuned: bool = True
    words: bool = False
