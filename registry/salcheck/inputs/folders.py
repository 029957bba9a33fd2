"""Folders of pictures or volumes."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from salcheck.errors import SalcheckError
from salcheck.inputs.pictures import PICTURE_SUFFIXES, Picture, open_picture
from salcheck.inputs.volumes import VOLUME_SUFFIXES, read_volume

_STRAY = (".", "__MACOSX", "@eaDir")


@dataclass(frozen=True)
class Folder:
    """Files, one a sample."""

    path: Path
    names: list[str]

    def __len__(self) -> int:
        return len(self.names)


class Pictures(Folder):
    def __getitem__(self, row: int) -> Picture:
        return open_picture(self.path / self.names[row])


class Volumes(Folder):
    def __getitem__(self, row: int) -> NDArray[Any]:
        return read_volume(self.path / self.names[row])


def open_folder(
    folder: Path, without: Collection[Path] = (), volumes_first: bool = False
) -> Pictures | Volumes:
    """The pictures in and below a folder, or else its volumes, by their sorted relative paths."""
    paths = []
    for place, folders, files in os.walk(folder, followlinks=True):
        here = Path(place)
        folders[:] = [f for f in folders if not f.startswith(_STRAY) and here / f not in without]
        paths += [(*here.relative_to(folder).parts, f) for f in files if not f.startswith(_STRAY)]
    names = ["/".join(parts) for parts in sorted(paths)]
    pictures = [name for name in names if name.lower().endswith(PICTURE_SUFFIXES)]
    volumes = [name for name in names if name.lower().endswith(VOLUME_SUFFIXES)]
    if volumes and (volumes_first or not pictures):
        return Volumes(folder, volumes)
    if not pictures:
        suffixes = " ".join(PICTURE_SUFFIXES + VOLUME_SUFFIXES)
        raise SalcheckError(f"{folder} holds no pictures or volumes ({suffixes}).")
    return Pictures(folder, pictures)
