"""What takes the place of the values that are taken out. A baseline is a fill of all of them."""

from collections.abc import Callable, Hashable
from typing import Annotated, Any, get_args

import torch
from pydantic import ValidatorFunctionWrapHandler, WrapValidator
from torch import Tensor

from salcheck import Batch, NotApplicable, NumberOrArray, OptionError
from salcheck_plugins.removal.inpainting import inpainted

BLUR_WIDTH = 0.05
LINEAR_NOISE = 0.01


def _blurred(batch: Batch) -> Tensor:
    from scipy.ndimage import gaussian_filter

    _need_neighbours(batch, "blur")
    blurred, valid = batch.inputs.clone(), like_inputs(batch, batch.valid)
    for sample, inside in zip(blurred, valid, strict=True):
        sides = (along.max() - along.min() for along in inside.nonzero().T)
        widths = [BLUR_WIDTH * (int(side) + 1) if side else 0 for side in sides]
        total, weight = (
            torch.from_numpy(gaussian_filter(each.cpu().double().numpy(), widths, mode="constant"))
            for each in (sample * inside, inside)
        )
        sample.copy_((total / weight).nan_to_num())
    return blurred


NAMED: dict[str, Callable[[Batch], Tensor]] = {
    "mean": lambda batch: batch.mean(),
    "sample": lambda batch: batch.other(),
    "blur": lambda batch: batch.once("blurred", lambda: _blurred(batch)),
    "mask": lambda batch: batch.special("mask"),
    "unknown": lambda batch: batch.special("unknown"),
    "padding": lambda batch: batch.special("padding"),
}


def _name_or_values(value: Any, number_or_array: ValidatorFunctionWrapHandler) -> Any:
    names = [*NAMED, "linear"]
    if value is None or (isinstance(value, str) and value.lower() in names):
        return value and value.lower()
    if isinstance(value, str) and "." not in value:
        raise ValueError(f"expected a number, a .npy file or one of {names}, not {value!r}.")
    return number_or_array(value)


Fill = Annotated[
    float | Tensor | str | None, get_args(NumberOrArray)[1], WrapValidator(_name_or_values)
]
"""The type of an option: a number, one sample, or a name. None leaves the choice to the plugin."""


def or_usual(batch: Batch, fill: Fill) -> Fill:
    """Zero is an extreme value in a table's raw columns, so there the usual fill is the mean."""
    return ("mean" if batch.is_table else blanks(batch)[0]) if fill is None else fill


def blanks(batch: Batch) -> list[Fill]:
    """What stands for nothing: the mask and unknown tokens that a text has, or else zero."""
    return [name for name in ("mask", "unknown") if name in batch.special_tokens] or [0.0]


def key_of(fill: Fill) -> Hashable:
    return (fill.shape, fill.cpu().double().numpy().tobytes()) if isinstance(fill, Tensor) else fill


def baseline_for(batch: Batch, baseline: Fill, option: str = "baseline") -> Tensor:
    """A fill shaped like the inputs. The positions that do not count keep their values."""
    inputs, baseline = batch.inputs, blanks(batch)[0] if baseline is None else baseline
    if baseline == "linear":
        raise OptionError(option, '"linear" fills gaps from their borders, so it is no baseline.')
    if isinstance(baseline, str):
        values = NAMED[baseline](batch)
    else:
        values = torch.as_tensor(baseline, dtype=inputs.dtype)
    try:
        values = values.to(inputs).expand_as(inputs if isinstance(baseline, str) else inputs[:1])
    except RuntimeError:
        raise OptionError(
            option,
            f"its shape is {tuple(values.shape)}; expected a number or one sample of shape"
            f" {tuple(inputs.shape[1:])}.",
        ) from None
    return values.where(movable(batch), inputs)


def filled(batch: Batch, fill: Fill, removed: Tensor, option: str = "baseline") -> Tensor:
    """The inputs for masks `[sets, N, *positions]` of what to take out, as rows that cycle."""
    removed = like_inputs(batch, removed)
    if fill != "linear":
        return baseline_for(batch, fill, option).where(removed, batch.inputs).flatten(0, 1)
    _need_neighbours(batch, "linear")
    inputs, valid = batch.inputs, like_inputs(batch, batch.valid)
    axes = [axis for axis in range(1, inputs.ndim) if axis != batch.channel_axis]
    values = inputs.where(valid, torch.nan).flatten(1)
    spreads = (values - values.nanmean(1, True)).square().nanmean(1).sqrt()
    noise = LINEAR_NOISE * spreads.view(-1, *[1] * (inputs.ndim - 1)) * batch.noise()
    return torch.cat([inpainted(inputs, gaps, valid, axes) + noise * gaps for gaps in removed])


def movable(batch: Batch) -> Tensor:
    """Where inputs may be changed: at valid positions, and at all tokens of a valid word."""
    return like_inputs(batch, batch.words >= 0 if batch.is_text else batch.valid)


def like_inputs(batch: Batch, maps: Tensor) -> Tensor:
    """Maps `[..., N, *positions]`, with an axis that stands for all channels."""
    axis = batch.channel_axis
    return maps if axis is None else maps.unsqueeze(axis - batch.inputs.ndim)


def _need_neighbours(batch: Batch, name: str) -> None:
    if batch.is_table or batch.is_text:
        raise NotApplicable(
            f"the fill {name!r} needs neighbours, which columns and tokens are not."
        )
