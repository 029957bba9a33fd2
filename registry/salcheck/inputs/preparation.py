"""The choice of a reader for the samples, with its layout and channels."""

from dataclasses import replace

import numpy as np

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import Array
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.folders import Pictures, Volumes
from salcheck.inputs.layouts import Shape, channels_first, laid_out, layout_of, picture_layout
from salcheck.inputs.models import LoadedModel
from salcheck.inputs.picture_pipeline import PicturePipeline, channel_counts, wrong_bands
from salcheck.inputs.pictures import Picture, grid_of, is_grey, opened, upright_size
from salcheck.inputs.probe import BlankRuns
from salcheck.inputs.rasters import Raster
from salcheck.inputs.readers import ONE_SIZE, ArrayPictures, ArrayReader, PictureReader, take
from salcheck.inputs.sources import Items
from salcheck.inputs.volumes import volume_shape

Samples = Array | Pictures | Volumes | Items


def input_reader(
    samples: Samples,
    rows: Indices,
    table: DataTable,
    model: LoadedModel | None,
    probe: BlankRuns,
) -> ArrayReader | PictureReader:
    """The reader for these samples. Whatever is in doubt is settled by the model, or refused."""
    if isinstance(samples, Pictures) or (
        isinstance(samples, Items) and hasattr(samples[rows[0]], "getbands")
    ):
        return _picture_reader(samples, rows, table, model, probe)
    if isinstance(samples, Volumes):
        _survey_volumes(samples, rows)
    preprocess = model and model.preprocess
    first = take(samples, rows[:1])
    if first.dtype.kind not in "biuf" or first.ndim < 2 or not first.size:
        raise SalcheckError(
            f"expected real numbers shaped [samples, features, ...], not {first.dtype} shaped "
            f"{[len(samples), *first.shape[1:]]}."
        )
    may_be_pictures = first.dtype == np.uint8 and first.ndim in (3, 4)
    may_be_pictures &= not isinstance(samples, Volumes)
    is_raw = first.dtype.kind == "u" or (first.dtype.kind == "i" and first.ndim > 3)
    if is_raw and table.scale is None and not (may_be_pictures and preprocess):
        white = {"uint8": 255, "uint16": 65535}.get(first.dtype.name)
        divide = f"scale = {white} to bring them into [0, 1]" if white else "`scale` to divide them"
        raise SalcheckError(
            f"the values are {first.dtype}, and the model may or may not expect them scaled. Set "
            f"{divide}, or scale = 1 to pass them as they are."
        )
    for_pictures = table.given("resize", "crop", "channels")
    if may_be_pictures and (preprocess or for_pictures):
        layout = table.layout or picture_layout(first.shape[1:])
        if (channels := channels_first(first, layout).shape[1:-2]) not in ((1,), (3,), (4,)):
            raise SalcheckError(f"with layout = {layout!r}, the pictures have {channels} channels.")
        pictures = ArrayPictures(ArrayReader(samples, layout, table))
        return _picture_reader(pictures, rows, table, model, probe)
    if for_pictures:
        raise SalcheckError(
            f"`{for_pictures[0]}` is for pictures and uint8 arrays of them, and these samples are "
            f"{first.dtype} shaped {list(first.shape[1:])}. Remove it."
        )
    return ArrayReader(samples, table.layout or layout_of(first.shape[1:], probe.accepts), table)


def _picture_reader(
    pictures: Pictures | Items | ArrayPictures,
    rows: Indices,
    table: DataTable,
    model: LoadedModel | None,
    probe: BlankRuns,
) -> PictureReader:
    pipeline = PicturePipeline(3, table.resize, table.crop, table.scale)
    if model and model.preprocess and not table.given("mean", "std"):
        if table.channels:
            raise SalcheckError(
                "the model brings its own preprocessing. Remove `channels`, or replace all of "
                "it by giving `mean` and `std` as well."
            )
        if table.given("resize", "crop"):
            pipeline = replace(pipeline, normalize=model.normalize)
        else:
            pipeline = replace(pipeline, preprocess=model.preprocess)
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


def _stack_reader(reader: PictureReader, first: Raster, probe: BlankRuns) -> PictureReader:
    """The pages of a TIFF may be bands, the slices of a volume, or the rows of one picture."""
    if reader.pipeline.preprocess or reader.pipeline.normalize:
        raise SalcheckError(
            "it has several pages, and the model's own preprocessing takes one picture. Save "
            "single pictures, or replace the preprocessing by giving `mean` and `std`."
        )

    def accepts(shape: Shape) -> bool:
        try:
            return probe.accepts(reader.pipeline.framed_shape(shape))
        except SalcheckError:
            return False

    return replace(reader, layout=reader.table.layout or layout_of(first.shape, accepts))


def _channels(reader: PictureReader, first: Picture, all_grey: bool, probe: BlankRuns) -> int:
    """The number that the model runs on. Where that leaves a choice, grey stays grey."""
    table, counts = reader.table, channel_counts(first)
    in_colour = not all_grey or len(table.mean or table.std or ()) == 3
    if in_colour and counts[:2] == [1, 3]:
        counts[:2] = 3, 1
    grid = reader.pipeline.framed_shape(grid_of(first))
    accepted = next((count for count in counts if probe.accepts((count, *grid))), None)
    if accepted is None and (usual := [n for n in (3, 1) if probe.accepts((n, *grid[-2:]))]):
        if len(grid) > 2:
            raise SalcheckError(
                "it has several pages, but the model takes one picture. Save each page as a file."
            )
        raise wrong_bands(counts[0], f"the model takes {usual[0]}")
    return accepted or counts[0]


def _survey(reader: PictureReader, rows: Indices) -> bool:
    """Whether all are grey. Reads the header of every file, so that a bad one stops the run now."""
    pictures, way = reader.pictures, reader.pipeline
    if not isinstance(pictures, Pictures):
        return is_grey(pictures[rows[0]])
    all_grey, sizes, depths = True, {}, {}
    for row in rows:
        with opened(pictures.path / pictures.names[row]) as picture:
            pages: Shape = ()
            if isinstance(picture, Raster) and picture.is_stack:
                picture = laid_out(picture, reader.layout)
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
        raise SalcheckError(f"{first} and {second} differ in size. {ONE_SIZE}")
    return all_grey


def _survey_volumes(volumes: Volumes, rows: Indices) -> None:
    names = {volume_shape(volumes.path / volumes.names[row]): volumes.names[row] for row in rows}
    if len(names) > 1:
        first, second, *_ = (f"{name} has the shape {list(shape)}" for shape, name in names.items())
        raise SalcheckError(
            f"{first}, but {second}. Resample them to one shape, or do so in a `factory`."
        )
