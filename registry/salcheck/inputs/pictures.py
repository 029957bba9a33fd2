"""Picture files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from salcheck.errors import SalcheckError
from salcheck.inputs.paths import decoding
from salcheck.inputs.rasters import Raster, deep_raster, orientation_of, tiff_raster

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
)

type Picture = Image | Raster


def pixel_count(shape: tuple[int, ...]) -> int:
    """Of [..., height, width], for the limits. Every four bands or pages count as one picture."""
    return max(prod(shape[-2:]), prod(shape) // 4)


@contextmanager
def opened(path: Path) -> Iterator[Picture]:
    """A picture of which only the header has been read."""
    from PIL import Image

    with _decoding(path):
        if raster := tiff_raster(path):
            if pixel_count(raster.shape) > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield raster
            return
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(path)
        with picture:
            if pixel_count(picture.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield deep_raster(picture, path) or picture


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    from PIL.Image import DecompressionBombError

    with decoding(f"the picture {path}", "Remove it, or save it again as PNG or TIFF."):
        try:
            yield
        except DecompressionBombError:
            raise SalcheckError(
                f"{path} has more pixels than the limit, {MAX_PIXELS:,}. Scale it down."
            ) from None


def open_picture(path: Path) -> Picture:
    """A picture, upright as a viewer shows it."""
    from PIL import ImageOps

    with opened(path) as picture:
        if isinstance(picture, Raster):
            return replace(picture, read=_decoding(path)(picture.read))
        upright = ImageOps.exif_transpose(picture)
        # Pillow widens 16-bit PGM files to 32 bits, which loses their range.
        return (
            upright.convert("I;16") if (picture.format, picture.mode) == ("PPM", "I") else upright
        )


def upright_size(picture: Picture) -> tuple[int, int]:
    """The width and height that `open_picture` will give. Pillow turns a TIFF's by itself."""
    on_its_side = not isinstance(picture, Raster) and orientation_of(picture) in (5, 6, 7, 8)
    return picture.size[::-1] if on_its_side else picture.size


def grid_of(picture: Picture) -> tuple[int, ...]:
    """[..., height, width], without the bands."""
    return picture.shape[1:] if isinstance(picture, Raster) else picture.size[::-1]


def is_grey(picture: Picture) -> bool:
    if isinstance(picture, Raster):
        return picture.bands == 1
    return picture.mode in ("1", "L", "LA", "F") or picture.mode.startswith("I")
