"""From labels as written to the indices of a model's classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

import numpy as np

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, suggest
from salcheck.inputs.names import fold, is_number, whole_number

_LIST_THEM = "List the labels in the order of the model's outputs: classes = [...]."


def class_indices(
    labels: Sequence[str], every_label: Iterable[str], names: list[str] | None, count: int | None
) -> tuple[Indices, list[str] | None]:
    """The index of each label, and the classes' names.

    `names` and `count` are what is known of the model's classes. `every_label` covers all splits,
    so that a class that one split lacks does not shift the others.
    """
    written = Counter(label for label in every_label if label)
    used = sorted(set(labels))
    numbers = {whole_number(name): index for index, name in enumerate(names or ())}
    if None not in numbers and all(whole_number(label) in numbers for label in written):
        indices = {label: numbers[whole_number(label)] for label in used}
    elif names and written.keys() <= set(names):
        indices = _named(used, names)
    elif all(is_number(label) for label in used):
        indices = {label: _numbered(label, count or len(names or ())) for label in used}
    elif count == 1000 and all(re.fullmatch(r"n\d{8}", x) for x in used) and find_spec("timm"):
        from timm.data import ImageNetInfo

        indices = _named(used, ImageNetInfo().label_names())
    else:
        names = names or _sorted_names(written, count)
        indices = _named(used, names)
    if count and (beyond := [label for label in used if indices[label] >= count]):
        raise SalcheckError(
            f"{beyond[0]!r} is class {indices[beyond[0]]}, but the model has {count} classes. "
            + _LIST_THEM
        )
    return np.array([indices[label] for label in labels], dtype=np.int64), names


def own_class_indices(
    labels: Sequence[str], own_names: list[str], names: list[str] | None, count: int | None
) -> tuple[Indices, list[str] | None]:
    """As `class_indices`, for a data set that numbers and names its classes by itself."""
    if all(is_number(label) for label in labels):
        labels = [own_names[_numbered(label, len(own_names))] for label in labels]
    try:
        return class_indices(labels, own_names, names or own_names, count)
    except SalcheckError:
        if not names or len(names) != len(own_names):
            raise
        # The model has other words for as many classes, so the data set's numbers stand.
        return class_indices(labels, own_names, own_names, count)


def _numbered(label: str, count: int) -> int:
    index = whole_number(label)
    if index is None or index < 0 or (count and index >= count):
        span = f"0 to {count - 1}" if count else "0"
        raise SalcheckError(f"{label} is not a class: they are counted from {span}. {_LIST_THEM}")
    return index


def _sorted_names(written: Counter[str], count: int | None) -> list[str]:
    """The order of torchvision's ImageFolder and scikit-learn's LabelEncoder."""
    words = [label for label in written if not is_number(label)]
    if len(words) < len(written) and len(written) != count:
        raise SalcheckError(f"the labels mix numbers with text such as {words[0]!r}. {_LIST_THEM}")
    # "Cat" is a slip for "cat", unless the model has a class for each, as for the letters A and a.
    usual = {fold(label): label for label, _ in reversed(written.most_common())}
    names = sorted(written if len(written) == count else usual.values())
    if len(names) < len(written) and names != sorted(names, key=str.casefold):
        slip = next(label for label in written if label not in names)
        raise SalcheckError(
            f"one label is spelled both {usual[fold(slip)]!r} and {slip!r}. Capitals sort first, so"
            f" the order of the classes is unknown. {_LIST_THEM}"
        )
    if count and len(names) != count:
        listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        raise SalcheckError(
            f"the labels name {len(names)} classes ({listed}) and the model has {count}, so their "
            f"order is unknown. {_LIST_THEM}"
        )
    return names


def _named(labels: list[str], names: list[str]) -> dict[str, int]:
    """Match each label with a whole name, or with a synonym in one such as 'tabby, tabby cat'."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in enumerate(names):
        whole[fold(name)].add(index)
        for synonym in name.split(","):
            synonyms[fold(synonym)].add(index)
    indices = {}
    for label in labels:
        exact = {index for index in whole[fold(label)] if names[index] == label}
        found = sorted(exact or whole[fold(label)] or synonyms[fold(label)])
        if not found:
            raise SalcheckError(
                f"{label!r} is not the name of a class. {suggest(label, names)} {_LIST_THEM}"
            )
        if len(found) > 1:
            raise SalcheckError(f"{label!r} names the classes {found}. Label by number instead.")
        indices[label] = found[0]
    return indices
