from typing import Any

from torch import Tensor
from torch.nn import functional as F

from salcheck import task
from salcheck_plugins.tasks.numbered import (
    Numbered,
    as_classes,
    check_shape,
    chosen,
    class_probabilities,
    where_finite,
)


@task(target="class", keys=["logits"], logits=True, shows_all=True)
class Classification(Numbered):
    """The logit of one class, by default the predicted one."""

    def accepts(self, values: Tensor, inputs: Tensor) -> bool:
        return values.ndim == 2

    def targets(self, output: Tensor, given: Tensor | None) -> Tensor:
        return as_classes(output).argmax(1) if given is None else given

    def scores(self, output: Tensor, targets: Any) -> Tensor:
        return as_classes(output)

    def probabilities(self, output: Tensor, targets: Tensor) -> Tensor:
        return chosen(class_probabilities(output), targets)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(as_classes(output), labels.to(output) if labels.ndim > 1 else labels)

    def errors(self, output: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 2 and (labels >= 0).all() and ((labels.sum(1) - 1).abs() < 0.02).all():
            check_shape(labels, as_classes(output).shape[1:])
            labels = labels.argmax(1)
        if labels.is_floating_point() or labels.ndim > 1:
            raise ValueError("a label should be one whole number, or shares that add up to 1")
        return where_finite(as_classes(output).argmax(1) != labels, output)


@task(target="label", keys=["logits"], logits=True, shows_all=True)
class Multilabel(Classification):
    """The logit of one label, by default the likeliest. Each label has its own sigmoid."""

    def probabilities(self, output: Tensor, targets: Tensor) -> Tensor:
        return self.score(output, targets).sigmoid()

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 1:
            return super().loss(output, labels)
        return F.binary_cross_entropy_with_logits(output, labels.to(output))

    def errors(self, output: Tensor, labels: Tensor) -> Tensor:
        """A sample is right only if all its labels are."""
        if labels.ndim == 1:
            return super().errors(output, labels)
        check_shape(labels, output.shape[1:])
        return where_finite(((output > 0) != (labels > 0.5)).any(1), output)
