from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from salcheck import NotApplicable, NumberOrArray, OptionError, task
from salcheck_plugins.tasks.numbered import (
    Numbered,
    as_classes,
    chosen,
    class_probabilities,
    where_finite,
)

Targets = dict[str, Tensor]
# How far the scales of two axes may differ, from rounding and from unpadded convolutions.
SAME_SCALE = 1.25
UNLABELLED = 255


@task(target="class", keys=["logits", "out"], logits=True)
class Segmentation(Numbered):
    """The mean logit of one class over the region that the trained model gives to it.

    By default it is the class with the largest region, other than 0. `regions` replaces that
    region: an array with a mask for each row of your data, or "masks" for the run's masks.
    """

    def __init__(self, *, regions: Literal["masks"] | NumberOrArray | None = None) -> None:
        if isinstance(regions, float | int) or (isinstance(regions, Tensor) and regions.ndim < 2):
            raise OptionError("regions", 'expected a mask for each sample, or "masks".')
        self.regions = regions

    def accepts(self, values: Tensor, inputs: Tensor) -> bool:
        if values.ndim != inputs.ndim or values.shape[2:].numel() < 2:
            return False
        if values.ndim == 3 and values.shape[1] == inputs.shape[1] > 1:  # Positions come first.
            return values.shape[2] == inputs.shape[2]
        scales = [new / old for new, old in zip(values.shape[2:], inputs.shape[2:], strict=True)]
        return max(scales) <= SAME_SCALE * min(scales)

    def targets(
        self, output: Tensor, given: Tensor | None, samples: Tensor, masks: Tensor | None
    ) -> Targets:
        logits = as_classes(output)
        predicted, region = logits.argmax(1), self._given_regions(samples, masks)
        if region is not None:
            try:
                region = _resized(region.to(output.device), output.shape[2:])
            except NotApplicable as error:
                raise OptionError("regions", f"{error}. Give one for each sample.") from None
        if given is None:
            votes = torch.ones_like(predicted) if region is None else region.long()
            areas = votes.new_zeros(logits.shape[:2])
            areas.scatter_add_(1, predicted.flatten(1), votes.flatten(1))
            areas[:, 0] = 0
            given = areas.argmax(1)
        if region is None:
            region = predicted == given.view(-1, *[1] * (predicted.ndim - 1))
        return {"target": given, "region": region}

    def scores(self, output: Tensor, targets: Targets) -> Tensor:
        return _mean_over(targets["region"], as_classes(output))

    def probabilities(self, output: Tensor, targets: Targets) -> Tensor:
        return chosen(_mean_over(targets["region"], class_probabilities(output)), targets)

    def region(self, targets: Targets, shape: tuple[int, ...]) -> Tensor:
        region = targets["region"]
        if len(shape) == region.ndim:  # A signal's map keeps its channels.
            return _resized(region, shape[1:])[:, None].expand(-1, *shape)
        return _resized(region, shape)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(
            as_classes(output), _on_grid(labels, output), ignore_index=UNLABELLED
        )

    def errors(self, output: Tensor, labels: Tensor) -> Tensor:
        """The share that is wrong, of the positions that are or should be other than class 0."""
        true, found = _on_grid(labels, output).flatten(1), as_classes(output).argmax(1).flatten(1)
        counted = (true != UNLABELLED) & ((true > 0) | (found > 0))
        wrong = (counted & (true != found)).sum(1)
        return where_finite(wrong / counted.sum(1).clamp(min=1), output)

    def _given_regions(self, samples: Tensor, masks: Tensor | None) -> Tensor | None:
        if isinstance(self.regions, Tensor):
            if (last := int(samples.max())) >= len(self.regions):
                raise OptionError("regions", f"it has {len(self.regions)} rows, and no row {last}.")
            return self.regions[samples] >= 0.5
        if self.regions and masks is None:
            raise OptionError("regions", 'it is "masks", and none were given.')
        return masks if self.regions else None


def _mean_over(region: Tensor, values: Tensor) -> Tensor:
    """For each class. An empty region gives 0, and so a map that is undefined."""
    weights = _resized(region, values.shape[2:]).flatten(1).to(values)
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
    return (values.flatten(2) @ weights[..., None])[..., 0]


def _resized(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    if values.ndim == len(shape) + 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != len(shape) + 1:
        raise NotApplicable(f"a mask of shape {tuple(values.shape[1:])} is not like {tuple(shape)}")
    if values.shape[1:] == shape:
        return values
    return F.interpolate(values[:, None].float(), shape, mode="nearest-exact")[:, 0].to(
        values.dtype
    )


def _on_grid(labels: Tensor, output: Tensor) -> Tensor:
    if labels.is_floating_point():
        raise ValueError(
            "a position's label should be a whole number. For a real output such as depth, give a"
            " function of the output as the task"
        )
    return _resized(labels, output.shape[2:])
