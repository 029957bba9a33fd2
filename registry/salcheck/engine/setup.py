"""A suite met with its model: the network, the classes to explain, and the rows to read."""

from functools import cached_property

import numpy as np
import torch

from salcheck.data.columns import Indices
from salcheck.data.dataset import Data
from salcheck.data.pool import Pool
from salcheck.engine.job import Rows
from salcheck.errors import SalcheckError
from salcheck.model.copies import TRAINED, adopt
from salcheck.model.probes.observation import Probe
from salcheck.model.runner import Runner
from salcheck.model.variants import VariantMaker
from salcheck.seeding import borrowed
from salcheck.settings import Settings

MOST_CHUNK_ROWS = 1024
ACCURACY_SAMPLES = 256
PROBE_SAMPLES, PROBE_BYTES = 8, 16 << 20


class Setup:
    def __init__(
        self, model: torch.nn.Module, data: Data, targets: Indices | None, settings: Settings
    ) -> None:
        self.data, self.settings, self._given = data, settings, targets
        self.template = adopt(model)
        self.probe = _probe(data), data.names.features
        with borrowed():
            self.network = Runner(self.template, *self.probe, settings)
        self.chunk_rows = settings.batch_size or min(self.network.rows, MOST_CHUNK_ROWS)
        self.pool = Pool(data, settings.seed)
        self.maker = VariantMaker(self.network, self.pool, settings.seed)
        head, self.per_sample = self.network.head, settings.top_classes or 1
        for name, classes in (("labels", data.labels), ("targets", targets)):
            if classes is not None:
                head.check_classes(classes, name)
        if self.per_sample > head.classes:
            raise SalcheckError(f"top_classes: the model has only {head.classes} classes.")
        self.samples = np.repeat(np.arange(len(data.inputs)), self.per_sample)
        axis = self.network.channel_axis
        self.map_shape = tuple(n for a, n in enumerate(data.inputs.shape, 1) if a != axis)
        for given in (data.masks, data.valid):
            if given is not None and _long_axes(given.shape) != _long_axes(self.map_shape):
                raise SalcheckError(
                    f"{given.name}: each has shape {given.shape}, but a map has {self.map_shape}."
                )

    @cached_property
    def targets(self) -> Indices:
        """One class for each row, fixed before anything is randomized."""
        head, labels = self.network.head, self.data.labels
        is_raw = head.width == 1 and head.explained == "logits" and self.settings.task is None
        if is_raw and not any(each is not None and each.any() for each in (self._given, labels)):
            raise SalcheckError(
                "task: the model returns one raw number a sample, which may be a regression or a"
                ' binary logit, and no label of class 1 settles it. Set task = "classification" if'
                " it is a logit, whose negative is explained for class 0. To explain the number"
                " with its own sign, set targets = 1."
            )
        return self._top_classes.reshape(-1) if self._given is None else self._given

    @cached_property
    def accuracy(self) -> tuple[float, int] | None:
        """The share of right predictions, and of how many samples. Targets are no labels."""
        if (labels := self.data.labels) is None:
            return None
        if self._given is None:
            return float((self._top_classes[:, 0] == labels).mean()), len(labels)
        chosen = self.data.inputs.spread(ACCURACY_SAMPLES, self.settings.seed)
        return float((self._ranked(chosen)[:, 0] == labels[chosen]).mean()), len(chosen)

    def rows(self, start: int, stop: int) -> Rows:
        samples = self.samples[start:stop]
        inputs, extras = self.data.read(samples)
        masks, valid = (
            None if given is None else _inside(given.read(samples)).reshape(-1, *self.map_shape)
            for given in (self.data.masks, self.data.valid)
        )
        if valid is None:
            valid = self.network.valid(inputs, extras)
        elif not (filled := valid.flatten(1).any(1)).all():
            raise SalcheckError(f"valid: sample {samples[filled.int().argmin()]} has no position.")
        targets = torch.tensor(self.targets[start:stop])
        return Rows(start, samples.tolist(), inputs, targets, extras, masks, valid)

    @cached_property
    def _top_classes(self) -> Indices:
        return self._ranked(np.arange(len(self.data.inputs)))

    def _ranked(self, samples: Indices) -> Indices:
        parts = []
        for start in range(0, len(samples), self.network.rows):
            logits = self.network.predict(
                TRAINED, *self.data.read(samples[start : start + self.network.rows])
            )
            parts.append(logits.topk(self.per_sample).indices)
        return torch.cat(parts).cpu().numpy()


def _probe(data: Data) -> Probe:
    """The first few samples, of which the first two differ. A lone one gets a scrambled twin."""
    count = max(2, min(PROBE_SAMPLES, PROBE_BYTES // data.inputs.row_bytes))
    probe = Probe(*data.read(np.arange(min(count, len(data.inputs)))))
    inputs = probe.inputs
    others = [row for row in range(len(probe)) if not inputs[row].equal(inputs[0])]
    if others:
        return probe[[0, *others]]
    # A table's columns keep their places, since some may be categories.
    twin = inputs[0] * 0.9 if inputs.ndim == 2 else inputs[0].flip(list(range(inputs.ndim - 1)))
    return probe[[0, 0]].at(torch.stack([inputs[0], twin]))


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


def _inside(masks: torch.Tensor) -> torch.Tensor:
    """Soft masks are cut at a half; in others, anything but zero is the object."""
    return masks >= 0.5 if masks.is_floating_point() else masks != 0
