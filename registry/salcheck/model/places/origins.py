"""Where in the input each value of a pass comes from.

An origin holds a tensor for each axis of the input: the coordinate on that axis of every value.
Position k has the coordinate k + 0.5, and a value that comes from nowhere, such as a class token,
has NaN. A tensor has length 1 along the axes on which its coordinate does not change.

Convolutions, pooling and resizing stretch their output over their input, as Grad-CAM does. What any
other operation does to positions is measured, by running it on made-up values.
"""

import math
import operator
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from salcheck.model.devices import to_device
from salcheck.model.flow import Flow, Operand, Step
from salcheck.model.intercept import RECURRENT
from salcheck.model.places.operations import kept_axes, only_rearranges, without_constants
from salcheck.model.trace import Source
from salcheck.seeding import seeded


@dataclass(frozen=True, eq=False)
class Origin:
    """`mixed_by` names the latest operation that mixed positions from far apart."""

    coordinates: tuple[Tensor, ...]
    mixed_by: str = ""

    def varies(self, axis: int) -> bool:
        """Along this axis of the values."""
        return any(each.shape[axis] > 1 for each in self.coordinates)

    @property
    def spread(self) -> set[int]:
        """The input's axes whose positions are still told apart."""
        return {axis for axis, each in enumerate(self.coordinates) if each.numel() > 1}

    def equals(self, other: Origin) -> bool:
        return all(map(torch.equal, self.coordinates, other.coordinates, strict=True))


