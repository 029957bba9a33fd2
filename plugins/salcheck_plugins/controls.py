"""Maps made without a model. An explainer has to be more than these."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from salcheck import ControlBatch, NotApplicable, explainer


@explainer(signed=False)
def sobel(batch: ControlBatch) -> Tensor:
    """Edges: the magnitude of the Sobel derivatives of the channel mean."""
    axes = _spatial_axes(batch)
    grey = (
        batch.inputs.mean(batch.channel_axis, keepdim=True) if batch.channel_axis else batch.inputs
    )
    derivatives = []
    for along in axes:
        values = grey
        for axis in axes:
            before, after = _neighbours(values, axis)
            values = after - before if axis == along else before + 2 * values + after
        derivatives.append(values)
    magnitude = derivatives[0].abs()
    for derivative in derivatives[1:]:
        magnitude = torch.hypot(magnitude, derivative)
    return magnitude


@explainer(signed=False)
def gaussian(batch: ControlBatch, *, width: PositiveFloat = 0.25) -> Tensor:
    """A centred blob, whose standard deviation is `width` of each side."""
    axes = _spatial_axes(batch)
    channels = batch.channel_axis
    squares = torch.zeros_like(batch.inputs.narrow(channels, 0, 1) if channels else batch.inputs)
    for axis in axes:
        size = squares.shape[axis]
        distance = (torch.arange(size).to(squares) - (size - 1) / 2) / (width * size)
        squares += distance.square().reshape(size, *[1] * (squares.ndim - axis - 1))
    return torch.exp(-squares / 2)


@explainer(signed=False)
def deviation(batch: ControlBatch, *, background: Annotated[int, Field(ge=2)] = 256) -> Tensor:
    """Each feature's distance from its mean, in standard deviations of the run's samples."""
    spread, mean = torch.std_mean(batch.background(background), 0, correction=0)
    return ((batch.inputs - mean).abs() / spread).where(spread > 0, 0)


@explainer(signed=False)
def region(batch: ControlBatch) -> Tensor:
    """The segment or box that is explained. Any map lies near it, whatever the weights."""
    return batch.region.to(batch.inputs.dtype)


@explainer(signed=False)
def embedding_norm(batch: ControlBatch) -> Tensor:
    """The length of each token's trained embedding, which mostly tells how rare the token is."""
    if not batch.is_text:
        raise NotApplicable("it is for text.")
    return batch.inputs.square().sum(2).sqrt()


@explainer(signed=False)
def position(batch: ControlBatch) -> Tensor:
    """Each token's place in its text: later tokens count for more."""
    places = batch.words + 1
    # Once for each word, since a word's tokens are summed.
    begins = places.diff(prepend=torch.zeros_like(places[:, :1])) != 0
    return (places * begins).to(batch.inputs)


def the_input(batch: ControlBatch) -> Tensor:
    """The input itself."""
    return batch.inputs


def noise(batch: ControlBatch) -> Tensor:
    """Seeded Gaussian noise."""
    return batch.noise()


def _spatial_axes(batch: ControlBatch) -> list[int]:
    if batch.channel_axis is None and batch.inputs.ndim < 4:
        raise NotApplicable(
            "it needs pictures, volumes, or signals with `channel_axis` set, not inputs of shape"
            f" (N, {', '.join(map(str, batch.inputs.shape[1:]))})."
        )
    return [axis for axis in range(1, batch.inputs.ndim) if axis != batch.channel_axis]


def _neighbours(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The values one step before and after, mirrored at the borders."""
    last = values.shape[axis] - 1
    index = torch.arange(last + 1, device=values.device)
    before, after = (
        (index - 1).abs().clamp(max=last),
        (last - (last - index - 1).abs()).clamp(min=0),
    )
    return values.index_select(axis, before), values.index_select(axis, after)
