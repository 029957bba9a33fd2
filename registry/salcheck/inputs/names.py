"""Names that people spell in several ways."""

import re
import unicodedata


def fold(name: object) -> str:
    """One spelling for `Scene ID`, `scene-id` and `scene_id`."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().strip().rstrip(".")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", text)


def words(column: str) -> str:
    """As `fold`, and `sceneId` is `scene_id` too."""
    return fold(re.sub(r"(?<=[a-z])(?=I[dD]$)", "_", column))


def is_unnamed(column: str) -> bool:
    """Whether this is pandas' index, as it is saved once or after being read and saved again."""
    return bool(re.fullmatch(r"(unnamed: 0(\.\d+)?)?", fold(column)))


def is_number(text: str) -> bool:
    """Whether this is a number, with a decimal point or a decimal comma."""
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text))


def whole_number(text: str) -> int | None:
    """The value of `3`, `03` or `3.0`; None for anything else."""
    value = float(text.replace(",", ".")) if is_number(text) else 0.5
    return int(value) if value.is_integer() else None
