"""Draws one input or map in the way that fits its data: a picture, a trace or bars."""

import base64
import io
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

from salcheck.report.colours import AGAINST_TO_FOR, OUTLINE, ramp

MOST_FEATURES = 32
MOST_TRACES = 16
BAR_LENGTH = 64
# A small input is enlarged to about this many pixels, so that an outline hides little of it.
OUTLINED_SIDE = 192
# Shades on each side of zero. More would not show, and noise in more shades makes larger files.
SHADES = 31
PALETTE = ramp(range(-SHADES, SHADES + 1), np.linspace(-SHADES, SHADES, 5), AGAINST_TO_FOR)
CAPTIONS = {
    "image": "",
    "volume": "Of a volume, the middle slice along its first axis is shown.",
    "signal": "Positions run from left to right, and a bar's height is the map's value.",
    "channels": "The long axis runs from left to right, with a band for each channel.",
    "table": "Each feature has a bar.",
}


class Painter:
    """For the data that `run.json` describes. Larger maps are shrunk to `side` pixels."""

    def __init__(self, data: dict[str, Any], side: int = 1024) -> None:
        sizes, names = list(data["shape"]), data["feature_names"]
        has_channels = data["channel_axis"] is not None
        if has_channels:
            del sizes[data["channel_axis"] - (data["channel_axis"] > 0)]
        self._side, self._turned, self.features = side, False, list[str]()
        if len(sizes) < 2 and not has_channels and math.prod(sizes) <= MOST_FEATURES:
            self.kind, self.features = "table", names or list(map(str, range(math.prod(sizes))))
            self.aspect = 7 / len(self.features)
        elif len(sizes) < 2:
            self.kind, self.aspect = "signal", 2.0
        elif (
            len(sizes) == 2 and not has_channels and min(sizes) <= min(MOST_TRACES, max(sizes) / 4)
        ):
            self.kind, self.aspect, self._turned = "channels", 2.0, sizes[0] > sizes[1]
        else:
            self.kind = "image" if len(sizes) == 2 else "volume"
            self.aspect = min(max(sizes[-1] / sizes[-2], 0.5), 3)
        self.caption = CAPTIONS[self.kind]

    def map(self, image: NDArray[Any], view: str) -> Image.Image:
        values, signed = self._plane(image) / np.float32(127), view == "signed"
        if self.kind == "table":
            shades = _feature_bars(values[0], signed)
        elif self.kind == "signal":
            shades = _bars(_shrunk(values, max(self._side, 128))[0], signed)
        else:
            shades = _shrunk(values, self._side)
        return _coloured(shades)

    def input(self, channels: NDArray[Any], region: NDArray[Any] | None = None) -> Image.Image:
        values = np.nan_to_num(channels.astype(float), posinf=0, neginf=0)
        if self.kind == "table":
            row = values.ravel() / (np.abs(values).max() or 1)
            return _coloured(np.abs(_feature_bars(row, row.min() < 0))).convert("L")
        if self.kind in ("signal", "channels"):
            lines = values.reshape(len(values), -1)
            return _traces(self._plane(values) if self.kind == "channels" else lines)
        planes = np.stack([self._plane(channel) for channel in values], -1)
        pixels = planes if len(values) == 3 else planes.mean(-1)
        image = Image.fromarray((_unit(pixels) * 255).round().astype(np.uint8))
        return image if region is None else _outlined(image, self._plane(region) > 0)

    def region_note(self, region: NDArray[Any] | None) -> str:
        if region is None or self.kind not in ("image", "volume"):
            return ""
        if region.any():
            return "The yellow outline on the input is the explained region or box."
        where = "outside this slice" if self.kind == "volume" else "empty or too small to draw"
        return f"The explained region is {where}."

    def _plane(self, values: NDArray[Any]) -> NDArray[Any]:
        plane = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        return plane.T if self._turned else plane


def data_url(image: Image.Image) -> str:
    png = io.BytesIO()
    image.save(png, "png", compress_type=zlib.Z_RLE)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _coloured(shades: NDArray[Any]) -> Image.Image:
    image = Image.fromarray((np.rint(shades * SHADES) + SHADES).astype(np.uint8))
    image.putpalette(PALETTE.tobytes())
    return image


def _outlined(image: Image.Image, inside: NDArray[np.bool_]) -> Image.Image:
    """A yellow line inside the region's edge and a black one outside show on any picture."""
    scale = max(1, OUTLINED_SIDE // max(image.size))
    size = scale * image.width, scale * image.height
    image = image.convert("RGB").resize(size, Image.Resampling.NEAREST)
    region = Image.fromarray(inside).convert("L").resize(size, Image.Resampling.NEAREST)
    # With a margin, so that the line also runs along the picture's border.
    core = ImageOps.crop(ImageOps.expand(region, 2).filter(ImageFilter.MinFilter(5)), 2)
    image.paste("black", mask=ImageChops.subtract(region.filter(ImageFilter.MaxFilter(3)), region))
    image.paste(OUTLINE, mask=ImageChops.subtract(region, core))
    return image


def _shrunk(values: NDArray[Any], side: int) -> NDArray[Any]:
    """Means of blocks, scaled up again: averaging would leave a noisy map pale."""
    down, across = (math.ceil(size / side) for size in values.shape)
    if down == across == 1:
        return values
    small = np.asarray(Image.fromarray(values.astype(np.float32)).reduce((across, down)))
    return np.asarray(small * (np.abs(values).max() / (np.abs(small).max() or 1))).clip(-1, 1)


def _bars(values: NDArray[Any], signed: bool) -> NDArray[Any]:
    """Upright bars from zero, in the shade of their sign."""
    heights = np.linspace(1, -1 if signed else 0, BAR_LENGTH + 1)[:, None]
    inside = (heights * values >= 0) & (np.abs(heights) <= np.abs(values))
    return np.asarray(inside * np.sign(values) * 0.7)


def _feature_bars(values: NDArray[Any], signed: bool) -> NDArray[Any]:
    """Level bars, one below the other, with gaps between them."""
    return _bars(np.kron(values, [0, 1, 1, 1, 1, 0]), signed)[::-1].T


def _traces(channels: NDArray[Any]) -> Image.Image:
    image, shown = Image.new("L", (384, 192), 255), channels[:MOST_TRACES]
    for index, channel in enumerate(shown):
        xs = np.linspace(0, image.width - 1, len(channel))
        ys = (index + 0.9 - 0.8 * _unit(channel)) * image.height / len(shown)
        ImageDraw.Draw(image).line(np.stack([xs, ys], 1).ravel().tolist(), fill=30, width=2)
    return image


def _unit(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))