class Origins:
    """Each is worked out when it is first asked for."""

    def __init__(self, flow: Flow) -> None:
        self._flow, shape = flow, flow.steps[0].shapes[0]
        centres = [torch.arange(size, dtype=torch.float64) + 0.5 for size in shape]
        self._known = {0: [Origin(tuple(map(compact, torch.meshgrid(centres, indexing="ij"))))]}
        self._kept: dict[Hashable, list[int | None]] = {}

    def of(self, source: Source) -> Origin:
        needed, waiting = set(), [source[0]]
        while waiting:
            if (index := waiting.pop()) not in needed and index not in self._known:
                needed.add(index)
                waiting += [o.source[0] for o in self._followed(index) if o.source]
        with seeded("origins"):
            for index in sorted(needed):
                step = self._flow.steps[index]
                self._known[index] = [self._after(index, k) for k in range(len(step.shapes))]
        return self._known[source[0]][source[1]]

    def _followed(self, index: int) -> list[Operand]:
        """The operands that decide the positions. In a residual sum, the skip alone does."""
        flow, step = self._flow, self._flow.steps[index]
        made = [o for o in step.operands if o.source and self._shape(o.source) == o.shape]
        starts = sorted(o.source[0] for o in made if o.source and o.shape == step.shapes[0])
        if len(made) == len(starts) == 2 and flow.feeds(*starts):
            branch = (i for i in range(starts[0] + 1, starts[1] + 1) if flow.feeds(i, starts[1]))
            if any(flow.steps[i].weights for i in branch):
                return [o for o in made if o.source and o.source[0] == starts[0]]
        return made

    def _shape(self, source: Source) -> torch.Size:
        return self._flow.steps[source[0]].shapes[source[1]]

    def _after(self, index: int, output: int) -> Origin:
        step = self._flow.steps[index]
        shape = step.shapes[output]
        given = {
            o: self._known[o.source[0]][o.source[1]] for o in self._followed(index) if o.source
        }
        nowhere = torch.full([1] * len(shape), math.nan, dtype=torch.float64)
        lost = Origin((nowhere,) * len(self._known[0][0].coordinates), step.name)
        if not given:
            return lost
        first, origin = next(iter(given.items()))
        if len(first.shape) == len(shape):
            if step.slides:
                return self._slid(step, first, origin, shape)
            if step.name in RECURRENT:
                return _mixed(origin, -1, step.name) if output == 0 else lost
            if (inner := self._before_chomp(first, shape)) is not None:
                return inner
            if step.name == "pad":
                return _padded(step, origin, first.shape, shape)
        try:
            return self._measured(step, output, given)
        except Exception:  # It does not run on made-up values.
            return lost

    def _before_chomp(self, operand: Operand, shape: torch.Size) -> Origin | None:
        """A causal convolution's output is too long. Cut to its input's length, it lies on that."""
        maker = self._flow.steps[operand.source[0]] if operand.source else None
        if maker is None or not maker.convolves or not (inner := maker.operands[0]).source:
            return None
        if shape[:2] != operand.shape[:2] or not operand.shape[2:] != shape[2:] == inner.shape[2:]:
            return None
        return _mixed(self._known[inner.source[0]][inner.source[1]], 1, "")

    def _slid(self, step: Step, operand: Operand, origin: Origin, shape: torch.Size) -> Origin:
        before = operand.shape
        maker = self._flow.steps[operand.source[0]] if operand.source else step
        if maker.name == "pad" and min(_pads(maker)) >= 0 and (inner := maker.operands[0]).source:
            # Padding of which every window sees more than just the padding moves nothing.
            real = torch.nn.functional.pad(inner.noise() * math.nan, _pads(maker))
            if step.run([real, *(o.noise() for o in step.operands[1:])])[0].isnan().all():
                origin, before = self._known[inner.source[0]][inner.source[1]], inner.shape
        if step.convolves:
            kernel = [leaf for leaf in step.leaves if isinstance(leaf, Tensor | Operand)][1]
            origin = _mixed(origin, 1 - len(kernel.shape), origin.mixed_by)
        for axis, (old, new) in enumerate(zip(before, shape, strict=True)):
            places = torch.arange(new, dtype=torch.float64)
            if step.convolves and new > old and "transpose" not in step.name:
                places -= (new - old) / 2  # Its padding reaches past both ends.
            else:
                places = (places + 0.5) * old / new - 0.5
            origin = origin if old == new else _resampled(origin, axis, places)
        return origin

    def _measured(self, step: Step, output: int, given: dict[Operand, Origin]) -> Origin:
        shape, found, seen = step.shapes[output], [], list[Origin]()
        for operand, origin in given.items():
            if any(map(origin.equals, seen)):
                continue
            axes = [axis for axis in range(len(operand.shape)) if origin.varies(axis)]
            kept = dict(zip(axes, self._kept_axes(step, output, operand, axes), strict=True))
            if None in kept.values():
                if len(given) == len(step.operands) and only_rearranges(step, output):
                    return _rearranged(step, output, list(given.values()))
            else:
                seen.append(origin)
            for axis in (axis for axis in axes if kept[axis] is None):
                origin = _mixed(origin, axis, step.name)
            found.append(_moved(origin, {a: to for a, to in kept.items() if to is not None}, shape))
        return _joined(found, step.name)

    def _kept_axes(
        self, step: Step, output: int, operand: Operand, axes: list[int]
    ) -> list[int | None]:
        """For some axes of an operand, the output's axis that has the same positions."""
        which = step.operands.index(operand)
        # An operation that keeps a shape, like a norm or an activation, acts alike at any size.
        measure = "ndim" if operand.shape == step.shapes[output] else "shape"
        arguments = [getattr(leaf, measure, leaf) for leaf in step.leaves]
        key = step.function, repr(arguments), output, which, *axes
        # The values of an index decide where things go, so its shape does not vouch for it.
        indexed = any(isinstance(t, Tensor) and not t.is_floating_point() for t in step.leaves)
        if indexed or key not in self._kept:
            self._kept[key] = list(kept_axes(step, output, which, axes))
        return self._kept[key]


def _rearranged(step: Step, output: int, origins: list[Origin]) -> Origin:
    def carried(parts: tuple[Tensor, ...]) -> Tensor:
        pairs = zip(parts, step.operands, strict=True)
        values = [to_device(part, o.device).expand(o.shape).contiguous() for part, o in pairs]
        found = without_constants(step, output, values).cpu().double()
        return compact(found.where(found != 0, math.nan))  # Zeros were filled in.

    by_axis = zip(*(origin.coordinates for origin in origins), strict=True)
    return Origin(tuple(map(carried, by_axis)), origins[0].mixed_by)


