"""A suite met with its model: the network, the classes to explain, and the rows to read."""

from functools import cached_property

import numpy as np
import torch

from salcheck.errors import SalcheckError
from salcheck.network.classifier import TRAINED, adopt
from salcheck.network.network import Network
from salcheck.network.variants import Workshop
from salcheck.seeding import borrowed
from salcheck.suite.pool import Pool
from salcheck.suite.samples import Indices
from salcheck.suite.settings import Settings
from salcheck.suite.validated import Data
from salcheck.work.job import Rows

MOST_CHUNK_ROWS = 1024
ACCURACY_SAMPLES = 256
# Fewer targets than this say too little about the model to be taken for labels.
LEAST_TARGETS_AS_LABELS = 10


class Setup:
    def __init__(
        self, model: torch.nn.Module, data: Data, targets: Indices | None, settings: Settings
    ) -> None:
        self.data, self.settings, self._given = data, settings, targets
        self.template = adopt(model)
        self.probe = data.read(np.arange(min(2, len(data.inputs), settings.batch_size or 2)))
        with borrowed():
            self.network = Network(self.template, *self.probe, settings)
        self.chunk_rows = settings.batch_size or min(self.network.rows, MOST_CHUNK_ROWS)
        self.pool = Pool(data, settings.seed)
        self.workshop = Workshop(self.network, self.pool, settings.seed)
        head, self.per_sample = self.network.head, settings.top_classes or 1
        for name, classes in (("labels", data.labels), ("targets", targets)):
            if classes is not None:
                head.check_classes(classes, name)
        if self.per_sample > head.classes:
            raise SalcheckError(f"top_classes: the model has only {head.classes} classes.")
        self.samples = np.repeat(np.arange(len(data.inputs)), self.per_sample)
        axis = self.network.channel_axis
        self.map_shape = tuple(n for a, n in enumerate(data.inputs.shape, 1) if a != axis)
        if data.masks is not None and _long_axes(data.masks.shape) != _long_axes(self.map_shape):
            raise SalcheckError(
                f"masks: each has shape {data.masks.shape}, but a map has {self.map_shape}."
            )

    @cached_property
    def targets(self) -> Indices:
        """One class for each row, fixed before anything is randomized."""
        return self._top_classes.reshape(-1) if self._given is None else self._given

    @cached_property
    def labels(self) -> Indices | None:
        """The true classes as far as they are known: targets that differ are taken for them."""
        given = self._given
        if self.data.labels is None and given is not None and (given != given[0]).any():
            return given
        return self.data.labels

    def labels_or_predictions(self) -> Indices:
        return self._top_classes[:, 0] if self.labels is None else self.labels

    @cached_property
    def accuracy(self) -> tuple[float, int] | None:
        """The share of right predictions, and of how many samples."""
        labels = self.labels
        if labels is None or (self.data.labels is None and len(labels) < LEAST_TARGETS_AS_LABELS):
            return None
        if self._given is None:
            return float((self._top_classes[:, 0] == labels).mean()), len(labels)
        chosen = self.data.inputs.spread(ACCURACY_SAMPLES, self.settings.seed)
        return float((self._ranked(chosen)[:, 0] == labels[chosen]).mean()), len(chosen)

    def rows(self, start: int, stop: int) -> Rows:
        samples = self.samples[start:stop]
        inputs, extras = self.data.read(samples)
        masks = self.data.masks
        return Rows(
            start,
            samples.tolist(),
            inputs,
            torch.tensor(self.targets[start:stop]),
            extras,
            None if masks is None else _inside(masks.read(samples)).reshape(-1, *self.map_shape),
        )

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


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


def _inside(masks: torch.Tensor) -> torch.Tensor:
    """Soft masks are cut at a half; in others, anything but zero is the object."""
    return masks >= 0.5 if masks.is_floating_point() else masks != 0
