from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from salcheck import NotApplicable, NumberOrArray, OptionError, task
from salcheck_plugins.tasks.numbered import Numbered

Targets = dict[str, Tensor]
# Unit vectors that are closer than this differ by little more than rounding.
SAME_DIRECTION = 1e-4


@task(target="reference", keys=["image_embeds", "embeddings", "embedding", "pooler_output"])
class Embedding(Numbered):
    """The cosine of the output with one row of `references`, by default the nearest.

    Without `references`, they are the trained model's embeddings of up to 64 of the run's samples,
    and a sample is compared with the nearest other one. A sample's own embedding gives no map.
    """

    def __init__(self, *, references: NumberOrArray | None = None) -> None:
        if references is not None and getattr(references, "ndim", 0) not in (1, 2):
            raise OptionError("references", "expected an array with a row for each reference.")
        self.references = torch.atleast_2d(references) if isinstance(references, Tensor) else None
        self.owners: Tensor | None = None

    def accepts(self, values: Tensor, inputs: Tensor) -> bool:
        return values.ndim == 2 and values.shape[1] > 1

    def prepare(self, output: Tensor, samples: Tensor) -> Self:
        if self.references is not None:
            return self
        if len(output) < 2:
            raise OptionError("references", "give some: there is no other sample to compare with.")
        prepared = type(self)(references=output.cpu())
        prepared.owners = samples
        return prepared

    def targets(self, output: Tensor, given: Tensor | None, samples: Tensor) -> Targets:
        distances = torch.cdist(*self._units(output), compute_mode="donot_use_mm_for_euclid_dist")
        own = distances < SAME_DIRECTION
        if self.owners is not None:
            own |= (samples[:, None] == self.owners).to(own.device)
        nearest = distances.masked_fill(own, torch.inf).argmin(1)
        return {"target": nearest if given is None else given, "own": own}

    def scores(self, output: Tensor, targets: Targets) -> Tensor:
        """At its own embedding a cosine has no slope, and its gradient would be rounding noise."""
        units, references = self._units(output)
        return (units @ references.T).masked_fill(targets["own"], 1)

    def _units(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if self.references is None:
            raise NotApplicable("it has no references")
        if (width := self.references.shape[1]) != output.shape[1]:
            raise OptionError("references", f"a row has {width} values, not {output.shape[1]}.")
        # A randomized model's output can be tiny, so there is no fixed epsilon.
        return output / output.norm(dim=1, keepdim=True), F.normalize(self.references.to(output))
