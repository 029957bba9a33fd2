"""NIfTI files. Axes stay as they are stored, which is how nibabel and MONAI give them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.errors import SalcheckError
from salcheck.inputs.paths import decoding

MAX_VOXELS = 150_000_000
VOLUME_SUFFIXES = (".nii", ".nii.gz")


def is_volume(name: str) -> bool:
    return name.lower().endswith(VOLUME_SUFFIXES)


def read_volume(path: Path) -> NDArray[Any]:
    """The values, with the header's slope and intercept applied."""
    with _opened(path) as volume:
        return np.asarray(volume.dataobj).reshape(_shape(volume))


def volume_shape(path: Path) -> tuple[int, ...]:
    with _opened(path) as volume:
        return _shape(volume)


def volume_orientation(path: Path) -> str:
    """Where the axes point, such as RAS."""
    with _opened(path) as volume:
        from nibabel import aff2axcodes

        return "".join(code or "?" for code in aff2axcodes(volume.affine))


def _shape(volume: Any) -> tuple[int, ...]:
    """The format puts channels on the fifth axis, behind a time axis of length 1."""
    return (*volume.shape[:3], *(length for length in volume.shape[3:] if length > 1))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A volume of which only the header has been read."""
    if find_spec("nibabel") is None:
        raise SalcheckError("NIfTI files need nibabel (the extra `nifti`): pip install nibabel")
    import nibabel

    with decoding(f"the volume {path}", "Remove it, or save it again."):
        volume = nibabel.load(path, mmap=False)
        if prod(volume.shape) > MAX_VOXELS:
            raise SalcheckError(
                f"{path} has more voxels than the limit, {MAX_VOXELS:,}. Resample or crop it."
            )
        yield volume
