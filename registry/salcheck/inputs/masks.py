"""Boolean masks, of the foreground or of the positions that count, on the grid of the inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.data.columns import Indices
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import Array, as_array, open_array
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.file_names import FileNames, without_suffix
from salcheck.inputs.folders import Volumes, open_folder
from salcheck.inputs.metadata import Metadata
from salcheck.inputs.paths import find_entry
from salcheck.inputs.pictures import Picture, grid_of, is_grey, open_picture
from salcheck.inputs.rasters import Raster
from salcheck.inputs.readers import ArrayReader, PictureReader
from salcheck.inputs.rows import LazyRows, held_or_streamed
from salcheck.inputs.volumes import is_volume, read_volume, volume_orientation

# Data sets put these after a picture's name to name its mask.
_ENDINGS = ("", "_mask", "_segmentation", "_seg", "_valid")
_ARRAY_NAMES = {"masks": ("masks", "mask"), "valid": ("valid",)}


@dataclass(frozen=True)
class MaskFiles:
    """The mask file of each row in use."""

    paths: dict[int, Path]

    def __getitem__(self, row: int) -> NDArray[np.bool_]:
        path = self.paths[row]
        if is_volume(path.name):
            return read_volume(path) > 0.5
        return _foreground(open_picture(path), lossy=path.suffix.lower() in (".jpg", ".jpeg"))


@dataclass(frozen=True)
class MaskReader:
    """Batches of boolean masks."""

    masks: Array | MaskFiles
    inputs: ArrayReader | PictureReader
    shape: tuple[int, ...]

    def __call__(self, rows: Indices) -> Tensor:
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
            name, expected = self.inputs.name(row), grid_of(self.inputs.picture(row))
            if mask.shape == expected:
                return self.inputs.pipeline.mask(mask)
        if mask.shape != grid:
            raise SalcheckError(
                f"the mask of sample {name} has the shape {list(mask.shape)}, but should have "
                f"the sample's, {list(expected)}."
            )
        return torch.from_numpy(mask)


def load_masks(
    key: str,
    table: DataTable,
    metadata: Metadata,
    rows: Indices,
    inputs: ArrayReader | PictureReader,
    shape: tuple[int, ...],
) -> Tensor | LazyRows | None:
    """`masks` or `valid`: what the table names, or else what came with the source."""
    name, own = getattr(table, key), getattr(metadata.source, key)
    if name is None and own is None:
        return None
    with located(f"data.{key}"):
        masks = as_array(own) if name is None else _open(name, key, metadata, rows)
        if not isinstance(masks, MaskFiles):
            metadata.check_length(masks, name or f"the factory's {key!r}")
        return held_or_streamed(MaskReader(masks, inputs, shape), rows)


def _open(name: str, key: str, metadata: Metadata, rows: Indices) -> Array | MaskFiles:
    path, entry = find_entry(name, metadata.base)
    names, inputs = metadata.source.names, metadata.source.inputs
    if is_volume(path.name):
        if metadata.count > 1:
            raise SalcheckError(f"{path.name} is one mask. Name a folder with one for each sample.")
        files = MaskFiles({0: path})
    elif not path.is_dir():
        return open_array(path, entry, _ARRAY_NAMES[key])
    elif names is None:
        raise SalcheckError("these inputs have no file names to match. Use a .npy file.")
    else:
        folder = open_folder(path, volumes_first=isinstance(inputs, Volumes))
        files = _match(names, rows, FileNames(folder.names), path)
    if isinstance(inputs, Volumes):
        for row, mask in files.paths.items():
            _check_orientation(mask, inputs.path / inputs.names[row])
    return files


def _check_orientation(mask: Path, volume: Path) -> None:
    """Turning the mask would be a guess: many are saved with a made-up affine."""
    if is_volume(mask.name) and volume_orientation(mask) != volume_orientation(volume):
        raise SalcheckError(
            f"the axes of the mask {mask.name} point to {volume_orientation(mask)}, but those of "
            f"{volume.name} to {volume_orientation(volume)}. Save the mask on its volume's grid, "
            "with the same affine."
        )


def _match(names: list[str], rows: Indices, files: FileNames, folder: Path) -> MaskFiles:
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
    stem = without_suffix(picture) if is_volume(picture) else picture.rpartition(".")[0] or picture
    for ending in _ENDINGS:
        if found := files.matches(stem + ending):
            if len(found) > 1:
                first, second = (files.names[row] for row in found[:2])
                raise SalcheckError(f"the mask of {picture} may be {first} or {second}. Keep one.")
            return folder / files.names[found[0]]
    lacking = picture if is_volume(picture) else f"{stem}.png"
    raise SalcheckError(f"{picture} has no mask: {folder} lacks {lacking}. Add it.")


def _foreground(picture: Picture, lossy: bool) -> NDArray[np.bool_]:
    """What is opaque in a cut-out; otherwise what is not black, or not palette entry 0."""
    values: NDArray[Any]
    if isinstance(picture, Raster):
        values = picture.read()
        if picture.has_alpha and np.ptp(values[-1]):
            values = values[-1] - values[-1].max() / 2
        elif not picture.is_stack:
            values = values[: picture.bands].max(0)
        return values > 0
    values = np.asarray(picture)
    if picture.mode in ("RGBA", "LA") and np.ptp(values[..., -1]):
        return values[..., -1] > 127
    if values.ndim == 3:
        values = values[..., 0] if is_grey(picture) else np.asarray(picture.convert("RGB")).max(-1)
    return values > (127 if lossy else 0)