def _moved(origin: Origin, kept: dict[int, int], shape: torch.Size) -> Origin:
    """With each kept axis in its new place."""
    order = sorted(kept, key=kept.__getitem__)

    def move(values: Tensor) -> Tensor:
        sizes = {kept[axis]: values.shape[axis] for axis in order}
        values = values.movedim(order, list(range(len(order))))
        return values.reshape([sizes.get(axis, 1) for axis in range(len(shape))])

    return Origin(tuple(map(move, origin.coordinates)), origin.mixed_by)


def _joined(origins: list[Origin], name: str) -> Origin:
    """On each axis the finest operands decide, if they agree. Of query and key, the first does."""
    coordinates, mixed_by = [], origins[0].mixed_by
    for parts in zip(*(origin.coordinates for origin in origins), strict=True):
        finest = parts[0]
        for part in parts[1:]:
            finest = (
                part if all(map(operator.ge, part.shape, finest.shape, strict=True)) else finest
            )
        mean = _mean(torch.stack([part for part in parts if part.shape == finest.shape]), 0)[0]
        coordinates.append(mean)
        mixed_by = name if mean.numel() < finest.numel() else mixed_by
    return Origin(tuple(coordinates), mixed_by)


def _mixed(origin: Origin, axis: int, name: str) -> Origin:
    if not origin.varies(axis):
        return origin
    return Origin(tuple(_mean(each, axis) for each in origin.coordinates), name)


def _mean(values: Tensor, axis: int) -> Tensor:
    """Along an axis. If that mixes distant places, no positions are left at all."""
    if values.shape[axis] == 1:
        return values
    mean = values.nanmean(axis, keepdim=True)
    centres = mean[~mean.isnan()].round(decimals=3).unique()
    if len(centres) > 1:
        tolerance = (centres[-1] - centres[0]) * max(1.01 / (len(centres) - 1), 0.1)
        gaps = (values - mean).abs().nan_to_num()
        if not (gaps > tolerance).any():
            return compact(mean)
        if gaps.median() <= tolerance:  # They differ at a border: the smoothest part decides.
            return compact(min(values.split(1, axis), key=_roughness))
    return mean.nanmean().reshape([1] * mean.ndim)


def _roughness(values: Tensor) -> float:
    return sum(float(values.diff(dim=axis).abs().nansum()) for axis in range(values.ndim))


def _pads(step: Step) -> list[int]:
    args, kwargs = tree_unflatten(step.leaves, step.structure)
    return [int(amount) for amount in (args[1] if len(args) > 1 else kwargs["pad"])]


def _padded(step: Step, origin: Origin, before: torch.Size, after: torch.Size) -> Origin:
    for back, left in enumerate(_pads(step)[::2], 1):
        if left or before[-back] != after[-back]:
            places = torch.arange(after[-back], dtype=torch.float64) - left
            origin = _resampled(origin, len(after) - back, places)
    return origin


def _resampled(origin: Origin, axis: int, places: Tensor) -> Origin:
    """At fractional places along an axis, also beyond its ends."""

    def resample(values: Tensor) -> Tensor:
        if values.shape[axis] == 1:
            return values
        below = places.floor().clamp(0, values.shape[axis] - 2)
        share = (places - below).view(-1, *[1] * (values.ndim - axis - 1))
        low, high = (values.index_select(axis, below.long() + step) for step in (0, 1))
        return low + share * (high - low)

    return Origin(tuple(map(resample, origin.coordinates)), origin.mixed_by)


def compact(values: Tensor) -> Tensor:
    """With length 1 along each axis on which nothing changes."""
    for axis in range(values.ndim):
        first = values.narrow(axis, 0, 1)
        if values.stride(axis) == 0 or not (
            (values - first).abs().gt(1e-6).any() or (values.isnan() != first.isnan()).any()
        ):
            values = first
    return values.contiguous()
