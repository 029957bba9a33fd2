from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from salcheck import NotApplicable, NumberOrArray, OptionError, task
from salcheck_plugins.tasks.numbered import Numbered


@task(target="reference", keys=["image_embeds", "embeddings", "embedding", "pooler_output"])
class Embedding(Numbered):
    """The cosine of the output with one row of `references`, by default the nearest.

    Without `references`, they are the trained model's embeddings of up to 64 of the run's samples,
    and a sample is compared with the nearest other one.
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

    def targets(self, output: Tensor, given: Tensor | None, samples: Tensor) -> Tensor:
        cosines = self.scores(output, None)
        if self.owners is not None:  # At its own embedding, a cosine has no slope.
            cosines = cosines.masked_fill((samples[:, None] == self.owners).to(output.device), -2)
        return cosines.argmax(1) if given is None else given

    def scores(self, output: Tensor, targets: Any) -> Tensor:
        if self.references is None:
            raise NotApplicable("it has no references")
        if (width := self.references.shape[1]) != output.shape[1]:
            raise OptionError("references", f"a row has {width} values, not {output.shape[1]}.")
        # A randomized model's output can be tiny, so there is no fixed epsilon.
        unit: Tensor = output / output.norm(dim=1, keepdim=True)
        return unit @ F.normalize(self.references.to(output)).T
