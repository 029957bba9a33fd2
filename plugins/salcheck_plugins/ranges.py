import torch
from torch import Tensor

from salcheck import Batch
from salcheck_plugins.removal.fills import movable


def range_of(batch: Batch) -> Tensor:
    """The range of each sample's values, as the scale for noise at each position.

    Padding neither sets the range nor is disturbed, as a model may know it by its value.
    """
    inputs, valid = batch.inputs, movable(batch)
    axes = tuple(range(1, inputs.ndim))
    low, high = inputs.where(valid, torch.inf), inputs.where(valid, -torch.inf)
    return valid * (high.amax(axes, keepdim=True) - low.amin(axes, keepdim=True))
