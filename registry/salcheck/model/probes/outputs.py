"""Finds what a task reads in whatever a model returns, and what kind of number that is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from salcheck.errors import NotApplicable, SalcheckError, suggest
from salcheck.model.entry import Entry
from salcheck.model.flow import Flow
from salcheck.model.head import SQUASHES, Head, select
from salcheck.model.task import Task
from salcheck.model.trace import Trace

OUT_OF_REACH = "{}, as the logits behind them could not be reached"


def find_head(trace: Trace, task: Task, selector: int | str | None) -> tuple[Head, Any]:
    """The head for a traced pass, and what it reads there. `NotApplicable` if nothing fits."""
    try:
        output = select(trace.output, selector)
    except LookupError, AttributeError, TypeError:
        known = map(repr, parts_of(trace.output))
        raise SalcheckError(
            f"output: the model's output has no {selector!r}. {suggest(selector, known)}"
        ) from None
    head = Head(task, trace.entry, selector, explained=f"the score of {task.plugin.label}")
    if not task.has("accepts"):
        return head, output
    if selector is None and not isinstance(output, Tensor):
        selector = _only_candidate(output, task, trace.inputs)
        output = select(output, selector)
    if (values := _accepted(output, task, trace.inputs)) is None:
        raise NotApplicable("")
    if not values.isfinite().all():
        raise SalcheckError("model: its output holds NaN or infinity. Check weights and inputs.")
    head = replace(head, selector=selector, shape=tuple(values.shape[1:]))
    if not task.traits.logits:
        return head, output
    is_bare = task.traits.shows_all and output is trace.output and output.shape == values.shape
    is_bare &= values.shape[1] > 1 and output.element_size() > 2 and trace.entry == Entry()
    return _unsquashed(trace, replace(head, is_bare=is_bare), output, values.detach().float())


def _unsquashed(trace: Trace, head: Head, output: Tensor, values: Tensor) -> tuple[Head, Tensor]:
    rounding = max(1e-5, 2 * torch.finfo(output.dtype).eps)
    squashes = [op for op in trace.ops if op.name in SQUASHES]
    for count, op in enumerate(reversed(squashes), 1):
        if (before := op.inputs[0]).numel() == values.numel():
            z = before.detach().reshape(values.shape).float()
            forms = z.softmax(1), z.log_softmax(1), z.sigmoid(), nn.functional.logsigmoid(z)
            for form, kind in zip(forms, ("softmax", "softmax", "sigmoid", "sigmoid"), strict=True):
                if torch.allclose(values, form, rtol=1e-3, atol=rounding):
                    explained = f"logits, before the final {kind}"
                    return replace(head, squash=count, explained=explained, is_bare=False), before
    sums = [((p.sum(1) - 1).abs() < max(1e-4, rounding)).all() for p in (values, values.exp())]
    if values.shape[1] > 1 and sums[0] and (values >= 0).all():
        return as_probabilities(head), output
    logs = values.shape[1] > 1 and sums[1]
    explained = OUT_OF_REACH.format("log-probabilities") if logs else "logits"
    return replace(head, explained=explained), output


def as_probabilities(head: Head, kind: str = "probabilities") -> Head:
    return replace(head, explained=OUT_OF_REACH.format(kind), is_probability=True)


def ends_in_squashes(flow: Flow) -> bool:
    """Whether every way back from the output meets a softmax or sigmoid before any weights."""
    waiting, met = set(flow.path[-1:]), False
    for index in reversed(flow.path):
        step = flow.steps[index]
        if index in waiting and step.name in SQUASHES:
            met = True
        elif index in waiting:
            if index == 0 or index in flow.weighted:
                return False
            waiting |= step.parents
    return met


def parts_of(output: Any) -> dict[int | str, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return dict(getattr(output, "__dict__", {}))


def _accepted(value: Any, task: Task, inputs: Tensor) -> Tensor | None:
    """With the samples first, and a vector for each as `[N, K]` however it was squeezed."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    rows = len(inputs)
    if not (rows in (1, value.numel()) if value.ndim < 2 else len(value) == rows):
        return None
    if sum(size > 1 for size in value.shape[1:]) <= 1:
        for values in (value.reshape(rows, -1), value):
            if task.parts.accepts(values, inputs):
                return values
    return value if task.parts.accepts(value, inputs) else None


def _only_candidate(output: Any, task: Task, inputs: Tensor) -> int | str:
    parts = parts_of(output)
    for key in task.traits.keys:
        if key in parts or (not isinstance(output, Mapping) and hasattr(output, key)):
            return key
    fitting = [key for key, part in parts.items() if _accepted(part, task, inputs) is not None]
    if len(fitting) > 1:
        raise SalcheckError(
            f"model: its output is ambiguous: it holds {described(output)}. Say which part to"
            f" explain, as in output={fitting[0]!r}."
        )
    if not fitting:
        raise NotApplicable("")
    return fitting[0]


def described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {tuple(output.shape)}"
    parts = parts_of(output).items()
    shapes = [f"[{key!r}] {tuple(part.shape)}" for key, part in parts if isinstance(part, Tensor)]
    return ", ".join(shapes) or f"a {type(output).__name__} with no tensor in it"
