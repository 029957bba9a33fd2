"""The palettes of the page and the figures. None sets red against green."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Colour = tuple[int, int, int]

MISSING = "#e9ebee"
CURVE = "#0b5f9e"
# Each level of a curve has a colour, and dashes that tell it apart in grey.
LEVELS = {
    "threshold": ("#a84400", (1, 0)),
    "chance": ("#57606a", (1.5, 2.5)),
    "control": ("#8a5fbf", (6, 3)),
    "resampled": ("#1b1f24", (7, 2, 1.5, 2)),
}
OUTLINE: Colour = (255, 214, 0)
WHITE: Colour = (255, 255, 255)
PASS_TO_FAIL = [(140, 192, 230), (250, 250, 247), (245, 162, 85)]
NEUTRAL = [WHITE, (176, 168, 214)]
AGAINST_TO_FOR = [(5, 48, 97), (67, 147, 195), WHITE, (214, 96, 77), (103, 0, 31)]
# Without the darkest shades, on which letters could not be read.
BEHIND_TEXT = [(90, 162, 208), WHITE, (232, 118, 98)]
TEXT_KEY = (
    "Red counts for the explained score and blue against it; a magnitude is only red. Each map is"
    " scaled on its own. Grey tokens count for nothing."
)


def ramp(values: ArrayLike, places: ArrayLike, colours: Sequence[Colour]) -> NDArray[np.uint8]:
    """RGB between `colours`, which lie at `places`."""
    x, xp = np.asarray(values, float), np.asarray(places, float)
    channels = [np.interp(x, xp, channel) for channel in zip(*colours, strict=True)]
    return np.stack(channels, -1).round().astype(np.uint8)


def of_cell(cell: Any, threshold: float) -> str:
    """Blue below the threshold and orange above; neutral where there is nothing to pass."""
    if math.isnan(cell.retained) or cell.verdict == "undefined":
        return MISSING
    if not cell.verdict:
        return of_share(cell.retained)
    return "#" + ramp(cell.retained, (0, threshold, 1), PASS_TO_FAIL).tobytes().hex()


def of_share(value: float) -> str:
    return MISSING if math.isnan(value) else "#" + ramp(value, (0, 1), NEUTRAL).tobytes().hex()
