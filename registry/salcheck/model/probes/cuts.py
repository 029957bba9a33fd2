"""Finds where the gradient misses a part of what the input does to the output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from salcheck.errors import NotApplicable
from salcheck.model.flow import Flow, Step
from salcheck.model.places.origins import Origins
from salcheck.model.probes.observation import Observation, Probe
from salcheck.model.probes.slopes import Slopes

# The share of the gradient that may be missing.
TOLERANCE = 0.01
MOST_ROUNDS, MOST_NAMED = 4, 32


@dataclass(frozen=True)
class Cut:
    """Either `steps` drop the gradient, or the model reads some `elements` as categories."""

    cause: str
    steps: tuple[int, ...] = ()
    elements: Tensor | None = None

    @property
    def refusal(self) -> NotApplicable:
        return NotApplicable(f"the gradient is not the model's true slope: {self.cause}.")

    def guard(self, logits: Tensor, inputs: Tensor) -> Tensor:
        """The same logits. Asking for their gradient at the inputs skips the plugin."""
        return logits + _Guard.apply(inputs, self) if inputs.requires_grad else logits


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        return inputs.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise ctx.cut.refusal


def find_cut(
    seen: Observation, origins: Origins, slopes: Slopes, samples: Probe, names: Sequence[str] | None
) -> Cut | None:
    """`names` are those of a table's columns."""
    if seen.refuses_gradients:
        return Cut(f"the model fails on an input that has one ({seen.refuses_gradients})")
    dropped = _dropped(seen, slopes)
    elements = _cast(seen.flow, origins, samples.inputs[0])
    if elements is None and dropped is None and seen.gradient is not None:
        flat = seen.gradient[0] == 0
        if flat.any() and any(_has_steps(seen.flow, index) for index in seen.flow.path):
            elements = _stepped(slopes, samples, flat)
    if elements is None:
        return dropped
    where = f"{int(elements.sum()):,} of a sample's {elements.numel():,} values"
    if elements.ndim == 1:
        columns = [repr(names[c]) if names else str(c) for c in elements.nonzero()[:, 0].tolist()]
        more = f" and {len(columns) - 8} more" * (len(columns) > 8)
        where = f"the column{'s' * (len(columns) > 1)} {', '.join(columns[:8])}{more}"
    cause = f"the model casts, rounds or thresholds {where}"
    return Cut(cause, dropped.steps if dropped else (), elements)


def _dropped(seen: Observation, slopes: Slopes) -> Cut | None:
    """By `no_grad`, `detach` or NumPy. Some cuts are harmless, like that of a softmax's maximum."""
    flow = seen.flow
    steps = [index for index in flow.path if _drops_gradient(flow.steps[index])]
    if outside := sorted(flow.reentries & flow.live):
        where = _place(flow.steps[outside[0]])
        return Cut(f"{where} reads values that were computed outside torch", tuple(outside))
    if not steps:
        return None
    try:
        whole = replace(slopes, uncut=True)(seen.probe)[1][0]
        found = torch.zeros_like(whole) if seen.gradient is None else seen.gradient[0]
        if (whole - found).norm() <= TOLERANCE * whole.norm():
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


def _drops_gradient(step: Step) -> bool:
    real = step.dtype is not None and (step.dtype.is_floating_point or step.dtype.is_complex)
    return real and not step.passes_gradient and any(o.has_gradient for o in step.operands)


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


def _has_steps(flow: Flow, index: int) -> bool:
    """Whether it gives whole numbers or booleans, or rounds the input."""
    step = flow.steps[index]
    if step.dtype is None or not (step.dtype.is_floating_point or step.dtype.is_complex):
        return True
    if step.reads_indices or step.slides or not flow.precedes_weights(index):
        return False
    values = [50 * operand.noise().abs() for operand in step.operands]
    before, after = (step.run([each + shift for each in values])[0] for shift in (0, 1e-3))
    return bool((before == after).float().mean() > 0.9)


def _stepped(slopes: Slopes, samples: Probe, flat: Tensor) -> Tensor | None:
    """Of the `flat` values, those that have no slope anywhere, and yet move the output."""
    first, others = samples.inputs[:1], samples.inputs[1:]
    others = torch.cat([others, (first + others[:2]) / 2])

    def trial(replaced: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([first, values.where(replaced, first)])
        logits, gradient = slopes(samples[[0] * len(inputs)].at(inputs))
        gaps = (logits[1:] - logits[0]).abs().amax(1)
        return gaps > 1e-4 * logits[0].abs().max(), (gradient == 0).all(0)

    for _ in range(MOST_ROUNDS):
        if not flat.any():
            return None
        moved, still_flat = trial(flat, others)
        if not moved.any():
            return None
        if still_flat[flat].all():  # A clamp is flat on both sides too, but not in between.
            between = torch.cat([first.lerp(others[moved][:1], k / 32) for k in range(1, 32)])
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
