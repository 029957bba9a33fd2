"""What tasks share whose target is one of several numbered scores."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Numbered:
    """A subclass gives `scores`, shaped `[N, targets]`."""

    def scores(self, output: Any, targets: Any) -> Tensor:
        raise NotImplementedError

    def score(self, output: Any, targets: Any) -> Tensor:
        return chosen(self.scores(output, targets), targets)


def chosen(columns: Tensor, targets: Any) -> Tensor:
    numbers = targets["target"] if isinstance(targets, Mapping) else targets
    return columns.gather(1, numbers[:, None])[:, 0]


def as_classes(logits: Tensor) -> Tensor:
    """A single logit z, on the second axis, stands for two classes: -z and z."""
    return logits if logits.shape[1] > 1 else torch.cat([-logits, logits], 1)


def class_probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(1) if logits.shape[1] > 1 else as_classes(logits).sigmoid()


def check_shape(labels: Tensor, shape: tuple[int, ...]) -> None:
    if labels.shape[1:] != shape:
        raise ValueError(f"a label has the shape {tuple(labels.shape[1:])}, and not {tuple(shape)}")


def where_finite(errors: Tensor, output: Tensor) -> Tensor:
    return errors.float().where(output.isfinite().flatten(1).all(1), torch.nan)
