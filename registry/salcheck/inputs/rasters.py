"""Pictures that Pillow would cut: more than 8 bits, more bands than colours, or several pages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION = 0x0112
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2


@dataclass(frozen=True)
class Raster:
    """Values shaped [bands or pages, ..., height, width], which are read when asked for."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    is_rgb: bool = False
    has_alpha: bool = False
    is_stack: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, as Pillow gives them."""
        return self.shape[-1], self.shape[-2]

    @property
    def bands(self) -> int:
        """Without alpha."""
        return self.shape[0] - self.has_alpha

    def arranged(self, move: Callable[[NDArray[Any]], NDArray[Any]]) -> Raster:
        """After a change of axes."""
        shape = move(np.broadcast_to(0, self.shape)).shape
        return replace(self, shape=shape, read=lambda: move(self.read()))

    def upright(self, orientation: int | None) -> Raster:
        """Turned and mirrored as the EXIF orientation asks."""
        down = -1 if orientation in (3, 4, 6, 7) else 1
        across = -1 if orientation in (2, 3, 7, 8) else 1
        flipped = self.arranged(lambda values: values[..., ::down, ::across])
        return (
            flipped.arranged(lambda values: values.mT) if orientation in (5, 6, 7, 8) else flipped
        )


def tiff_raster(path: Path) -> Raster | None:
    """A TIFF file, from its header. None for other files, and for what Pillow reads in full."""
    with path.open("rb") as file:
        if file.read(4) not in _TIFF_STARTS:
            return None
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        parts = _full_series(tiff)
        if len({(part.shape, part.dtype) for part in parts}) != 1:
            raise ValueError("its pages differ in size or type" if parts else "it has no pages")
        page, axes, shape = parts[0].keyframe, "Q" + parts[0].axes, (len(parts), *parts[0].shape)
        extra = list(page.extrasamples)
        orientation = page.tags.valueof(ORIENTATION)
    band_axes = [at for at, axis in enumerate(axes) if axis in "CS"]
    page_axes = [at for at, axis in enumerate(axes) if axis not in "CSYX"]
    order = [*band_axes, *page_axes, axes.index("Y"), axes.index("X")]
    bands, pages = prod(shape[at] for at in band_axes), [shape[at] for at in page_axes]
    is_stack, colours = prod(pages) > 1, 3 if page.photometric == _RGB else 1
    has_alpha = bool(extra and extra[-1]) and bands == page.samplesperpixel and not is_stack
    if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        is_plain = bands == colours + has_alpha
    else:
        is_plain = bands == page.samplesperpixel
    if is_plain and not is_stack and page.dtype in (np.uint8, np.bool_):
        return None

    def read() -> NDArray[Any]:
        with tifffile.TiffFile(path) as tiff:
            return np.stack([part.asarray() for part in _full_series(tiff)]).reshape(shape)

    leading = [length for length in (bands, *pages) if length > 1] or [1]
    final = (*leading, shape[order[-2]], shape[order[-1]])
    raster = Raster(shape, read, colours == 3 and is_plain, has_alpha, is_stack)
    return raster.arranged(lambda values: values.transpose(order).reshape(final)).upright(
        orientation
    )


def _full_series(tiff: Any) -> list[Any]:
    """Without thumbnails, overviews and transparency masks."""
    return [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]


def deep_raster(picture: Image, path: Path) -> Raster | None:
    """The full depth of a file that Pillow opened with 8 bits a band. None if it has no more."""
    if picture.mode.startswith(("I", "F")) or not _has_more_than_8_bits(picture, path):
        return None
    if picture.format != "PNG":
        raise ValueError(f"as {picture.format}, it could be read with only 8 of its bits a band")
    import imagecodecs

    bands = {2: 3, 4: 2, 6: 4}[_start(path, 26)[25]]  # By PNG's colour type.

    def read() -> NDArray[Any]:
        return np.moveaxis(imagecodecs.png_decode(path.read_bytes())[..., :bands], -1, 0)

    raster = Raster((bands, picture.height, picture.width), read, bands > 2, bands != 3)
    return raster.upright(orientation_of(picture))


def orientation_of(picture: Image) -> int | None:
    """From the header alone."""
    return picture.getexif().get(ORIENTATION) if "exif" in picture.info else None


def _has_more_than_8_bits(picture: Any, path: Path) -> bool:
    """Pillow does not tell, so this reads each format's own field."""
    match picture.format:
        case "PNG":
            return _start(path, 26)[24] > 8
        case "PPM":
            return picture.mode == "RGB" and picture.tile[0][3][-1] in range(256, 65536)
        case "JPEG2000":
            size_segment = _start(path).partition(b"\xff\x4f\xff\x51")[2]
            return len(size_segment) > 38 and size_segment[38] & 0x7F >= 8
        case "AVIF":
            configuration = _start(path).partition(b"av1C")[2]
            return len(configuration) > 2 and bool(configuration[2] & 0x40)
    return bool(picture.info.get("bit_depth", 8) > 8)  # Set by the plugin for HEIC.


def _start(path: Path, length: int = 2**20) -> bytes:
    with path.open("rb") as file:
        return file.read(length)
