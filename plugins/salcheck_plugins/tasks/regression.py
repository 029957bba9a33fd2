from typing import Any

import torch
from torch import Tensor

from salcheck import task
from salcheck_plugins.tasks.numbered import Numbered, check_shape


@task(target="output", keys=["logits"], continuous=True)
class Regression(Numbered):
    """One output with its own sign, by default the first."""

    def accepts(self, values: Tensor, inputs: Tensor) -> bool:
        return values.ndim == 2

    def targets(self, output: Tensor, given: Tensor | None) -> Tensor:
        return output.new_zeros(len(output), dtype=torch.long) if given is None else given

    def scores(self, output: Tensor, targets: Any) -> Tensor:
        return output

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return self.errors(output, labels).mean()

    def errors(self, output: Tensor, labels: Tensor) -> Tensor:
        labels = labels.reshape(len(labels), -1)
        check_shape(labels, output.shape[1:])
        return (output - labels.to(output)).square().mean(1)
