"""Tensors, arrays and datasets behind one reader that works a few rows at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from salcheck.data.columns import Indices
from salcheck.digest import raw_bytes
from salcheck.errors import SalcheckError, user_code
from salcheck.seeding import derive, seeded

KEPT_BYTES = 256 << 20
BLOCK_BYTES = 32 << 20
INPUT_NAMES = ("inputs", "input", "pixel_values", "images", "image", "img", "features", "x", "data")
LABEL_NAMES = ("label", "labels", "class", "target", "targets", "y")


def as_tensor(values: Any) -> Tensor:
    """A plain, private copy on the CPU, whatever the class, strides or byte order."""
    if isinstance(values, Tensor):
        plain = values.as_subclass(Tensor).detach()
        return plain.to("cpu", copy=True, memory_format=torch.contiguous_format)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise SalcheckError(f"expected numbers, not {type(values).__name__} of {array.dtype}.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _rows_of(source: Tensor, indices: Indices) -> Tensor:
    # In torch 2.9, plain indexing fails on uint16.
    return source.index_select(0, torch.as_tensor(indices, device=source.device))


class RowReader:
    """Rows of one shape. One pass on creation checks and hashes them; few enough are kept.

    With `tokens`, rows of whole numbers will do for `floating` ones, as token ids.
    """

    def __init__(
        self,
        source: Any,
        name: str = "inputs",
        floating: bool = True,
        finite: bool = True,
        tokens: bool = False,
    ) -> None:
        if isinstance(source, IterableDataset | Mapping | str) or not (
            isinstance(source, Sized)
            and hasattr(source, "__getitem__")
            and getattr(source, "ndim", None) != 0
        ):
            raise SalcheckError(
                f"{name}: expected a tensor, an array or a Dataset with a length, not"
                f" {type(source).__name__}. For a DataLoader, pass its .dataset."
            )
        self.source: Any = source.to_numpy() if hasattr(source, "to_numpy") else source
        self.name = name
        with user_code(f"{name}: its length"):
            self._count = len(source)
        if not self._count:
            raise SalcheckError(f"{name}: there are no samples.")
        self._kept: Tensor | None = None
        first = self._fetch(np.arange(1))[0]
        self.shape = tuple(first.shape[1:])
        self.row_bytes = max(1, first.nbytes)
        is_whole = not first.is_floating_point() and first.dtype != torch.bool
        self.are_tokens = tokens and is_whole and first.ndim == 2 and bool(first.numel())
        if floating and not self.are_tokens:
            self._check_kind(first)
        self._survey(finite)

    def __len__(self) -> int:
        return self._count

    def __getstate__(self) -> dict[str, Any]:
        """Kept rows travel without their source, which may read a disk that a worker lacks."""
        return vars(self) | ({} if self._kept is None else {"source": None})

    @property
    def is_in_memory(self) -> bool:
        return self._kept is not None or type(self.source) in (Tensor, np.ndarray)

    def read(self, indices: Indices) -> Tensor:
        if self._kept is not None:
            return _rows_of(self._kept, indices)
        return self._fetch(indices)[0]

    def for_user(self) -> Tensor | RowReader:
        """The rows for a user's own code: one tensor, or a dataset if they are too many."""
        if self._kept is not None:
            return self._kept.clone()
        return self.source if isinstance(self.source, Tensor) else self

    def __getitem__(self, index: int) -> Tensor:
        return self.read(np.array([range(len(self))[index]]))[0]

    def blocks(self, rows: int) -> Iterator[Indices]:
        for start in range(0, len(self), rows):
            yield np.arange(start, min(start + rows, len(self)))

    def spread(self, count: int, seed: int) -> Indices:
        """A seeded choice of rows. A larger count extends a smaller one."""
        return np.random.default_rng(derive(seed, "spread")).permutation(len(self))[:count]

    def _check_kind(self, first: Tensor) -> None:
        if not 1 <= len(self.shape) <= 4 or 0 in self.shape:
            raise SalcheckError(
                f"{self.name}: the shape is {(len(self), *self.shape)}, but it should have 2 to 5"
                " axes, none empty, with the samples first."
            )
        if not first.is_floating_point():
            raise SalcheckError(
                f"{self.name}: the values are {str(first.dtype).removeprefix('torch.')}. Pass"
                " floating-point values, scaled as in training (for pixels, often x / 255)."
            )

    def _survey(self, must_be_finite: bool) -> None:
        content = hashlib.sha256(repr(self.shape).encode())
        kept, labels = [], []
        for indices in self.blocks(max(1, BLOCK_BYTES // self.row_bytes)):
            block, found = self._fetch(indices)
            if must_be_finite and not (finite := block.isfinite()).all():
                bad = indices[int(finite.reshape(len(block), -1).all(1).int().argmin())]
                raise SalcheckError(f"{self.name}: sample {bad} holds NaN or infinity.")
            content.update(raw_bytes(block))
            labels += found
            if len(self) * self.row_bytes <= KEPT_BYTES:
                kept.append(block)
        self._kept = torch.cat(kept) if kept else None
        self.hash = content.hexdigest()[:32]
        self.labels = np.array(labels) if len(labels) == len(self) else None

    def _fetch(self, indices: Indices) -> tuple[Tensor, list[int]]:
        if isinstance(self.source, Tensor):
            return as_tensor(_rows_of(self.source, indices)), []
        if isinstance(self.source, np.ndarray):
            return as_tensor(self.source[indices]), []
        rows, labels = [], []
        for index in indices.tolist():
            # Seeded, so that a dataset with random augmentation gives one picture a sample.
            with user_code(f"{self.name}: sample {index}"), seeded("sample", index):
                row, label = unpack_item(self.source[index])
                rows.append(as_tensor(row))
            if tuple(rows[-1].shape) != (shape := getattr(self, "shape", tuple(rows[0].shape))):
                raise SalcheckError(
                    f"{self.name}: sample {index} has shape {tuple(rows[-1].shape)}, but the"
                    f" first has {shape}."
                )
            if isinstance(label, int | np.integer) or (
                isinstance(label, Tensor | np.ndarray) and label.reshape(-1).shape == (1,)
            ):
                number = label.item() if hasattr(label, "item") else label
                labels += [int(number)] if float(number).is_integer() else []
        return torch.stack(rows), labels


def unpack_item(item: Any) -> tuple[Any, Any]:
    """A dataset's item as its input, and its label or None."""
    if isinstance(item, Mapping):
        sample, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (INPUT_NAMES, LABEL_NAMES)
        )
        if sample is None:
            raise SalcheckError(f"items have the keys {list(item)}. Call the input 'inputs'.")
        return sample, label
    if isinstance(item, tuple | list) and not _is_plain_list(item):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _is_plain_list(item: Sequence[Any]) -> bool:
    """Whether it is one input, written as a list of numbers or of equally long lists."""
    if all(type(part) is type(item) for part in item):
        return len(set(map(len, item))) == 1
    return np.isscalar(item[0]) or getattr(item[0], "ndim", None) == 0
