"""Finds where the gradient misses a part of what the input does to the output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.model.flow import Flow, Step
from salcheck.model.places.origins import Origins
from salcheck.model.probes.observation import Observation, blend
from salcheck.model.probes.slopes import Slopes

# The share of the gradient that may be missing.
TOLERANCE = 0.01
# The same for a sum over POINTS on a line, which is far less exact.
INCOMPLETE, POINTS = 0.15, 32
MOST_ROUNDS, MOST_NAMED = 4, 32
_NUMBERS = ("item", "__float__")
_ROUNDING = ("round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floordiv", "floor_divide")


@dataclass(frozen=True)
class Cut:
    """Either `steps` drop the gradient, or the model reads some `elements` as categories."""

    cause: str
    steps: tuple[int, ...] = ()
    elements: Tensor | None = None

    @property
    def refusal(self) -> NotApplicable:
        return NotApplicable(f"the gradient is not the model's true slope: {self.cause}.")

    def guard(self, scores: Tensor, inputs: Tensor) -> Tensor:
        """The same scores. Asking for their gradient at the inputs skips the plugin."""
        return scores + _Guard.apply(inputs, self) if inputs.requires_grad else scores


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        return inputs.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise ctx.cut.refusal


def find_cut(
    seen: Observation, origins: Origins, slopes: Slopes, probe: Samples, names: Sequence[str] | None
) -> Cut | None:
    """`names` are those of a table's columns."""
    if seen.refuses_gradients:
        return Cut(f"the model fails on an input that has one ({seen.refuses_gradients})")
    flow, dropped = seen.flow, _dropped(seen, slopes, probe)
    elements = _cast(flow, origins, probe.inputs[0])
    if elements is None and dropped is None and seen.gradient is not None:
        flat = seen.gradient[0] == 0
        rounding = [index for index in flow.path if _rounds(flow.steps[index])]
        if flat.any() and (rounding or any(flow.steps[index].is_discrete for index in flow.path)):
            elements = _stepped(slopes, seen.samples[:1], probe.inputs[1:], flat)
        suspects = rounding + [i for i in flow.from_input if flow.steps[i].name in _NUMBERS]
        if elements is None and suspects and _is_incomplete(slopes, seen.samples[:1], probe.inputs):
            what = "rounds a value" if rounding else "turns a value into a Python number"
            return Cut(f"{_place(flow.steps[suspects[0]])} {what}", tuple(suspects))
    if elements is None:
        return dropped
    where = f"{int(elements.sum()):,} of a sample's {elements.numel():,} values"
    if elements.ndim == 1:
        columns = [repr(names[c]) if names else str(c) for c in elements.nonzero()[:, 0].tolist()]
        more = f" and {len(columns) - 8} more" * (len(columns) > 8)
        where = f"the column{'s' * (len(columns) > 1)} {', '.join(columns[:8])}{more}"
    cause = f"the model casts, rounds or thresholds {where}"
    return Cut(cause, dropped.steps if dropped else (), elements)


def _dropped(seen: Observation, slopes: Slopes, probe: Samples) -> Cut | None:
    """By `no_grad`, `detach` or NumPy. Some cuts are harmless, like that of a softmax's maximum."""
    flow, steps = seen.flow, seen.flow.drops_gradients
    if outside := sorted(flow.reentries & flow.live):
        where = _place(flow.steps[outside[0]])
        return Cut(f"{where} reads values that were computed outside torch", tuple(outside))
    if not steps:
        return None
    try:
        probe = seen.with_targets(probe)
        whole, found = (
            replace(slopes, uncut=uncut)(probe)[1].flatten(1) for uncut in (True, False)
        )
        if ((whole - found).norm(dim=1) <= TOLERANCE * whole.norm(dim=1)).all():
            return None
    except Exception:  # It fails inside a function with a hand-written gradient, which is no cut.
        ordinary = (step for step in map(flow.steps.__getitem__, flow.path) if step.is_ordinary)
        if all(operand.has_gradient for step in ordinary for operand in step.operands):
            return None
    causes = (
        f"{_place(step)} {'detaches a value' if step.is_ordinary else 'runs without gradients'}"
        for step in map(flow.steps.__getitem__, steps)
    )
    return Cut(", and ".join(list(dict.fromkeys(causes))[:3]), tuple(steps))


