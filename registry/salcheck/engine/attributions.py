"""From attributions to maps, and from maps to small pictures."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from salcheck.data.arrays import as_tensor
from salcheck.data.samples import Samples
from salcheck.data.text import WORDS, by_word
from salcheck.model.devices import to_device

PICTURE_SIDE = 128
PICTURE_LENGTH = 1024
CANCELLED = 2e-5


def numbers(returned: Any, device: torch.device) -> Tensor:
    """What a plugin returned, as a floating-point tensor that it can no longer change."""
    if not isinstance(returned, Tensor | np.ndarray | list):
        raise TypeError(f"it returned {type(returned).__name__}, not a tensor or array")
    tensor = returned.detach() if isinstance(returned, Tensor) else as_tensor(returned)
    if tensor.is_complex():
        raise TypeError("it returned complex numbers")
    tensor = to_device(tensor, device)
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def checked_attributions(returned: Any, inputs: Tensor, channel_axis: int | None) -> Tensor:
    """Attributions of the inputs' shape, or with one channel."""
    attributions, shape = numbers(returned, inputs.device), tuple(inputs.shape)
    axes = [channel_axis] if channel_axis else [1, 2] if len(shape) == 3 else []
    if channel_axis and attributions.shape == shape[:channel_axis] + shape[channel_axis + 1 :]:
        return attributions.unsqueeze(channel_axis)
    allowed = [shape, *((*shape[:axis], 1, *shape[axis + 1 :]) for axis in axes)]
    if attributions.shape not in allowed:
        raise ValueError(
            f"it returned shape {tuple(attributions.shape)} for inputs of shape {shape}; expected"
            f" {' or '.join(map(str, dict.fromkeys(allowed)))}"
        )
    return attributions


def view_of(attributions: Tensor, view: str, samples: Samples, channel_axis: int | None) -> Tensor:
    """Maps, with zeros at the positions that do not count."""
    values = attributions.abs() if view == "magnitude" else attributions
    if channel_axis is None:
        values = values.expand_as(samples.inputs).contiguous()
    elif values.shape[channel_axis] > 1:
        values = values.sum(channel_axis)
    else:
        values = values.squeeze(channel_axis)
    if WORDS in samples.extras:
        words = samples.extras[WORDS]
        values = by_word(_without_rounding(values, attributions, words >= 0), words)
    return values if samples.valid is None else values.where(samples.valid, 0)


def _without_rounding(sums: Tensor, attributions: Tensor, counts: Tensor) -> Tensor:
    """Below a layer norm, a gradient sums to 0 over the width. What rounding leaves of that sum
    changes with any weight, and would pass for a sensitive map.
    """
    left, sizes = (
        each.where(counts, 0).amax(1) for each in (sums.abs(), attributions.abs().sum(2))
    )
    return sums.masked_fill((left < CANCELLED * sizes)[:, None] & sizes.isfinite()[:, None], 0)


def shrunk(values: Tensor) -> Tensor:
    """Channels `[C, *positions]` at a size fit for a page. A volume gives its middle slice."""
    if values.ndim == 4:
        values = values[:, values.shape[1] // 2]
    sizes = values.shape[1:]
    if len(sizes) == 2 and min(sizes) > 64:
        step = -(-max(sizes) // PICTURE_SIDE)
        target = [max(1, size // step) for size in sizes]
    else:
        target = [min(size, PICTURE_LENGTH) for size in sizes]
    if list(sizes) == target:
        return values
    return nn.functional.interpolate(values[None], target, mode="area")[0]


def picture_of(one_map: Tensor, valid: Tensor | None, is_text: bool) -> NDArray[np.int8]:
    """A map for display, in 127ths of its 99.5th percentile in magnitude."""
    small = one_map if is_text else shrunk(one_map[None])[0]
    values = np.nan_to_num(small.cpu().double().numpy(), posinf=0, neginf=0)
    sizes = np.sort(np.abs(values), axis=None)
    share = 1 if valid is None else float(valid.float().mean())
    scale = sizes[int((1 - 0.005 * share) * len(sizes))] or sizes[-1] or 1
    picture: NDArray[np.int8] = np.rint(np.clip(values / scale, -1, 1) * 127).astype(np.int8)
    return picture


def pictures_of_input(sample: Samples, channel_axis: int | None) -> dict[str, NDArray[Any]]:
    """One sample's input, and the region that its task explains."""
    image = sample.inputs.float()
    image = image if channel_axis is None else image.movedim(channel_axis, 1)[0]
    if sample.valid is not None and sample.region is None:  # Padding must not set the scale.
        image = image.where(sample.valid, image[sample.valid.expand_as(image)].min())
    found = {"input": shrunk(image).numpy()}
    if sample.region is not None:
        found["region"] = (shrunk(sample.region.float())[0] >= 0.5).to(torch.int8).mul(127).numpy()
    return found
