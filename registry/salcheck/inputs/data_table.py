"""The [data] table of a suite."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from salcheck.inputs.names import fold
from salcheck.schema import Table, listed


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_keyword(value: Any) -> Any:
    return fold(value) if isinstance(value, str) else value


def _as_group(value: Any) -> Any:
    if value is not False and not isinstance(name := _as_text(value), str | None):
        raise ValueError(
            f"should name a column, or be false if the samples are independent, not {name!r}."
        )
    return _as_text(value)


def _as_label_names(value: Any) -> Any:
    names = [_as_text(name) for name in listed(value)]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"should name a column, a list of columns or a file, not {value!r}.")
    return names[0] if len(names) == 1 else names


def _as_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(
            f'{name!r} is not a text encoding. Excel writes "cp1252" in Western Europe and the '
            'Americas, and "utf-16" as Unicode Text.'
        ) from None
    return codecs.lookup(name).name


Layout = Literal["channels_first", "channels_last", "no_channel"]
Name = Annotated[str, BeforeValidator(_as_text)]
Group = Annotated[str | Literal[False] | None, BeforeValidator(_as_group)]
Names = Annotated[list[Name], BeforeValidator(listed)]
LabelNames = Annotated[str | list[str], BeforeValidator(_as_label_names)]
Count = Annotated[int, Field(gt=0, strict=True)]
Size = Annotated[list[Count], BeforeValidator(listed), Field(min_length=1, max_length=2)]


class DataTable(Table):
    """Where the samples come from, which of them to use, and how they become inputs."""

    inputs: str | None = None
    factory: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    labels: LabelNames | None = None
    classes: Names | None = None
    metadata: str | None = None
    masks: str | None = None
    valid: str | None = None
    extra_inputs: dict[str, str] = Field(default_factory=dict)

    split: Name | None = None
    group: Group = None
    limit: Count | None = None

    resize: Size | None = None
    crop: Size | None = None
    channels: Count | None = None
    layout: Annotated[Layout, BeforeValidator(_as_keyword)] | None = None
    scale: PositiveFloat | None = None
    mean: Annotated[list[float], BeforeValidator(listed)] | None = None
    std: Annotated[list[PositiveFloat], BeforeValidator(listed)] | None = None

    text: Name | None = None
    text_pair: Name | None = None
    max_tokens: Count | None = None

    features: Names | None = None
    ignore: Names | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[str, AfterValidator(_as_encoding)] = "utf-8"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if bool(self.inputs) == bool(self.factory):
            raise ValueError(
                'give either inputs = "images.npy" (an array, a CSV or a folder of pictures) or '
                'factory = "data.py:load" (your code that returns the samples).'
            )
        if self.arguments and not self.factory:
            raise ValueError("`arguments` are passed to a `factory`, and there is none.")
        if self.text_pair and not self.text:
            raise ValueError("`text_pair` is the second text of a pair. Name the first as `text`.")
        if self.scale and self.scale < 1:
            raise ValueError(
                f"values are divided by `scale`: write {1 / self.scale:.4g}, not {self.scale:g}."
            )
        if self.classes and len(set(self.classes)) < len(self.classes):
            twice = max(self.classes, key=self.classes.count)
            raise ValueError(f"`classes` lists {twice!r} twice.")
        return self

    @property
    def label_names(self) -> list[str]:
        return listed(self.labels) if self.labels else []

    @property
    def text_columns(self) -> list[str]:
        return [name for name in (self.text, self.text_pair) if name]

    def given(self, *keys: str) -> list[str]:
        """Those of these keys that are set."""
        return [key for key in keys if getattr(self, key) is not None]
