"""From stored samples to the batches that the model takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.errors import SalcheckError, located
from salcheck.files.arrays import Array, as_array
from salcheck.files.data_table import DataTable, Layout
from salcheck.files.folders import Pictures, Volumes
from salcheck.files.picture_pipeline import (
    PicturePipeline,
    Preprocessing,
    channel_counts,
    wrong_bands,
)
from salcheck.files.pictures import Picture, is_grey, opened, upright_size
from salcheck.files.probe import Probe
from salcheck.files.rasters import Raster
from salcheck.files.rows import Rows, stack
from salcheck.files.sources import Items
from salcheck.files.volumes import volume_shape

if TYPE_CHECKING:
    from PIL.Image import Image

Samples = Array | Pictures | Volumes | Items
Shape = tuple[int, ...]

_ONE_SIZE = "Set resize = [height, width], or both `resize` and `crop`."


@dataclass(frozen=True)
class ArrayReader:
    """Batches from an array, or from items that are arrays."""

    samples: Array | Volumes | Items
    layout: Layout
    table: DataTable
    feature_order: list[int] | None = None

    def __call__(self, rows: Rows) -> Tensor:
        # One copy changes layout, type and byte order, and leaves the source as it was.
        batch = torch.from_numpy(np.array(self.stored(rows), dtype=np.float32, order="C"))
        return _standardized(
            batch.div_(self.table.scale) if self.table.scale else batch, self.table
        )

    def stored(self, rows: Rows) -> NDArray[Any]:
        """The values as stored, with the channels first."""
        batch = _channels_first(_take(self.samples, rows), self.layout)
        if (order := self.feature_order) is None:
            return batch
        if batch.shape[1:].count(len(order)) != 1:
            raise SalcheckError(
                f"its {len(order)} features are in another order than the explained ones, and the "
                f"shape {list(batch.shape[1:])} does not show their axis. Return them in one order."
            )
        return batch.take(order, axis=batch.shape.index(len(order), 1))


@dataclass(frozen=True)
class ArrayPictures:
    """The rows of an 8-bit array, as pictures."""

    array: ArrayReader

    def __getitem__(self, row: int) -> "Image":
        from PIL import Image

        pixels = np.moveaxis(self.array.stored(np.array([row]))[0], 0, -1)
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


@dataclass(frozen=True)
class PictureReader:
    """Batches from pictures."""

    pictures: Pictures | Items | ArrayPictures
    pipeline: PicturePipeline
    table: DataTable
    layout: Layout = "channels_first"

    def __call__(self, rows: Rows) -> Tensor:
        names = [self.name(row) for row in rows]
        samples = []
        for row, name in zip(rows, names, strict=True):
            picture = self.picture(row)
            with located(f"sample {name}"):
                samples.append(self.pipeline(picture))
        return _standardized(stack(samples, names, _ONE_SIZE), self.table)

    def picture(self, row: int) -> Picture:
        picture: Picture = self.pictures[row]
        return _laid_out(picture, self.layout) if isinstance(picture, Raster) else picture

    def name(self, row: int) -> str:
        return self.pictures.names[row] if isinstance(self.pictures, Pictures) else str(row)


def input_reader(
    samples: Samples,
    rows: Rows,
    table: DataTable,
    preprocess: Preprocessing | None,
    probe: Probe,
) -> ArrayReader | PictureReader:
    """The reader for these samples. Whatever is in doubt is settled by the model, or refused."""
    if isinstance(samples, Pictures) or (
        isinstance(samples, Items) and hasattr(samples[rows[0]], "getbands")
    ):
        return _picture_reader(samples, rows, table, preprocess, probe)
    if isinstance(samples, Volumes):
        _survey_volumes(samples, rows)
    first = _take(samples, rows[:1])
    if first.dtype.kind not in "biuf" or first.ndim < 2 or not first.size:
        raise SalcheckError(
            f"expected real numbers shaped [samples, features, ...], not {first.dtype} shaped "
            f"{[len(samples), *first.shape[1:]]}."
        )
    may_be_pictures = first.dtype == np.uint8 and first.ndim in (3, 4)
    may_be_pictures &= not isinstance(samples, Volumes)
    is_raw = first.dtype.kind == "u" or (first.dtype.kind == "i" and first.ndim > 3)
    if is_raw and table.scale is None and not (may_be_pictures and preprocess):
        white = 65535 if first.dtype == np.uint16 else 255
        raise SalcheckError(
            f"the values are {first.dtype}, and the model may or may not expect them scaled. Set "
            f"scale = {white} to bring them into [0, 1], or scale = 1 to pass them as they are."
        )
    for_pictures = table.given("resize", "crop", "channels")
    if may_be_pictures and (preprocess or for_pictures):
        layout = table.layout or _picture_layout(first.shape[1:])
        if (channels := _channels_first(first, layout).shape[1:-2]) not in ((1,), (3,), (4,)):
            raise SalcheckError(f"with layout = {layout!r}, the pictures have {channels} channels.")
        pictures = ArrayPictures(ArrayReader(samples, layout, table))
        return _picture_reader(pictures, rows, table, preprocess, probe)
    if for_pictures:
        raise SalcheckError(
            f"`{for_pictures[0]}` is for pictures and uint8 arrays of them, and these samples are "
            f"{first.dtype} shaped {list(first.shape[1:])}. Remove it."
        )
    return ArrayReader(samples, table.layout or _layout(first.shape[1:], probe.accepts), table)


def _take(samples: Array | Volumes | Items, rows: Rows) -> NDArray[Any]:
    if isinstance(samples, Items | Volumes):
        return as_array([as_array(samples[row]) for row in rows])
    return samples[rows]


def _channels_first(batch: NDArray[Any], layout: Layout) -> NDArray[Any]:
    if layout == "channels_last":
        return np.moveaxis(batch, -1, 1)
    return batch[:, None] if layout == "no_channel" else batch


def _laid_out(stack: Raster, layout: Layout) -> Raster:
    return stack.arranged(lambda values: _channels_first(values[None], layout)[0])


def _layout(shape: Shape, accepts: Callable[[Shape], bool]) -> Layout:
    """As stored, unless that looks wrong or the model refuses it; then the one layout it takes."""
    batch = np.broadcast_to(0, (1, *shape))
    looks_last = len(shape) > 2 and shape[-1] <= 4 < shape[0]
    if not looks_last and accepts(shape):
        return "channels_first"
    layouts: list[Layout] = ["channels_first", "channels_last", "no_channel"]
    accepted = [each for each in layouts if accepts(_channels_first(batch, each).shape[1:])]
    if len(accepted) == 1:
        return accepted[0]
    if accepted or looks_last:
        raise _unknown_layout(shape)
    return "channels_first"


def _picture_layout(shape: tuple[int, ...]) -> Layout:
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


def _picture_reader(
    pictures: Pictures | Items | ArrayPictures,
    rows: Rows,
    table: DataTable,
    preprocess: Preprocessing | None,
    probe: Probe,
) -> PictureReader:
    if preprocess and not table.given("mean", "std"):
        if given := table.given("resize", "crop", "channels"):
            raise SalcheckError(
                f"the model brings its own preprocessing. Remove `{given[0]}`, or replace all of "
                "it by giving `mean` and `std` as well."
            )
        pipeline = PicturePipeline(scale=table.scale, preprocess=preprocess)
    else:
        pipeline = PicturePipeline(3, table.resize, table.crop, table.scale)
    reader = PictureReader(pictures, pipeline, table)
    first = reader.picture(rows[0])
    with located(f"sample {reader.name(rows[0])}"):
        if isinstance(first, Raster) and first.is_stack:
            reader = _stack_reader(reader, first, probe)
        elif table.layout and not isinstance(pictures, ArrayPictures):
            raise SalcheckError("`layout` is for arrays and stacks, not for pictures. Remove it.")
    all_grey = _survey(reader, rows)
    if pipeline.preprocess:
        return reader
    with located(f"sample {reader.name(rows[0])}"):
        channels = table.channels or _channels(reader, reader.picture(rows[0]), all_grey, probe)
    return replace(reader, pipeline=replace(pipeline, channels=channels))


def _stack_reader(reader: PictureReader, first: Raster, probe: Probe) -> PictureReader:
    """The pages of a TIFF may be bands, the slices of a volume, or the rows of one picture."""
    if reader.pipeline.preprocess:
        raise SalcheckError(
            "it has several pages, and the model's own preprocessing takes one picture. Save "
            "single pictures, or replace the preprocessing by giving `mean` and `std`."
        )

    def accepts(shape: Shape) -> bool:
        try:
            return probe.accepts(reader.pipeline.framed_shape(shape))
        except SalcheckError:
            return False

    return replace(reader, layout=reader.table.layout or _layout(first.shape, accepts))


def _channels(reader: PictureReader, first: Picture, all_grey: bool, probe: Probe) -> int:
    """The number that the model runs on. Where that leaves a choice, grey stays grey."""
    table, counts = reader.table, channel_counts(first)
    in_colour = not all_grey or len(table.mean or table.std or ()) == 3
    if in_colour and counts[:2] == [1, 3]:
        counts[:2] = 3, 1
    stored = first.shape[1:] if isinstance(first, Raster) else first.size[::-1]
    grid = reader.pipeline.framed_shape(stored)
    accepted = next((count for count in counts if probe.accepts((count, *grid))), None)
    if accepted is None and (usual := [n for n in (3, 1) if probe.accepts((n, *grid))]):
        raise wrong_bands(counts[0], f"the model takes {usual[0]}")
    return accepted or counts[0]


def _survey(reader: PictureReader, rows: Rows) -> bool:
    """Whether all are grey. Reads the header of every file, so that a bad one stops the run now."""
    pictures, way = reader.pictures, reader.pipeline
    if not isinstance(pictures, Pictures):
        return is_grey(pictures[rows[0]])
    all_grey, sizes, depths = True, {}, {}
    for row in rows:
        with opened(pictures.path / pictures.names[row]) as picture:
            pages: Shape = ()
            if isinstance(picture, Raster) and picture.is_stack:
                picture = _laid_out(picture, reader.layout)
                pages = picture.shape[:-2]
            all_grey &= is_grey(picture)
            sizes[way.resized(*upright_size(picture))] = depths[pages] = pictures.names[row]
    if len(depths) > 1:
        first, second, *_ = depths.values()
        raise SalcheckError(
            f"{first} and {second} differ in their number of pages. Give all the same."
        )
    if len(sizes) > 1 and not (way.preprocess or way.crop):
        first, second, *_ = sizes.values()
        raise SalcheckError(f"{first} and {second} differ in size. {_ONE_SIZE}")
    return all_grey


def _survey_volumes(volumes: Volumes, rows: Rows) -> None:
    names = {volume_shape(volumes.path / volumes.names[row]): volumes.names[row] for row in rows}
    if len(names) > 1:
        first, second, *_ = (f"{name} has the shape {list(shape)}" for shape, name in names.items())
        raise SalcheckError(
            f"{first}, but {second}. Resample them to one shape, or do so in a `factory`."
        )


def _standardized(batch: Tensor, table: DataTable) -> Tensor:
    for key, values, apply in (("mean", table.mean, batch.sub_), ("std", table.std, batch.div_)):
        if values is None:
            continue
        if len(values) not in (1, batch.shape[1]):
            raise SalcheckError(
                f"`{key}` has {len(values)} values, but a sample has the shape "
                f"{list(batch.shape[1:])}. Give one value, or {batch.shape[1]}."
            )
        apply(torch.tensor(values).reshape(-1, *[1] * (batch.ndim - 2)))
    return batch
