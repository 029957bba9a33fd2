"""Lays a layer's values over the places in the input that they come from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from salcheck.errors import NotApplicable
from salcheck.model.flow import Flow
from salcheck.model.places.origins import Origin, Origins

_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


@dataclass(frozen=True)
class Span:
    """The cells of a layer along one axis of the input. Padding can make them reach past it."""

    axis: int
    cells: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Grid:
    """Rearranges a layer's values to `[rows, channels, *cells]`, and maps of those to the input.

    A row is a sample or, where the model folds `frames` into the batch, one frame of a sample.
    `unfolded` is the layer's shape with its `batch_axis` split in two, of which the samples' part
    has the length -1. `order` says which of the values on the other axes lies in each cell.
    """

    batch_axis: int | None
    unfolded: tuple[int, ...]
    channel_axis: int
    order: Tensor | None
    frames: tuple[Span, ...]
    spans: tuple[Span, ...]
    has_spare_tokens: bool

    @property
    def cells(self) -> tuple[int, ...]:
        return tuple(span.cells for span in self.spans)

    @property
    def tokens(self) -> int:
        """How many positions a sample has, with those that lie in no cell."""
        return -math.prod(self.unfolded) // self.unfolded[self.channel_axis]

    def is_like(self, other: Grid) -> bool:
        """Whether the same tokens lie in the same places."""
        own, others = (
            (grid.tokens, grid.frames, grid.spans, grid.order is None or grid.order.tolist())
            for grid in (self, other)
        )
        return own == others

    def arrange(self, values: Tensor) -> Tensor:
        return self.in_cells(self.unfold(values))

    def unfold(self, values: Tensor) -> Tensor:
        """A layer's values as `[samples, channels, *others]`: a view, if they are contiguous."""
        axis, samples = self.batch_axis, 1
        if axis is not None:
            samples = values.shape[axis] // -math.prod(self.unfolded[axis : axis + 2])
        sizes = [samples if size == -1 else size for size in self.unfolded]
        if values.numel() != math.prod(sizes):  # A plugin may have summed over the channels.
            sizes[self.channel_axis] = 1
        if values.numel() != math.prod(sizes):
            raise NotApplicable("the size of the layer changes from one batch to the next.")
        return values.reshape(sizes).movedim((self.unfolded.index(-1), self.channel_axis), (0, 1))

    def in_cells(self, values: Tensor) -> Tensor:
        """Unfolded values as `[rows, channels, *cells]`."""
        if self.order is not None:
            values = values.flatten(2).index_select(2, self.order.to(values.device))
        frames = math.prod(span.cells for span in self.frames)
        values = values.reshape(*values.shape[:2], frames, *self.cells)
        return values.movedim(2, 1).flatten(0, 1)

    def over_input(self, values: Tensor, shape: torch.Size) -> Tensor:
        """A value for each token, `[samples, tokens]`, as attributions of inputs of this shape."""
        if values.shape != (shape[0], self.tokens):
            raise ValueError(
                f"got shape {tuple(values.shape)} for {shape[0]} samples of {self.tokens} tokens"
            )
        return self.enlarge(self.in_cells(values[:, None]), shape)

    def enlarge(self, maps: Tensor, shape: torch.Size) -> Tensor:
        """Maps `[rows, 1, *cells]` as attributions of inputs of this shape, with one channel."""
        spans = (*self.frames, *self.spans)
        maps = maps.reshape(-1, 1, *(span.cells for span in spans))
        maps = stretched(maps, [span.stop - span.start for span in spans])
        margins = [(span.start, shape[span.axis] - span.stop) for span in spans[::-1]]
        if any(map(any, margins)):
            maps = nn.functional.pad(maps, [side for margin in margins for side in margin])
        places = [span.axis for span in spans]
        channel = set(range(1, len(shape))).difference(places)
        maps = maps if channel else maps[:, 0]
        return maps.movedim(list(range(1, len(shape))), [*channel, *places])


def stretched(maps: Tensor, sizes: list[int]) -> Tensor:
    if maps.ndim not in _MODES or maps.ndim != len(sizes) + 2:
        raise NotApplicable("the layer has no positions to lay over the input.")
    enlarged: Tensor = nn.functional.interpolate(maps, sizes, mode=_MODES[maps.ndim])
    return enlarged


