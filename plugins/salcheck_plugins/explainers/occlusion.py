from functools import partial
from itertools import product

import torch
from torch import Tensor

from salcheck import Batch, OptionError, explainer
from salcheck_plugins.removal.fills import Fill, baseline_for
from salcheck_plugins.removal.responses import responses
from salcheck_plugins.removal.units import Patch, units_of


@explainer(rows_cycle=True)
def occlusion(
    batch: Batch,
    *,
    window: Patch = None,
    stride: Patch = None,
    baseline: Fill = None,
) -> Tensor:
    """Occlusion: how far the score falls when a window is covered.

    By default the window is a seventh of each side, and moves by half its size. In a table it
    is one feature, and in a text one token. Windows cover the smallest box that holds a sample's
    valid positions.
    """
    if batch.is_text:
        return torch.cat([_of_text(one, window, stride, baseline) for one in batch.split(1)])
    channels, valid = batch.channel_axis, batch.valid
    if not valid.equal(valid[:1].expand_as(valid)):
        each = partial(occlusion, window=window, stride=stride, baseline=baseline)
        return torch.cat([each(sample) for sample in batch.split(1)])
    box = [slice(int(along.min()), int(along.max()) + 1) for along in valid[0].nonzero().T]
    if channels:
        box.insert(channels - 1, slice(0, batch.inputs.shape[channels]))
    sizes = [part.stop - part.start for part in box]
    sides = [size for axis, size in enumerate(sizes, 1) if axis != channels]
    usual = [max(1, round(side / 7)) if len(sizes) > 1 else 1 for side in sides]
    windows = _per_side("window", window or usual, sides)
    strides = _per_side("stride", stride or [-(-size // 2) for size in windows], windows)
    if channels:
        windows.insert(channels - 1, sizes[channels - 1])
        strides.insert(channels - 1, sizes[channels - 1])
    spans = list(map(_spans, sizes, windows, strides, strict=True))
    falls = _falls(batch, box, list(product(*spans)), baseline_for(batch, baseline))
    values = falls.reshape(len(batch), *map(len, spans))
    for axis, (size, along) in enumerate(zip(sizes, spans, strict=True), 1):
        values = _spread(values.movedim(axis, 0), along, size).movedim(0, axis)
    maps = torch.zeros_like(batch.inputs, dtype=values.dtype)
    maps[:, *box] = values
    return maps


def _of_text(sample: Batch, window: Patch, stride: Patch, baseline: Fill) -> Tensor:
    """Windows are counted in words, and pass over special tokens."""
    units = units_of(sample)
    places = torch.arange(count := int(units.counts))[None]
    (width,) = _per_side("window", window or 1, [count])
    spans = _spans(count, width, *_per_side("stride", stride or -(-width // 2), [width]))
    covered = [(span.start <= places) & (places < span.stop) for span in (slice(0, 0), *spans)]
    scores = responses(sample, units, baseline, covered).scores
    falls = _spread(scores[0] - scores[1:], spans, count).T
    return units.spread((falls / units.areas()).to(sample.inputs.dtype))


def _spans(size: int, width: int, step: int) -> list[slice]:
    return [slice(start, start + width) for start in range(0, size - width + step, step)]


@torch.no_grad()
def _falls(
    batch: Batch, box: list[slice], regions: list[tuple[slice, ...]], baseline: Tensor
) -> Tensor:
    """How far the score falls when a region is covered, as `[N, regions]`."""

    def logits(copies: Tensor) -> Tensor:
        found: Tensor = batch.forward(copies.flatten(0, 1)).unflatten(0, copies.shape[:2])
        return found[:, torch.arange(len(batch)), batch.targets]

    covered, at_once = [], max(1, batch.max_rows // len(batch))
    for start in range(0, len(regions), at_once):
        group = regions[start : start + at_once]
        copies = torch.stack([batch.inputs] * len(group))
        for copy, region in zip(copies, group, strict=True):
            copy[:, *box][:, *region] = baseline[:, *box][:, *region]
        covered.append(logits(copies))
    return (logits(batch.inputs[None]) - torch.cat(covered)).T


def _spread(values: Tensor, spans: list[slice], size: int) -> Tensor:
    """For each position on the first axis, the mean over the windows that cover it."""
    total = values.new_zeros(size, *values.shape[1:])
    count = values.new_zeros(size, *[1] * (values.ndim - 1))
    for value, span in zip(values, spans, strict=True):
        total[span] += value
        count[span] += 1
    return total.div_(count)


def _per_side(option: str, given: int | list[int], limits: list[int]) -> list[int]:
    values = [min(given, limit) for limit in limits] if isinstance(given, int) else list(given)
    if len(values) != len(limits) or any(
        v > limit for v, limit in zip(values, limits, strict=True)
    ):
        raise OptionError(option, f"expected a number, or a list within {limits}, not {given}.")
    return values
