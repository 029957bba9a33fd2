"""From a picture to a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.errors import SalcheckError
from salcheck.inputs.pictures import MAX_PIXELS, Picture, pixel_count
from salcheck.inputs.rasters import Raster

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_INPUT_PIXELS = 25_000_000

type Preprocessing = Callable[[Image | Tensor], Tensor]
"""A model's own. It takes 8 bits as a picture, and more as [bands, height, width] in [0, 1]."""

_WHITE = {"bool": 1, "uint8": 255, "uint16": 65535}
_LUMA = (0.299, 0.587, 0.114)


def channel_counts(picture: Picture) -> list[int]:
    """The numbers of channels that it can be read with. Grey and colour convert into each other."""
    if not isinstance(picture, Raster):
        return [1, 3, *[len(picture.mode)] * (picture.mode in ("LA", "RGBA"))]
    plain = [1, 3] if picture.is_rgb or picture.bands == 1 else [picture.bands]
    return plain + [picture.shape[0]] * picture.has_alpha


def with_channels(planes: Tensor, channels: int) -> Tensor:
    """Grey as colour or colour as grey, with Pillow's weights."""
    if (len(planes), channels) == (3, 1):
        return torch.einsum("c,c...->...", torch.tensor(_LUMA), planes)[None]
    if len(planes) != channels and (len(planes), channels) != (1, 3):
        raise wrong_bands(len(planes), f"the model takes {channels}")
    return planes.expand(channels, *planes.shape[1:])


def wrong_bands(bands: int, expectation: str) -> SalcheckError:
    return SalcheckError(
        f"it has {bands} band{'s' * (bands != 1)}, but {expectation}. Save the pictures with the "
        "bands that the model was trained on, or choose these in a `factory`."
    )


@dataclass(frozen=True)
class PicturePipeline:
    """Turns a picture into [channels, ..., height, width], by the model's own way if it has one."""

    channels: int = 3
    resize: list[int] | None = None
    crop: list[int] | None = None
    scale: float | None = None
    preprocess: Preprocessing | None = None
    normalize: Preprocessing | None = None

    def __call__(self, picture: Picture) -> Tensor:
        if not self.preprocess and self.channels not in (counts := channel_counts(picture)):
            raise wrong_bands(counts[-1], f"the inputs have {self.channels}")
        if isinstance(picture, Raster):
            # Alpha is dropped, as the loaders of torchvision, timm and transformers drop it.
            keeps_alpha = not self.preprocess and self.channels == picture.shape[0]
            planes = picture.read()[: None if keeps_alpha else picture.bands]
        elif picture.mode == "F" or picture.mode.startswith("I"):
            planes = np.asarray(picture)[None]
        else:
            picture = picture.convert("RGBA") if picture.mode == "P" else picture
            if self.preprocess:
                return self.preprocess(picture.convert("RGB"))
            if self.channels in (1, 3):
                picture = picture.convert("L" if self.channels == 1 else "RGB")
            planes = np.moveaxis(np.atleast_3d(np.asarray(picture)), -1, 0)
        white = self.scale or _WHITE.get(planes.dtype.name)
        if white is None or planes.dtype.kind == "c":
            raise SalcheckError(
                f"its values are {planes.dtype.name}. Set `scale` to the value of white, or to 1 "
                "to pass real numbers as they are."
            )
        if self.preprocess:
            return self.preprocess((_as_floats(planes) / white).clamp(0, 1))
        planes = planes if planes.dtype == np.uint8 else planes.astype(np.float32)
        values = with_channels(_as_floats(self._framed(planes)) / white, self.channels)
        return self.normalize(values.clamp(0, 1)) if self.normalize else values

    def mask(self, foreground: NDArray[np.bool_]) -> Tensor:
        """A mask after the same resizing and cropping."""
        return self._coverage(foreground) > 0

    def label_map(self, labels: NDArray[Any]) -> NDArray[Any]:
        """A class for each pixel, after the same resizing and cropping."""
        classes = np.unique(labels)
        coverage = torch.stack([self._coverage(labels == each) for each in classes])
        return np.asarray(classes[coverage.argmax(0).numpy()])

    def _coverage(self, foreground: NDArray[np.bool_]) -> Tensor:
        """Grows with the foreground's share of a pixel, and is positive above a half."""
        from PIL import Image

        levels = foreground.astype(np.uint8) * 255
        if self.preprocess is None:
            return _as_floats(self._framed(levels)) - 127
        picture = Image.fromarray(levels).convert("RGB")
        grey = self.preprocess(Image.new("RGB", picture.size, (127, 127, 127)))
        return (self.preprocess(picture) - grey)[0]

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """Width and height after `resize`, which as one number sets the shorter side."""
        if not self.resize:
            return width, height
        if len(self.resize) == 2:
            return self.resize[1], self.resize[0]
        shorter = min(width, height)
        return self.resize[0] * width // shorter, self.resize[0] * height // shorter

    def framed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """[..., height, width] after `resize` and `crop`."""
        width, height = self.resized(shape[-1], shape[-2])
        resized = (*shape[:-2], height, width)
        if pixel_count(resized) > (MAX_PIXELS if self.crop else MAX_INPUT_PIXELS):
            raise SalcheckError(
                f"{' x '.join(map(str, resized))} is above the limit for an input, "
                f"{MAX_INPUT_PIXELS:,} pixels. Set `resize` to the size that the model was "
                "trained on."
            )
        return (*shape[:-2], self.crop[0], self.crop[-1]) if self.crop else resized

    def _framed(self, planes: NDArray[Any]) -> NDArray[Any]:
        """Resize each plane, then crop its centre, to the pixel as torchvision does."""
        from PIL import Image

        *leading, rows, columns = self.framed_shape(planes.shape)
        width, height = self.resized(planes.shape[-1], planes.shape[-2])
        if rows > height or columns > width:
            raise SalcheckError(
                f"a crop of {rows} x {columns} does not fit into {height} x {width}. "
                "Set `resize` to at least the size of `crop`."
            )
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        framed = [
            Image.fromarray(plane)
            .resize((width, height), Image.Resampling.BILINEAR)
            .crop((left, top, left + columns, top + rows))
            for plane in planes.reshape(prod(leading), *planes.shape[-2:])
        ]
        return np.array(framed).reshape(*leading, rows, columns)


def _as_floats(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32, order="C"))