def _place(step: Step) -> str:
    return f"the module {step.caller!r}" if step.caller else "the model's forward"


def _cast(flow: Flow, origins: Origins, sample: Tensor) -> Tensor | None:
    """The values of a sample that are turned into whole numbers before any layer sees them."""
    found = torch.zeros_like(sample, dtype=torch.bool)
    for index in flow.path:
        step = flow.steps[index]
        if _truncates(step) and flow.precedes_weights(index) and step.operands[0].source:
            origin = origins.of(step.operands[0].source)
            if origin.mixed_by:
                return ~torch.zeros_like(found)
            places = torch.stack(torch.broadcast_tensors(*origin.coordinates[1:])).flatten(1)
            inside = (places >= 0) & (places < torch.tensor(sample.shape)[:, None])
            found[*places[:, inside.all(0)].long()] = True
    return found if found.any() else None


def _truncates(step: Step) -> bool:
    """Unlike `argsort`, which gives whole numbers too."""
    is_whole = step.dtype in (torch.int64, torch.int32, torch.int16, torch.uint8)
    if not is_whole or step.reads_indices or [o.shape for o in step.operands] != step.shapes:
        return False
    values = 50 * step.operands[0].noise().abs()
    return bool((step.run([values])[0] - values).abs().max() <= 1)


def _rounds(step: Step) -> bool:
    """Whether it is flat nearly everywhere."""
    return _truncates(step) or step.name.strip("_") in _ROUNDING


def _is_incomplete(slopes: Slopes, sample: Samples, inputs: Tensor) -> bool:
    """Along a line to another sample, a true slope adds up to the change of the score."""
    missed = moved = 0.0
    for end in inputs[1:4]:
        line = torch.cat([sample.inputs.lerp(end, k / POINTS) for k in range(POINTS + 1)])
        scores, gradients = slopes(sample.at(line))
        rises = (gradients * (end - sample.inputs)).flatten(1).sum(1)
        changes = blend(scores).diff()
        missed += abs(float(changes.sum() - torch.trapezoid(rises) / POINTS))
        moved += float(changes.abs().sum())
    return missed > INCOMPLETE * moved


def _stepped(slopes: Slopes, sample: Samples, others: Tensor, flat: Tensor) -> Tensor | None:
    """Of the `flat` values, those that have no slope anywhere, and yet move the output."""
    first = sample.inputs
    others = torch.cat([others, (first + others[:2]) / 2])

    def trial(replaced: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        scores, gradient = slopes(sample.at(torch.cat([first, values.where(replaced, first)])))
        gaps = (scores[1:] - scores[0]).abs().amax(1)
        return gaps > 1e-4 * scores[0].abs().max(), (gradient == 0).all(0)

    for _ in range(MOST_ROUNDS):
        if not flat.any():
            return None
        moved, still_flat = trial(flat, others)
        if not moved.any():
            return None
        if still_flat[flat].all():  # A clamp is flat on both sides too, but not in between.
            between = torch.cat(
                [first.lerp(others[moved][:1], k / POINTS) for k in range(1, POINTS)]
            )
            if (still_flat := trial(flat, between)[1])[flat].all():
                break
        flat = flat & still_flat
    else:
        return None
    if flat.ndim == 1 and 1 < flat.sum() <= MOST_NAMED:  # Some of these columns may be unused.
        singles = torch.eye(len(flat), dtype=torch.bool, device=flat.device)[flat]
        matter = [single for single in singles if trial(single, others)[0].any()]
        return torch.stack(matter).any(0) if matter else flat
    return flat
