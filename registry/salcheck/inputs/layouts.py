"""Where the channels of a stored sample are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.errors import SalcheckError
from salcheck.inputs.data_table import Layout
from salcheck.inputs.rasters import Raster

Shape = tuple[int, ...]


def channels_first(batch: NDArray[Any], layout: Layout) -> NDArray[Any]:
    if layout == "channels_last":
        return np.moveaxis(batch, -1, 1)
    return batch[:, None] if layout == "no_channel" else batch


def laid_out(stack: Raster, layout: Layout) -> Raster:
    return stack.arranged(lambda values: channels_first(values[None], layout)[0])


def layout_of(shape: Shape, accepts: Callable[[Shape], bool]) -> Layout:
    """As stored, unless that looks wrong or the model refuses it; then the one layout it takes."""
    batch = np.broadcast_to(0, (1, *shape))
    looks_last = len(shape) > 2 and shape[-1] <= 4 < shape[0]
    if not looks_last and accepts(shape):
        return "channels_first"
    layouts: list[Layout] = ["channels_first", "channels_last", "no_channel"]
    accepted = [each for each in layouts if accepts(channels_first(batch, each).shape[1:])]
    if len(accepted) == 1:
        return accepted[0]
    if accepted or looks_last:
        raise _unknown_layout(shape)
    return "channels_first"


def picture_layout(shape: tuple[int, ...]) -> Layout:
    if len(shape) == 2:
        return "no_channel"
    if (shape[0] <= 4) == (shape[-1] <= 4):
        raise _unknown_layout(shape)
    return "channels_first" if shape[0] <= 4 else "channels_last"


def _unknown_layout(shape: tuple[int, ...]) -> SalcheckError:
    return SalcheckError(
        f"a sample has the shape {list(shape)}, and it is not clear where its channels are. Set "
        'layout = "channels_last" to move the last axis to the front, "no_channel" to add an '
        'axis, or "channels_first" to pass it as stored.'
    )
