"""What can take the place of a sample's values: the mean of the samples, or another sample."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from salcheck.data.columns import Indices
from salcheck.data.samples import Samples
from salcheck.data.text import TOKENS, WORDS
from salcheck.errors import NotApplicable
from salcheck.seeding import derive


@dataclass(frozen=True)
class Substitutes:
    """Padding is no value: it is left out of the mean, which replaces it in the `donors`.

    For text, both hold token ids, since each model has its own embeddings. A donor is then its
    words, repeated to fill the length, and `mean` has the donors' tokens, to be averaged.
    """

    mean: Tensor
    donors: Tensor
    donor_indices: Tensor

    def __post_init__(self) -> None:
        if len(self.donors) < 2:
            raise NotApplicable(
                "it fills in values from the other samples, and there is only one. Give more, or"
                " choose a number as the fill or baseline."
            )

    @classmethod
    def of_texts(cls, donors: Iterable[Samples]) -> Substitutes:
        parts = [(d.extras[TOKENS], d.extras[WORDS] >= 0, d.indices) for d in donors]
        ids, counts, indices = map(torch.cat, zip(*parts, strict=True))
        own = [row[kept] for row, kept in zip(ids, counts, strict=True)]
        filled = [row[torch.arange(ids.shape[1]) % len(row)] for row in own]
        return cls(torch.cat(own), torch.stack(filled), indices)

    @classmethod
    def of(cls, blocks: Iterable[Samples], donors: Indices, axis: int | None) -> Substitutes:
        """`blocks` hold all samples, with their valid positions. `axis` is that of the channels."""
        total: Any = 0
        weight: Any = 0
        kept = []
        for samples in blocks:
            inputs, valid = samples.inputs, torch.ones_like(samples.inputs, dtype=torch.bool)
            if samples.valid is not None:
                valid &= samples.valid.unsqueeze(axis) if axis else samples.valid
            total, weight = total + inputs.double().where(valid, 0).sum(0), weight + valid.sum(0)
            chosen = torch.isin(samples.indices, torch.from_numpy(donors))
            kept.append((inputs[chosen], valid[chosen], samples.indices[chosen]))
        inputs, valid, indices = map(torch.cat, zip(*kept, strict=True))
        mean = total / weight.clamp(min=1)
        if axis:
            # Where one sample alone reaches, the mean would be its own value, and remove nothing.
            positions = [each for each in range(mean.ndim) if each != axis - 1]
            overall = total.sum(positions, True) / weight.sum(positions, True)
            mean = mean.where(weight > 1, overall)
        mean = mean.to(inputs)
        return cls(mean, inputs.where(valid, mean), indices)

    def others(self, samples: Tensor, seed: int) -> Tensor:
        """A donor for each of these samples, never itself."""
        count, own = len(self.donors), self.donor_indices.tolist()
        chosen = []
        for sample in samples.tolist():
            drawn = derive(seed, "other", sample)
            skip = own.index(sample) + 1 + drawn % (count - 1) if sample in own else drawn
            chosen.append(skip % count)
        return self.donors[chosen]
