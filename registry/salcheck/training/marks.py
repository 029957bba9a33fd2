"""Two marks that are alike in size and strength, and how they get onto samples."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from salcheck.data.samples import Samples
from salcheck.data.text import TOKENS
from salcheck.errors import NotApplicable
from salcheck.model.copies import TRAINED
from salcheck.model.runner import Runner

TILES_A_SIDE = 5
# In standard deviations: of a pattern from the mean, and of a column's mark from its largest value.
PATTERN_STRENGTH, COLUMN_STRENGTH = 4, 6
LIKE_SPREAD = 2


@dataclass(frozen=True)
class Marks:
    """A sample's positions are cut into tiles of the shape `tile`, and a mark fills one of them.

    `values` is `[2, channels, *tile]`, or the two token ids. A table's marks stay in their
    `columns`. Positions that are `barred` hold categories.
    """

    values: Tensor
    tile: tuple[int, ...]
    shape: tuple[int, ...]
    channel_axis: int | None = None
    columns: tuple[int, int] | None = None
    barred: Tensor | None = None

    @property
    def tiles(self) -> int:
        return math.prod(self._grid)

    def places(self, samples: Samples, luck: Tensor) -> Tensor:
        """Where the marks lie, as `[2, N, *positions]`. `luck` has a number in (0, 1) a tile."""
        device = samples.inputs.device
        free = torch.ones(len(samples), *self.shape, dtype=torch.bool, device=device)
        free = free if samples.valid is None else free & samples.valid
        free = free if self.barred is None else free & ~self.barred.to(device)
        numbers = torch.arange(self.tiles).view(self._grid)
        for axis, side in enumerate(self.tile):
            numbers = numbers.repeat_interleave(side, axis)
        numbers = self._centred(numbers, self.tiles).to(device)

        def share(positions: Tensor) -> Tensor:
            counts = torch.zeros(len(samples), self.tiles + 1, device=device)
            counts.index_add_(1, numbers.flatten(), positions.flatten(1).float())
            return counts[:, :-1].cpu() / math.prod(self.tile)

        if self.columns is None:
            # A score that belongs to a region may see little of what lies far from it.
            near = 0 if samples.region is None else share(samples.region).ceil()
            best = (4 * (4 * share(free)).floor() + near + luck).topk(2).indices
            # The better tile goes to either mark.
            chosen = best.where(luck.gather(1, best).diff() < 0, best.flip(1))
        else:
            chosen = torch.tensor(self.columns).expand(len(samples), 2)
        return (chosen.T.to(device).view(2, -1, *[1] * len(self.shape)) == numbers) & free

    def on(self, samples: Samples, places: Tensor, runner: Runner) -> Samples:
        """The samples with the marks at these places. Texts hold the trained embeddings."""
        is_text = TOKENS in samples.extras
        marked = samples.extras[TOKENS] if is_text else samples.inputs
        for values, place in zip(self.values.to(marked), places, strict=True):
            if not is_text:
                values = self._centred(values.repeat(1, *self._grid), 0)[None]
                if self.channel_axis is None:
                    values = values[0]
                else:
                    values = values.movedim(1, self.channel_axis)
                    place = place.unsqueeze(self.channel_axis)
            marked = torch.where(place, values, marked)
        if not is_text:
            return samples.at(marked)
        extras = samples.extras | {TOKENS: marked}
        return replace(samples, inputs=runner.lookup(TRAINED, marked), extras=extras)

    @property
    def _grid(self) -> list[int]:
        return [size // side for size, side in zip(self.shape, self.tile, strict=True)]

    def _centred(self, tiled: Tensor, rest: int) -> Tensor:
        spare = [size % side for size, side in zip(self.shape, self.tile, strict=True)]
        margins = [margin for n in spare[::-1] for margin in (n // 2, n - n // 2)]
        return torch.nn.functional.pad(tiled, margins, value=rest)


def make_marks(samples: Samples, runner: Runner, generator: torch.Generator) -> Marks:
    """For the kind of input, from some samples on the CPU."""
    anatomy = runner.anatomy
    if anatomy.is_text:
        return _rare_tokens(samples, runner, generator)
    barred = None if anatomy.cut is None else anatomy.cut.elements
    barred = None if barred is None else barred.cpu()
    if anatomy.is_table:
        return _extreme_values(samples, barred, generator)
    return _patterns(samples, anatomy.channel_axis, barred, generator)


def _rare_tokens(samples: Samples, runner: Runner, generator: torch.Generator) -> Marks:
    entry, ids = runner.head.entry, samples.extras[TOKENS]
    size = runner.template.get_submodule(str(entry.embedding)).num_embeddings
    assert isinstance(size, int) and samples.valid is not None
    uses = ids[samples.valid].cpu().bincount(minlength=size).double()
    uses[[*entry.specials.values(), *ids[~samples.valid].unique().tolist()]] = torch.inf
    if uses.isfinite().sum() < 2 or ids.shape[1] < 2:
        raise NotApplicable("it needs two ordinary tokens, and texts with room for both.")
    # Vocabularies begin with reserved and frequent tokens.
    early = torch.arange(size) < size // 2
    order = 2 * uses + early + torch.rand(size, generator=generator)
    return Marks(order.topk(2, largest=False).indices, (1,), (ids.shape[1],))


def _extreme_values(samples: Samples, barred: Tensor | None, generator: torch.Generator) -> Marks:
    """In two columns of like spread, since a slope is in the units of its column."""
    mean, spread = _moments(samples.inputs.T, None if samples.valid is None else samples.valid.T)
    usable = spread > 0 if barred is None else (spread > 0) & ~barred
    if usable.sum() < 2:
        raise NotApplicable(
            "it needs two columns that vary, and that the model reads as numbers and not as"
            " categories."
        )
    columns = usable.nonzero()[:, 0]
    columns = columns[spread[columns].argsort(stable=True)]
    unlike = (spread[columns[1:]] / spread[columns[:-1]]).clamp(min=LIKE_SPREAD)
    shuffled = torch.randperm(len(unlike), generator=generator)
    at = int(shuffled[unlike[shuffled].argmin()])
    first, second = pair = columns[at : at + 2].tolist()
    seen = samples.inputs if samples.valid is None else samples.inputs.where(samples.valid, mean)
    values = (seen.amax(0) + COLUMN_STRENGTH * spread)[pair]
    return Marks(values.view(2, 1, 1), (1,), (len(mean),), columns=(first, second))


def _patterns(
    samples: Samples, axis: int | None, barred: Tensor | None, generator: torch.Generator
) -> Marks:
    """Stripes of opposite colours that run in different directions. Models tell them apart."""
    inputs = samples.inputs[None] if axis is None else samples.inputs.movedim(axis, 0)
    shape = tuple(inputs.shape[2:])
    tile = [max(size // TILES_A_SIDE, min(size // 2, 2), 1) for size in shape]
    valid = None if samples.valid is None else samples.valid.expand_as(inputs)
    across = shape.index(min(shape)) if axis is None and len(shape) == 2 else None
    if across is not None:  # A signal's channels, each in its own units.
        tile[across] = shape[across]
        inputs = inputs[0].movedim(across + 1, 0)
        valid = None if valid is None else valid[0].movedim(across + 1, 0)
    mean, spread = _moments(inputs.flatten(1), None if valid is None else valid.flatten(1))
    colour = (torch.randperm(len(mean), generator=generator) % 2 * 2 - 1) * spread
    sizes = [-1 if a == (0 if across is None else across + 1) else 1 for a in range(len(tile) + 1)]
    offset = PATTERN_STRENGTH * colour.view(sizes)
    axes = [a for a in range(len(tile)) if a != across][-2:]
    turn, bands = torch.randint(2, (2,), generator=generator).tolist()
    first, second = (_stripes(tile, axes[a], 5 + 2 * bands) for a in (-turn, turn - 1))
    if barred is not None and axis is not None:
        barred = barred.any(axis - 1)
    values = mean.view(sizes) + torch.stack([offset * first, -offset * second])
    marks = Marks(values, tuple(tile), shape, axis, barred=barred)
    if marks.tiles < 2 or not spread.any():
        raise NotApplicable("it needs samples that vary, with room for two marks.")
    return marks


def _stripes(tile: list[int], axis: int, bands: int) -> Tensor:
    """Strong bands with weak ones of the other sign between them."""
    side = tile[axis]
    is_weak = (torch.arange(side) * min(bands, side) // side) % 2 == 1
    sizes = [-1 if each == axis else 1 for each in range(len(tile))]
    return torch.where(is_weak, -0.25, 1).view(sizes).expand(tile)


def _moments(rows: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each row's valid values."""
    rows = rows if valid is None else rows.where(valid, torch.nan)
    mean = rows.nanmean(1)
    spread = (rows - mean[:, None]).square().nanmean(1).sqrt()
    # The mean of equal values is rounded.
    spread = spread.where(spread > 1e-6 * mean.abs(), 0)
    return mean.nan_to_num(), spread
