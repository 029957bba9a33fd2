"""Experiments on one step of a pass, with made-up values."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from salcheck.model.flow import Step

# An axis is kept if this share of a change at some of its places stays at those places.
KEPT_SHARE = 0.75


def kept_axes(step: Step, output: int, which: int, axes: list[int]) -> Iterator[int | None]:
    """For some axes of one operand, the output's axis that has the same positions, if any has."""

    def result(values: list[Tensor]) -> Tensor:
        torch.default_generator.manual_seed(0)  # For dropout that stays on.
        return step.run(values)[output]

    if not axes:
        return
    # Positive, for roots and logarithms.
    values = [operand.noise(seed).add_(1.2) for seed, operand in enumerate(step.operands)]
    before, own, nudge = result(values), values[which], 0.1 * step.operands[which].noise(-1)
    for axis in axes:
        chosen = torch.rand(own.shape[axis], generator=torch.Generator().manual_seed(axis)) < 0.3
        chosen[0], chosen[-1] = True, False
        places = chosen.to(own.device).view(-1, *[1] * (own.ndim - axis - 1))
        after = result([*values[:which], own + places * nudge, *values[which + 1 :]])
        change = (after - before).abs().float().square_().nan_to_num_(0, 0, 0)
        if not change.any():  # A clamp may be flat at these values. `view_as` reads only a shape.
            yield axis if change.shape == own.shape and len(values) == 1 else None
            continue
        shares = {None: KEPT_SHARE} | {
            other: _share(change, other, chosen)
            for other, size in enumerate(change.shape)
            if size == len(chosen)
        }
        yield max(shares, key=shares.__getitem__)


def _share(change: Tensor, axis: int, chosen: Tensor) -> float:
    along = change[None].sum([a for a in range(change.ndim + 1) if a != axis + 1]).cpu()
    return float(along[chosen].sum() / along.sum())


def only_rearranges(step: Step, output: int) -> bool:
    """Only an operation that copies values may swap places with any function of them."""
    if step.reads_indices:
        return False
    values = [operand.noise(seed).real for seed, operand in enumerate(step.operands)]
    try:
        plain = without_constants(step, output, values).nan_to_num()
        bent = without_constants(step, output, [-v * v * v for v in values]).nan_to_num()
    except Exception:
        return False
    return bool(plain.any()) and torch.equal(-plain * plain * plain, bent)


def without_constants(step: Step, output: int, values: list[Tensor]) -> Tensor:
    """An output for these operands, with NaN in the place of all other real tensors."""
    dtype = values[0].dtype
    return step.run(values, lambda tensor: torch.full_like(tensor, math.nan, dtype=dtype))[output]


def is_nonlinear(step: Step) -> bool:
    """In its first operand."""
    first, *others = (4 * operand.noise(seed) for seed, operand in enumerate(step.operands))
    low, middle, high = (step.run([first + shift, *others])[0].float() for shift in (-1, 0, 1))
    return bool((low + high - 2 * middle).abs().max() > 0.05 * (high - low).abs().max())
