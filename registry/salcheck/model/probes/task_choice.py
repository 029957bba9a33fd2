"""Meets a task with the model's output, or chooses the one that the output and labels settle."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salcheck.data.columns import Labels, are_classes
from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable, SalcheckError, describe, located
from salcheck.model.copies import ModelCopy
from salcheck.model.entry import Entry
from salcheck.model.head import Head
from salcheck.model.probes.outputs import described, find_head
from salcheck.model.task import Task
from salcheck.model.trace import Trace
from salcheck.registry.discovery import Registry

NONE_FITS = (
    "No installed task fits. Name the one that you expected, to learn what it needs, or give a"
    " function of the output as the task."
)


@dataclass(frozen=True)
class Request:
    """What the user said about the output. `given` has a target for each of the run's samples.

    A `task` that is only a `guess` gives way to one that the output or the labels settle.
    """

    task: Task
    guess: bool = False
    selector: int | str | None = None
    entry: Entry = field(default_factory=Entry)
    labels: Labels | None = None
    given: Tensor | None = None

    def targets_of(self, samples: Samples, choices: int) -> Tensor | None:
        """One that is out of range is reported later, with its sample."""
        if self.given is None:
            return None
        given = self.given[samples.indices].to(samples.inputs.device)
        return given.clamp(0, choices - 1) if choices else given


@dataclass(frozen=True)
class Reading:
    """A head, what it read in a pass, and the targets there. `choices` counts the possible ones."""

    head: Head
    output: Any
    targets: Any
    choices: int


def read(trace: Trace, samples: Samples, request: Request) -> Reading:
    task = request.task
    try:
        found = _read(trace, samples, task, request)
    except NotApplicable as misfit:
        fitting = dict(_fitting(trace, samples, request, but=task))
        settled = fitting.keys() & {"segmentation", "detection"}
        if request.guess and len(settled) == 1:
            return _read(trace, samples, fitting[settled.pop()], request)
        advice = f"Tasks that fit: {', '.join(fitting)}." if fitting else NONE_FITS
        cause = f": {str(misfit).rstrip('.')}" if str(misfit) else ""
        raise SalcheckError(
            f"task: {task.plugin.label!r} does not fit the model's output, which for"
            f" {len(samples)} samples is {described(trace.output)}{cause}. {advice}"
        ) from misfit.__cause__
    if request.guess:
        _refuse_a_named_part(found.head, trace, samples, request)
        if name := _settled_by(request.labels, found.head):
            return _read(trace, samples, Task.of(name), request)
    return found


def _read(trace: Trace, samples: Samples, task: Task, request: Request) -> Reading:
    if task.traits.last_token and not request.entry.last_token:
        raise NotApplicable("it needs token ids, and logits for the token that follows each")
    head, output = find_head(trace, task, request.selector)
    try:
        with torch.no_grad(), located("task", (NotApplicable,)):
            values = head.shaped(output)
            targets = task.fix(values, None, samples)
            choices = task.choices(values, targets).shape[-1] if task.has("scores") else 0
            if request.given is not None:
                targets = task.fix(values, request.targets_of(samples, choices), samples)
            score = task.score(values, targets)
    except SalcheckError:
        raise
    except (Exception, SystemExit) as error:
        raise NotApplicable(describe(error)) from error
    if score.shape != (len(samples),):
        raise NotApplicable(f"its score has the shape {tuple(score.shape)}, not one a sample")
    return Reading(head, output, targets, choices)


def _fitting(trace: Trace, samples: Samples, request: Request, but: Task) -> Iterator[Any]:
    for name in sorted(Registry().entry_points("task").keys() - {but.plugin.name}):
        with suppress(SalcheckError):
            task = Task.of(name)
            if task.has("prepare"):
                find_head(trace, task, request.selector)
            else:
                _read(trace, samples, task, replace(request, given=None))
            yield name, task


def _settled_by(labels: Labels | None, head: Head) -> str | None:
    """The task for an output that could be class scores, if it is another than classification."""
    assert head.shape is not None
    if labels is not None and not are_classes(labels):
        are_switches = np.isin(labels, (0, 1)).all()
        are_shares = (
            labels.ndim == 2 and (labels >= 0).all() and np.allclose(labels.sum(1), 1, 0.02)
        )
        if not are_shares or head.explained.endswith("sigmoid"):
            return "multilabel" if are_switches else "regression"
        if not are_switches and not head.explained.endswith("softmax"):
            raise SalcheckError(
                "task: each sample's labels add up to 1. If they are soft classes, set task ="
                ' "classification", and otherwise task = "regression".'
            )
    if head.is_mirrored:
        return "regression" if labels is not None and len(np.unique(labels)) > 2 else None
    return "multilabel" if head.explained.endswith("sigmoid") else None


def _refuse_a_named_part(head: Head, trace: Trace, samples: Samples, request: Request) -> None:
    """An entry called `pooler_output` has the shape of class scores, and is none."""
    if request.selector is None and isinstance(head.selector, str) and head.selector != "logits":
        for name, task in _fitting(trace, samples, request, but=head.task):
            if head.selector in task.traits.keys:
                raise SalcheckError(
                    f"task: the model returns {head.selector!r} and no logits. Set task ="
                    f' "{name}" or, if these are class scores, task = "classification".'
                )


def prepared(task: Task, copy: ModelCopy, samples: Samples, request: Request) -> Task:
    """A task that has seen the trained model's outputs, as it needs them for its references."""
    first = samples[:1]
    with torch.no_grad():
        try:
            head = find_head(Trace(copy, first, request.entry), task, request.selector)[0]
        except Exception:
            return task  # The full probe names the cause.
        output = replace(head, alone=True, keeps_state=True).output(copy.model, samples)
    with located("task"):
        return replace(task, parts=task.parts.prepare(output, samples.ids))
