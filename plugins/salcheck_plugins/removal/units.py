"""Cuts the valid positions of each sample into units: features, patches or superpixels."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from salcheck import ControlBatch, NotApplicable, OptionError

Patch = PositiveInt | list[PositiveInt] | None
"""The side of a patch in positions: one for all axes, or one for each."""


@dataclass(frozen=True)
class Units:
    """`labels`, shaped like the maps, numbers each sample's units from 0. Other positions have -1.

    A table of units is `[N, size]` on the CPU. A sample with fewer units leaves its end unused.
    """

    labels: Tensor
    key: Hashable

    @cached_property
    def counts(self) -> Tensor:
        return self.labels.flatten(1).amax(1).cpu() + 1

    @cached_property
    def used(self) -> Tensor:
        """The table of the units that exist."""
        return torch.arange(int(self.counts.max())) < self.counts[:, None]

    def sums(self, maps: Tensor) -> Tensor:
        """The table of the maps' sums over each unit, in double precision."""
        total = torch.zeros(len(maps), self.used.shape[1] + 1, dtype=torch.float64)
        places = self.labels.flatten(1).cpu() + 1
        return total.scatter_add_(1, places, maps.flatten(1).cpu().double())[:, 1:]

    def areas(self) -> Tensor:
        """The table of how many positions each unit has, at least 1."""
        return self.sums(torch.ones_like(self.labels)).clamp(min=1)

    def spread(self, tables: Tensor) -> Tensor:
        """Tables `[..., N, size]` as maps `[..., N, *positions]`, with zeros outside the units."""
        padded = torch.nn.functional.pad(tables.to(self.labels.device), (1, 0))
        places = (self.labels.flatten(1) + 1).expand(*tables.shape[:-1], -1)
        return padded.gather(-1, places).view(*tables.shape[:-2], *self.labels.shape)

    def uniform(self, batch: ControlBatch, purpose: str, draws: int) -> Tensor:
        """Tables `[draws, N, size]` of numbers below 1. Unused places have 1.

        They depend on the sample and the purpose alone, not on its padding or its neighbours.
        """
        tables = np.ones((draws, *self.used.shape))
        for row, (seed, count) in enumerate(zip(batch.seeds, self.counts.tolist(), strict=True)):
            generator = np.random.default_rng([seed, *purpose.encode()])
            tables[:, row, :count] = generator.random((draws, count))
        return torch.from_numpy(tables)


def units_of(
    batch: ControlBatch, patch: Patch = None, segments: int | None = None, per_side: int = 14
) -> Units:
    """About `segments` superpixels, or else patches: by default about `per_side` along each axis.

    By default a unit is a table's feature or a text's token, and a signal gets as many patches as
    a picture would.
    """
    if patch and segments:
        raise OptionError("segments", "give patch or segments, not both.")
    key = ("segments", segments) if segments else ("patches", str(patch or f"1/{per_side}"))

    def cut() -> Units:
        if batch.is_text and not segments:
            return Units(batch.words // (patch[0] if isinstance(patch, list) else patch or 1), key)
        labels = _superpixels(batch, segments) if segments else _patches(batch, patch, per_side)
        return Units(_without_gaps(labels, batch.valid), key)

    return batch.once(key, cut)


def _patches(batch: ControlBatch, patch: Patch, per_side: int) -> Tensor:
    """They are counted along the lines that hold valid positions, so padding moves none."""
    valid = batch.valid
    axes = valid.ndim - 1
    sides = patch if isinstance(patch, list) else [patch or (1 if batch.is_table else None)] * axes
    if len(sides) != axes:
        raise OptionError("patch", f"expected a number, or a list of {axes}, not {patch}.")
    labels = torch.zeros_like(valid, dtype=torch.long)
    for axis, side in enumerate(sides, 1):
        lines = valid.movedim(axis, 1)[..., None].flatten(2).any(2).cumsum(1)
        usual = lines[:, -1:] / (per_side if axes > 1 else per_side**2)
        cells = (lines - 1).clamp(min=0) // (side or usual.round().long().clamp(min=1))
        shape = [len(valid)] + [-1 if each == axis else 1 for each in range(1, axes + 1)]
        labels = labels * (int(cells.max()) + 1) + cells.view(shape)
    return labels


def _superpixels(batch: ControlBatch, segments: int) -> Tensor:
    from skimage.segmentation import slic

    if batch.channel_axis is None or batch.valid.ndim not in (3, 4):
        raise NotApplicable("superpixels need pictures or volumes. Use `patch`.")
    pictures = batch.inputs.movedim(batch.channel_axis, -1).cpu().double().numpy()
    labels = np.zeros(batch.valid.shape, np.int64)
    # SLIC weighs distance against colours, which it scales to 1, or to about 100 if they are RGB.
    compactness = 10 if pictures.shape[-1] == 3 else 0.1
    for own, picture, valid in zip(labels, pictures, batch.valid.cpu().numpy(), strict=True):
        box = tuple(slice(along.min(), along.max() + 1) for along in valid.nonzero())
        inside = np.where(valid[..., None], picture, picture[valid].mean(0))[box]
        # Without smoothing, the parts of a busy texture merge into a few large ones.
        own[box] = slic(inside, segments, compactness, sigma=1, start_label=0)
    return torch.from_numpy(labels).to(batch.valid.device)


def _without_gaps(labels: Tensor, valid: Tensor) -> Tensor:
    places = (labels + 1).where(valid, 0).flatten(1)
    present = places.new_zeros(len(places), int(places.max()) + 1).scatter_(1, places, 1)
    present[:, 0] = 0
    return (present.cumsum(1) - 1).gather(1, places).view_as(labels)
