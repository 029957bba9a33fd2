"""What can take the place of a sample's values: the mean of the samples, or another sample."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from salcheck.data.columns import Indices
from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.seeding import derive


@dataclass(frozen=True)
class Substitutes:
    """Padding is no value: it is left out of the mean, which replaces it in the `donors`."""

    mean: Tensor
    donors: Tensor
    donor_indices: Tensor

    @classmethod
    def of(cls, blocks: Iterable[Samples], donors: Indices, axis: int | None) -> "Substitutes":
        """`blocks` hold all samples, with their valid positions. `axis` is that of the channels."""
        if len(donors) < 2:
            raise NotApplicable(
                "it fills in values from the other samples, and there is only one. Give more, or"
                " choose a number as the fill or baseline."
            )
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
        mean = (total / weight.clamp(min=1)).to(inputs)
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
