from typing import Any

from torch import Tensor

from salcheck import task
from salcheck_plugins.tasks.numbered import Numbered, chosen


@task(target="token", keys=["logits"], logits=True, last_token=True)
class Generation(Numbered):
    """The logit of one token after the last real one, by default the model's own next token."""

    def accepts(self, values: Tensor, inputs: Tensor) -> bool:
        return values.ndim == 2

    def targets(self, output: Tensor, given: Tensor | None) -> Tensor:
        return output.argmax(1) if given is None else given

    def scores(self, output: Tensor, targets: Any) -> Tensor:
        return output

    def probabilities(self, output: Tensor, targets: Tensor) -> Tensor:
        return chosen(output.softmax(1), targets)
