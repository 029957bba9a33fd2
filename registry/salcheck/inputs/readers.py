"""From stored samples to the batches that the model takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import Array, as_array
from salcheck.inputs.data_table import DataTable, Layout
from salcheck.inputs.folders import Pictures, Volumes
from salcheck.inputs.layouts import channels_first, laid_out
from salcheck.inputs.picture_pipeline import PicturePipeline
from salcheck.inputs.pictures import Picture
from salcheck.inputs.rasters import Raster
from salcheck.inputs.sources import Items

if TYPE_CHECKING:
    from PIL.Image import Image

ONE_SIZE = "Set resize = [height, width], or both `resize` and `crop`."


@dataclass(frozen=True)
class ArrayReader:
    """Batches from an array, or from items that are arrays."""

    samples: Array | Volumes | Items
    layout: Layout
    table: DataTable
    feature_order: list[int] | None = None

    def __call__(self, rows: Indices) -> Tensor:
        # One copy changes layout, type and byte order, and leaves the source as it was.
        batch = torch.from_numpy(np.array(self.stored(rows), dtype=np.float32, order="C"))
        return _standardized(
            batch.div_(self.table.scale) if self.table.scale else batch, self.table
        )

    def stored(self, rows: Indices) -> NDArray[Any]:
        """The values as stored, with the channels first."""
        batch = channels_first(take(self.samples, rows), self.layout)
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

    def __getitem__(self, row: int) -> Image:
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

    def __call__(self, rows: Indices) -> Tensor:
        samples = []
        for row in rows:
            picture = self.picture(row)
            with located(f"sample {self.name(row)}"):
                samples.append(self.pipeline(picture))
            if samples[-1].shape != samples[0].shape:
                raise SalcheckError(
                    f"sample {self.name(row)} has the shape {list(samples[-1].shape)}, but sample "
                    f"{self.name(rows[0])} has {list(samples[0].shape)}. {ONE_SIZE}"
                )
        return _standardized(torch.stack(samples), self.table)

    def picture(self, row: int) -> Picture:
        picture: Picture = self.pictures[row]
        return laid_out(picture, self.layout) if isinstance(picture, Raster) else picture

    def name(self, row: int) -> str:
        return self.pictures.names[row] if isinstance(self.pictures, Pictures) else str(row)


def take(samples: Array | Volumes | Items, rows: Indices) -> NDArray[Any]:
    if isinstance(samples, Items | Volumes):
        return as_array([as_array(samples[row]) for row in rows])
    return samples[rows]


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
