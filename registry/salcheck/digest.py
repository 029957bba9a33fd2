"""Content hashes of plain values, tensors and arrays. Locks hold them, so they must not change."""

import hashlib
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_ATOMS = (str, bytes, int, float, complex, type(None), Enum, PurePath, np.generic, torch.dtype)


def digest(*things: Any, other: Callable[[Any], Any] | None = None) -> str:
    """Hash values. `other` gives plain values that stand for any other kind of object."""
    content = hashlib.sha256()

    def text(*parts: Any) -> None:
        content.update(repr(parts).encode())

    def add(thing: Any) -> None:
        if isinstance(thing, _ATOMS):
            text(thing)
        elif isinstance(thing, torch.Tensor):
            text(thing.dtype, thing.shape)
            content.update(raw_bytes(thing))
        elif isinstance(thing, np.ndarray):
            text(thing.dtype, thing.shape)
            if thing.dtype == object:
                add(thing.tolist())
            else:
                content.update(np.asarray(thing).tobytes())
        elif isinstance(thing, tuple | list):
            text(len(thing))
            for item in thing:
                add(item)
        elif isinstance(thing, set | frozenset):
            add(sorted(thing, key=repr))
        elif isinstance(thing, Mapping):
            add(list(thing.items()))
        elif other is None:
            raise TypeError(f"a {type(thing).__name__} is not a plain value, and has no hash")
        else:
            add(other(thing))

    add(things)
    return content.hexdigest()[:32]


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class Numbering:
    """Tells apart things of one hash, such as two closures of a function, by order of arrival."""

    def __init__(self) -> None:
        self._seen: dict[str, list[object]] = {}

    def key(self, shared_hash: str, identity: object) -> str:
        alike = self._seen.setdefault(shared_hash, [])
        if identity not in alike:
            alike.append(identity)
        return digest(shared_hash, alike.index(identity))
