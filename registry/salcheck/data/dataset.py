"""All samples of a run, with what is known about each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salcheck.data.arrays import RowReader
from salcheck.data.columns import Indices, Labels, check_length, group_codes, label_array
from salcheck.data.samples import Samples
from salcheck.data.text import REAL, Text, rolled
from salcheck.digest import digest
from salcheck.errors import SalcheckError


@dataclass
class Names:
    """What the user's files call things."""

    ids: Indices | None = None
    samples: list[str] | None = None
    classes: list[str] | None = None
    features: list[str] | None = None


@dataclass
class Data:
    inputs: RowReader
    labels: Labels | None
    groups: Indices
    masks: RowReader | None
    extras: dict[str, RowReader]
    valid: RowReader | None = None
    names: Names = field(default_factory=Names)
    text: Text | None = None

    @classmethod
    def of(
        cls,
        inputs: Any,
        labels: Any = None,
        groups: Any = None,
        masks: Any = None,
        extra_inputs: Any = None,
        valid: Any = None,
    ) -> Data:
        samples = inputs if isinstance(inputs, RowReader) else RowReader(inputs)
        count = len(samples)

        def beside(source: Any, name: str) -> RowReader:
            rows = RowReader(source, name, floating=False)
            check_length(len(rows), count, name)
            return rows

        if extra_inputs is not None and not isinstance(extra_inputs, Mapping):
            raise SalcheckError("extra_inputs: expected a dict from keywords of forward to arrays.")
        return cls(
            samples,
            samples.labels if labels is None else label_array(labels, count, "labels"),
            group_codes(groups, count),
            None if masks is None else beside(masks, "masks"),
            {k: beside(v, f"extra_inputs.{k}") for k, v in (extra_inputs or {}).items()},
            None if valid is None else beside(valid, "valid"),
        )

    def read(self, indices: Indices) -> Samples:
        """These samples, as yet without targets."""
        masks, valid = (
            None if each is None else _inside(each.read(indices))
            for each in (self.masks, self.valid)
        )
        ids = indices if self.names.ids is None else np.asarray(self.names.ids)[indices]
        extras = {name: rows.read(indices) for name, rows in self.extras.items()}
        inputs = self.inputs.read(indices)
        samples = Samples(inputs, torch.tensor(indices), torch.tensor(ids), extras, masks, valid)
        return samples if self.text is None else self._as_tokens(samples, self.text, indices)

    def aligned(self, values: Tensor, indices: Indices, back: bool = False) -> Tensor:
        """Values along these samples' tokens, with the padding where `read` puts it, or back."""
        if self.text is None or self.text.shifts is None or values.shape[1:2] != self.inputs.shape:
            return values
        return rolled(values, self.text.shifts[indices] * (1 if back else -1))

    def like(self, inputs: Any, labels: Any, groups: Any, extra_inputs: Any) -> Data:
        """Other samples for the same model."""
        if self.text is None:
            return Data.of(inputs, labels, groups, None, extra_inputs)
        other: Data = self.text.read(inputs, labels, groups, None, extra_inputs)
        if other.text is None or self.text.shifts is None:
            return other
        return other.padded_on_the_right(self.text.padding)

    def padded_on_the_right(self, padding: int | None) -> Data:
        """Where no mask tells the padding, the id `padding` does."""
        assert self.text is not None
        real = self.text.real
        if real is None:
            real = self.inputs.read(np.arange(len(self.inputs))).long()
            real = real != (-1 if padding is None else padding)
        return replace(self, text=replace(self.text, shifts=real.int().argmax(1), padding=padding))

    def _as_tokens(self, samples: Samples, text: Text, indices: Indices) -> Samples:
        extras = samples.extras | ({} if text.real is None else {REAL: text.real[indices]})
        along = {"inputs": samples.inputs.long(), "masks": samples.masks, "valid": samples.valid}
        moved: Any = {k: v if v is None else self.aligned(v, indices) for k, v in along.items()}
        return replace(
            samples, extras={k: self.aligned(v, indices) for k, v in extras.items()}, **moved
        )

    def hash(self) -> str:
        """Of what the model is given, and of the positions that count."""
        extras = {name: rows.hash for name, rows in self.extras.items()}
        text = [self.text.words, self.text.specials] if self.text else []
        return digest(self.inputs.hash, extras, *[self.valid.hash] if self.valid else [], *text)


def _inside(masks: Tensor) -> Tensor:
    """Soft masks are cut at a half; in others, anything but zero is the object."""
    return masks >= 0.5 if masks.is_floating_point() else masks != 0
