"""Foreground masks, on the grid of the inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.errors import SalcheckError
from salcheck.files.arrays import Array, as_array, open_array
from salcheck.files.inputs import ArrayReader, PictureReader
from salcheck.files.metadata import FileNames, Metadata
from salcheck.files.paths import find_entry
from salcheck.files.pictures import is_grey, list_pictures, open_picture
from salcheck.files.rows import Rows

if TYPE_CHECKING:
    from PIL.Image import Image

# Data sets put these after a picture's name to name its mask.
_ENDINGS = ("", "_mask", "_segmentation", "_seg")


@dataclass(frozen=True)
class MaskFiles:
    """The mask file of each row in use."""

    paths: dict[int, Path]

    def __getitem__(self, row: int) -> NDArray[np.bool_]:
        path = self.paths[row]
        return _foreground(open_picture(path), lossy=path.suffix.lower() in (".jpg", ".jpeg"))


@dataclass(frozen=True)
class MaskReader:
    """Batches of boolean masks."""

    masks: Array | MaskFiles
    inputs: ArrayReader | PictureReader
    shape: tuple[int, ...]

    def __call__(self, rows: Rows) -> Tensor:
        if isinstance(self.masks, MaskFiles):
            masks = [self.masks[row] for row in rows]
        else:
            masks = list(self.masks[rows] > 0.5)
        return torch.stack([self._fitted(*each) for each in zip(masks, rows, strict=True)])

    def _fitted(self, mask: NDArray[np.bool_], row: int) -> Tensor:
        grid = self.shape[1:] or self.shape
        if isinstance(self.inputs, ArrayReader):
            # The map of a signal keeps both axes, and a model may take its channels last.
            moved = self.inputs.layout == "channels_last"
            if mask.ndim == 2 and (whole := mask.T if moved else mask).shape == self.shape:
                return torch.from_numpy(whole)
            if self.inputs.layout == "channels_first" and mask.shape == self.shape[:-1] != ():
                return torch.from_numpy(mask)
        if mask.ndim > len(grid):
            mask = mask[0] if len(mask) == 1 else mask[..., 0] if mask.shape[-1] == 1 else mask
        name, expected = str(row), grid
        if isinstance(self.inputs, PictureReader):
            from PIL import Image

            name, expected = self.inputs.name(row), self.inputs.pictures[row].size[::-1]
            if mask.shape == expected:
                return self.inputs.pipeline.mask(Image.fromarray(mask.astype(np.uint8) * 255))
        if mask.shape != grid:
            raise SalcheckError(
                f"the mask of sample {name} has the shape {list(mask.shape)}, but should have "
                f"the sample's, {list(expected)}."
            )
        return torch.from_numpy(mask)


def open_masks(name: str | None, metadata: Metadata, rows: Rows) -> Array | MaskFiles | None:
    """The masks that the table names, or else those that came with the source."""
    source = metadata.source
    if name is None and source.masks is None:
        return None
    masks: Array
    if name is None:
        masks = as_array(source.masks)
    else:
        path, entry = find_entry(name, metadata.base)
        if path.is_dir():
            if source.names is None:
                raise SalcheckError("these inputs have no file names to match. Use a .npy file.")
            return _match(source.names, rows, path)
        masks = open_array(path, entry, ("masks", "mask"))
    metadata.check_length(masks, name or "the factory's 'masks'")
    return masks


def _match(names: list[str], rows: Rows, folder: Path) -> MaskFiles:
    files = FileNames(list_pictures(folder))
    owners: dict[Path, int] = {}
    for row in rows:
        path = _mask_file(names[row], files, folder)
        if owners.setdefault(path, row) != row:
            raise SalcheckError(
                f"{path.name} may be the mask of {names[owners[path]]} or of {names[row]}. "
                "Put the masks into folders named as those of the pictures."
            )
    return MaskFiles({row: path for path, row in owners.items()})


def _mask_file(picture: str, files: FileNames, folder: Path) -> Path:
    stem = picture.rpartition(".")[0] or picture
    for ending in _ENDINGS:
        if found := files.matches(stem + ending):
            if len(found) > 1:
                first, second = (files.names[row] for row in found[:2])
                raise SalcheckError(f"the mask of {picture} may be {first} or {second}. Keep one.")
            return folder / files.names[found[0]]
    raise SalcheckError(f"{picture} has no mask: {folder} lacks {stem}.png. Add it.")


def _foreground(picture: "Image", lossy: bool) -> NDArray[np.bool_]:
    """What is opaque in a cut-out; otherwise what is not black, or not palette entry 0."""
    values: NDArray[Any] = np.asarray(picture)
    if picture.mode in ("RGBA", "LA") and np.ptp(values[..., -1]):
        return values[..., -1] > 127
    if values.ndim == 3:
        values = values[..., 0] if is_grey(picture) else np.asarray(picture.convert("RGB")).max(-1)
    return values > (127 if lossy else 0)