def find_grid(
    origin: Origin, shape: torch.Size, input_shape: torch.Size, input_channels: int | None
) -> Grid:
    """The grid of values with this origin, or `NotApplicable` with the reason why there is none."""
    axes = [axis for axis in range(1, len(input_shape)) if axis != input_channels]
    if not origin.spread.intersection(axes):
        raise NotApplicable(_without_places(origin, "its values have no positions in the input"))
    batch, unfolded, first = _first_sample(origin, shape, input_shape[0])
    fixed = [
        axis
        for axis, size in enumerate(unfolded)
        if size != -1 and all(first[each].shape[axis] == 1 for each in axes)
    ]
    wide = [axis for axis in fixed if unfolded[axis] > 1]
    if len(wide) > 1:
        raise NotApplicable(_without_places(origin, "one of its axes is no axis of the input"))
    if not fixed:  # It has no channels, like the input of a signal model.
        unfolded, first = (*unfolded, 1), [each[..., None] for each in first]
    channel = (wide or fixed or [len(unfolded) - 1])[0]
    sizes = [1 if size == -1 or axis == channel else size for axis, size in enumerate(unfolded)]
    if input_channels is None and len(axes) > 1:
        axes = _without_features(axes, origin)
    places = torch.stack([first[axis].expand(sizes).flatten() for axis in axes])
    placed = (~places.isnan().any(0)).nonzero()[:, 0]
    found = [_span(a, row[placed], input_shape[a]) for a, row in zip(axes, places, strict=True)]
    folded = [s.cells > 1 and first[s.axis].numel() == first[s.axis].shape[batch] for s, _ in found]
    if all(is_frame or span.cells == 1 for is_frame, (span, _) in zip(folded, found, strict=True)):
        folded = [False] * len(found)
    ranked = sorted(zip(folded, found, strict=True), key=lambda each: not each[0])
    cell = torch.zeros_like(placed)
    for _, (span, rank) in ranked:
        cell = cell * span.cells + rank
    if not len(cell) == len(cell.unique()) == math.prod(span.cells for span, _ in found):
        what = "its positions form no grid over the input, as when some are repeated or left out"
        raise NotApplicable(_without_places(origin, what))
    order = placed[cell.argsort()]
    return Grid(
        batch_axis=None if input_shape[0] == 1 else min(batch, unfolded.index(-1)),
        unfolded=unfolded,
        channel_axis=channel,
        order=None if order.equal(torch.arange(places.shape[1])) else order,
        frames=tuple(span for is_frame, (span, _) in ranked if is_frame),
        spans=tuple(span for is_frame, (span, _) in ranked if not is_frame),
        has_spare_tokens=len(placed) < places.shape[1],
    )


def _without_features(axes: list[int], origin: Origin) -> list[int]:
    """A signal has no declared channel axis. The axis that the layer has mixed serves as one."""
    mixed = [axis for axis in axes if axis not in origin.spread]
    return [axis for axis in axes if axis not in mixed[:1]]


def _without_places(origin: Origin, what: str) -> str:
    return f"{what}{f', after {origin.mixed_by} has mixed them' if origin.mixed_by else ''}."


def _first_sample(
    origin: Origin, shape: torch.Size, samples: int
) -> tuple[int, tuple[int, ...], list[Tensor]]:
    """Splits the batch axis into the samples and the rest. Gives the axis of that rest, the new
    shape, and the first sample's coordinates in it.
    """
    owners = origin.coordinates[0]
    if samples == 1:
        return 1, (-1, *shape), [each[None] for each in origin.coordinates]
    for axis in (a for a, size in enumerate(shape) if owners.shape[a] > 1 and not size % samples):
        rest = shape[axis] // samples
        for own, parts in ((0, (samples, rest)), (1, (rest, samples))):
            split = [
                each.unflatten(axis, parts if each.shape[axis] > 1 else (1, 1))
                for each in origin.coordinates
            ]
            first = [each.narrow(axis + own, 0, 1) for each in split]
            alike = all(
                each.allclose(one.expand_as(each), equal_nan=True)
                for each, one in zip(split[1:], first[1:], strict=True)
            )
            if alike and not (first[0] > 1).any():
                sizes = (-1, rest) if own == 0 else (rest, -1)
                return axis + 1 - own, (*shape[:axis], *sizes, *shape[axis + 1 :]), first
    raise NotApplicable("its values are not laid out alike for every sample.")


def _span(axis: int, coordinates: Tensor, size: int) -> tuple[Span, Tensor]:
    """The cells along an axis, and the cell of each coordinate."""
    centres, ranks = coordinates.round(decimals=4).unique(return_inverse=True)
    if len(centres) < 2:
        return Span(axis, len(centres), 0, size), ranks
    first, last = float(centres[0]), float(centres[-1])
    cell = (last - first) / (len(centres) - 1)
    if (centres - torch.linspace(first, last, len(centres))).abs().max() > cell / 2:
        raise NotApplicable("its positions are spread unevenly over the input.")
    start, stop = first - cell / 2, last + cell / 2
    covers = stop - start > size - 0.5 and max(abs(start), abs(stop - size)) <= 1.01 * cell
    bounds = (0, size) if covers else (round(start), round(stop))
    return Span(axis, len(centres), *bounds), ranks


def find_channel_axis(flow: Flow, origins: Origins) -> int | None:
    """The axis of the input that the model's first layer to mix anything takes for channels."""
    shape = flow.steps[0].shapes[0]
    if len(shape) < 4:
        return None
    axes = range(1, len(shape))
    for index in flow.path:
        step = flow.steps[index]
        source = step.operands[0].source if step.operands else None
        if source is None or not (step.convolves or index in flow.weighted):
            continue
        before = origins.of(source)
        if step.convolves:
            mixed = [a for a in axes if before.coordinates[a].shape[1] > 1]
            mixed = [a for a in mixed if a not in origins.of((index, 0)).spread]
        elif not (mixed := sorted(before.spread - origins.of((index, 0)).spread - {0})):
            continue
        elif shape[1] == 1:
            return 1
        mixed = mixed or [a for a in axes if shape[a] == 1]
        mixed = mixed or [a for a in axes if a not in before.spread]
        if not mixed and len(shape) == 4:
            return None  # A volume or clip, to which the model itself adds the channel axis.
        return min(mixed, key=lambda axis: (axis != 1, shape[axis]), default=1)
    return 1
