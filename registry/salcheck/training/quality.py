"""How well a model predicts labels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.columns import Indices, Labels, are_classes, check_range
from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError, describe
from salcheck.model.head import Head
from salcheck.model.runner import Runner
from salcheck.seeding import seeded
from salcheck.values import Values


class Quality(NamedTuple):
    """`name` is accuracy or, for a continuous task, r2."""

    name: str
    value: float
    samples: int


def output_on(model: nn.Module, head: Head, data: Data, indices: Indices) -> Any:
    return head.output(model, data.read(indices).to(*_device_and_dtype(model)))


def labels_for(model: nn.Module, labels: Labels) -> Tensor:
    (device, dtype), values = _device_and_dtype(model), torch.from_numpy(labels)
    return values.to(device, dtype if values.is_floating_point() else None)


def _device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    like = next(model.parameters())
    return like.device, torch.promote_types(like.dtype, torch.float32)


def errors(
    model: nn.Module, head: Head, data: Data, labels: Labels, indices: Indices, rows: int
) -> Values:
    """Each sample's error in eval mode. NaN where the output is not finite."""
    measure = head.task.part("errors", "measure of its errors")
    model.eval()
    with torch.no_grad(), seeded("pass"):
        parts = [
            measure(output_on(model, head, data, some), labels_for(model, labels[some]))
            for some in np.split(indices, range(rows, len(indices), rows))
        ]
    return torch.cat(parts).cpu().double().numpy()


def quality(
    model: nn.Module,
    head: Head,
    data: Data,
    labels: Labels,
    indices: Indices | None = None,
    rows: int = 64,
) -> Quality:
    indices = np.arange(len(labels)) if indices is None else indices
    found = errors(model, head, data, labels, indices, rows)
    if not head.task.traits.continuous:
        return Quality("accuracy", float((1 - np.nan_to_num(found, nan=1)).mean()), len(found))
    variance = float(labels[indices].var(0).mean())
    is_defined = variance > 0 and np.isfinite(found).all()
    return Quality("r2", 1 - float(found.mean()) / variance if is_defined else 0.0, len(found))


def check_labels(runner: Runner, data: Data, labels: Labels, name: str) -> None:
    task = runner.task
    if task.traits.shows_all and are_classes(labels):
        check_range(labels, runner.anatomy.choices, name, "class")
    elif task.has("errors"):
        try:
            errors(runner.trained_model(), runner.head, data, labels, np.arange(1), 1)
        except Exception as error:
            raise SalcheckError(
                f"{name}: they do not fit the task {task.plugin.label!r}: {describe(error)}"
            ) from error
