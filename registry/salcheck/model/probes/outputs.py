"""Finds the class scores in whatever a model returns, and what kind of number they are."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from salcheck.errors import SalcheckError, suggest
from salcheck.model.flow import Flow
from salcheck.model.head import SQUASHES, Head, select
from salcheck.model.trace import Trace

_OUT_OF_REACH = "{}, as the logits behind them could not be reached"


def find_scores(
    output: Any, rows: int, selector: int | str | None
) -> tuple[Tensor, int | str | None]:
    """The scores in a model's output, and their key."""
    if selector is None and not isinstance(output, Tensor):
        selector = _only_candidate(output, rows)
    try:
        scores = select(output, selector)
    except (LookupError, AttributeError, TypeError):
        known = map(repr, _parts(output))
        raise SalcheckError(
            f"output: the model's output has no {selector!r}. {suggest(selector, known)}"
        ) from None
    if not _could_be_logits(scores, rows):
        seen = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else repr(scores)[:60]
        raise SalcheckError(
            f"model: for {rows} samples it returned {seen}, not class scores (samples, classes)."
        )
    if not scores.isfinite().all():
        raise SalcheckError("model: its output holds NaN or infinity. Check weights and inputs.")
    return scores, selector


def find_head(
    trace: Trace, flow: Flow, output: Tensor, selector: int | str | None
) -> tuple[Head, Tensor]:
    """The head for this output of a traced pass, and the tensor that it explains."""
    scores = output.detach().reshape(len(trace.inputs), -1).float()
    width, rounding = scores.shape[1], max(1e-5, 2 * torch.finfo(output.dtype).eps)
    sums = [((p.sum(1) - 1).abs() < 10 * rounding).all() for p in (scores, scores.exp())]
    squashes = [index for index, op in enumerate(trace.ops) if op.name in SQUASHES]
    last = max(flow.live.intersection(squashes), default=None)
    if last is not None and (before := trace.ops[last].inputs[0]).numel() == scores.numel():
        z = before.detach().reshape(scores.shape).float()
        forms = z.softmax(1), z.log_softmax(1), z.sigmoid(), nn.functional.logsigmoid(z)
        if any(torch.allclose(scores, form, rtol=1e-3, atol=rounding) for form in forms):
            explained, count = "logits, before the final softmax or sigmoid", squashes[::-1]
            independent = width == 1 or not any(sums)
            return Head(
                selector, count.index(last) + 1, width, explained, False, independent
            ), before
    is_bare = selector is None and output.ndim == 2 and width > 1 and output.element_size() > 2
    head = Head(selector, 0, width, "logits", is_bare, width == 1)
    if width > 1 and sums[1]:
        head = replace(head, explained=_OUT_OF_REACH.format("log-probabilities"))
    elif width > 1 and sums[0] and (scores >= 0).all():
        head = as_probabilities(head)
    elif _ends_in_squashes(flow):
        bounded = bool(((scores >= 0) & (scores <= 1)).all())
        explained = _OUT_OF_REACH.format("post-processed probabilities")
        head = replace(head, explained=explained, is_probability=bounded)
    return head, output


def as_probabilities(head: Head) -> Head:
    return replace(head, explained=_OUT_OF_REACH.format("probabilities"), is_probability=True)


def _ends_in_squashes(flow: Flow) -> bool:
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


def _parts(output: Any) -> dict[int | str, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return dict(getattr(output, "__dict__", {}))


def _could_be_logits(value: Any, rows: int) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if value.ndim < 2:
        return rows in (1, value.numel())
    return len(value) == rows and sum(size > 1 for size in value.shape[1:]) <= 1


def _only_candidate(output: Any, rows: int) -> int | str:
    parts = _parts(output)
    if "logits" in parts or hasattr(output, "logits"):
        return "logits"
    fitting = [key for key, value in parts.items() if _could_be_logits(value, rows)]
    if len(fitting) == 1:
        return fitting[0]
    listed = ", ".join(
        f"{key!r} {tuple(value.shape)}" for key, value in parts.items() if isinstance(value, Tensor)
    )
    if not fitting:
        raise SalcheckError(
            f"model: it returned {type(output).__name__} with no class scores in it"
            f" ({listed or 'no tensors'}). Is it a classifier?"
        )
    raise SalcheckError(
        f"model: its output is ambiguous: it holds {listed}. Say which are the logits, as in"
        f" output={fitting[0]!r}."
    )
