"""An experiment met with its model: the task, the targets, and the samples in their chunks."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from salcheck.data.columns import Indices, are_classes, check_range
from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.data.substitutes import Substitutes
from salcheck.data.text import REAL, TOKENS, WORDS, Text, by_word, first_tokens
from salcheck.engine.attributions import pictures_of_input
from salcheck.engine.caches import ChunkContext
from salcheck.engine.subject import subject_of
from salcheck.errors import SalcheckError, located
from salcheck.experiment import DEFAULT_PLUGINS, FOR_TEXT, Experiment
from salcheck.model.copies import TRAINED
from salcheck.model.devices import CPU
from salcheck.model.runner import Runner
from salcheck.model.task import Task
from salcheck.model.variants import VariantMaker
from salcheck.seeding import borrowed
from salcheck.training.quality import Quality, check_labels, quality
from salcheck.values import Picture

MOST_CHUNK_ROWS = 1024
QUALITY_SAMPLES = 256
DONORS, DONOR_BYTES = 32, 64 << 20


class Setup:
    """`experiment` is the given one, with its task and controls chosen.

    A run has a row for each sample or, with `top_classes`, several. `indices` gives their samples.
    """

    def __init__(self, experiment: Experiment) -> None:
        settings = experiment.settings
        with borrowed():
            subject, data = subject_of(experiment)
        self.data, self._chose_task = data, experiment.task is None
        with borrowed():
            self.runner = runner = Runner(subject)
        task, axis = runner.task, runner.anatomy.channel_axis
        request = replace(subject.request, task=task, guess=False, labels=None)
        # Each worker takes a GPU of its own, whichever one holds the user's model.
        home = CPU if subject.home.type == "cuda" else subject.home
        self.subject, self._fitting = (
            replace(subject, request=request, home=home),
            runner.anatomy.rows.fitting,
        )
        # Held weakly, as a cycle would keep the model's copies until a full collection.
        self.pool = Pool(data, settings.seed, partial(Setup._substitutes, weakref.proxy(self)))
        self.maker = VariantMaker(runner, self.pool, settings.seed)
        self.chunk_rows = settings.batch_size or min(runner.rows, MOST_CHUNK_ROWS)
        self.per_sample = settings.top_classes or 1
        self.indices = np.repeat(np.arange(len(data.inputs)), self.per_sample)
        self.map_shape = tuple(n for a, n in enumerate(data.inputs.shape, 1) if a != axis)
        targets, controls = experiment.targets, experiment.controls
        if isinstance(targets, str):
            fit = task.traits.shows_all and data.labels is not None and are_classes(data.labels)
            targets = data.labels if fit and not settings.top_classes else None
        if controls is None:
            usual = DEFAULT_PLUGINS["controls"] if len(data.inputs.shape) > 1 else ["deviation"]
            usual = FOR_TEXT["controls"] if data.text else usual
            controls = tuple(
                experiment.resolver.many("control", ["region"] * task.has("region") + [*usual])
            )
        self._given: Indices | None = targets
        self.experiment = replace(
            experiment, data=data, task=task.plugin, targets=targets, controls=controls
        )
        self._check()

    @cached_property
    def targets(self) -> Indices:
        """The number of each row's target, fixed before anything is randomized."""
        head = self.runner.head
        if self._chose_task and head.is_mirrored and head.explained == "logits":
            _refuse_doubt(head.task, self._given, self.data.labels)
        if self._given is not None:
            return self._given
        blocks = self.data.inputs.blocks(self.runner.rows)
        found = [self._fitting(partial(self._own_targets, indices)) for indices in blocks]
        return torch.cat(found).cpu().numpy()

    @cached_property
    def quality(self) -> Quality | None:
        """How well the trained model predicts the labels. Targets are no labels."""
        runner, labels = self.runner, self.data.labels
        if labels is None or not runner.task.has("errors"):
            return None
        count = QUALITY_SAMPLES if self._given is not None else len(self.data.inputs)
        chosen = self.data.inputs.spread(count, self.experiment.settings.seed)
        of = partial(quality, runner.trained_model(), runner.head, self.data, labels, chosen)
        return self._fitting(lambda: of(runner.rows))

    @property
    def pictured(self) -> list[int]:
        """The rows that get pictures."""
        settings, ids = self.experiment.settings, self.data.names.ids
        if isinstance(settings.pictures, int):
            chosen = self.data.inputs.spread(settings.pictures, settings.seed).tolist()
        else:
            known = list(range(len(self.data.inputs))) if ids is None else ids.tolist()
            for sample in set(settings.pictures).difference(known):
                listed = ", ".join(map(str, known[:8])) + f", ... {known[-1]}" * (len(known) > 8)
                raise SalcheckError(f"pictures: the run has no sample {sample}, only {listed}.")
            chosen = list(map(known.index, set(settings.pictures)))
        return sorted(index * self.per_sample for index in chosen)

    def pictures_of(self, row: int) -> dict[str, Picture]:
        """A row's input. For text: what each token stands for, and its word or -1."""
        sample, text = self.samples(row, row + 1), self.data.text
        if text is None:
            return pictures_of_input(sample, self.runner.anatomy.channel_axis)
        index, ids = self.indices[row : row + 1], sample.extras[TOKENS]
        places = self.data.aligned(torch.arange(ids.shape[1])[None], index)[0].numpy()
        numbered = [f" {number}" for number in ids[0].tolist()]
        pieces = np.array(text.pieces[index[0]])[places] if text.pieces else np.array(numbered)
        real = self.runner.head.entry.real(ids, sample.extras.get(REAL))[0].numpy()
        return {"text": np.where(real, pieces, ""), "words": sample.extras[WORDS][0].numpy()}

    def samples(self, start: int, stop: int) -> Samples:
        return self.at_rows(np.arange(start, min(stop, len(self.indices))))

    def by_chunk[T](self, call: Callable[[Samples, ChunkContext], T]) -> list[T]:
        """What `call` makes of all rows, which it gets on the model's device."""
        runner, found, start = self.runner, list[T](), 0

        def next_chunk() -> int:
            samples = runner.place(self.samples(start, start + min(self.chunk_rows, runner.rows)))
            found.append(
                call(samples, ChunkContext(self.pool, runner.anatomy.channel_axis, runner))
            )
            return len(samples)

        while start < len(self.indices):
            start += self._fitting(next_chunk)
        return found

    def with_targets(self, rows: Indices) -> Samples:
        """At most a chunk of the run's rows, on the model's device."""
        is_numbered = self._given is not None or self.runner.task.has("scores")
        given = torch.from_numpy(self.targets[rows]) if is_numbered else None
        with located("task"):
            return self._fitting(partial(self.runner.fixed, self._read(self.indices[rows]), given))

    def at_rows(self, rows: Indices) -> Samples:
        """The same on the CPU, with their regions and valid positions."""
        runner, task, samples = self.runner, self.runner.task, self.with_targets(rows)
        if task.has("region"):
            samples = replace(samples, region=task.parts.region(samples.targets, self.map_shape))
        if self.data.text is not None:
            samples = self._with_words(samples, self.data.text, rows)
        elif samples.valid is None:
            samples = replace(samples, valid=self._valid(samples, rows))
        if samples.valid is not None and not (filled := samples.valid.flatten(1).any(1)).all():
            empty = samples.indices[int(filled.int().argmin())]
            raise SalcheckError(f"valid: sample {empty} has no position.")
        given, indices = self.experiment.maps.items(), self.indices[rows]
        maps = {label: self.data.aligned(each.read(rows), indices) for label, each in given}
        return replace(samples, start=int(rows[0]), maps=maps).to(CPU, runner.anatomy.dtype)

    def _valid(self, samples: Samples, rows: Indices) -> Tensor | None:
        return self._fitting(partial(self.runner.anatomy.ignored.valid, samples, rows.tolist()))

    def _with_words(self, samples: Samples, text: Text, rows: Indices) -> Samples:
        """A word counts at its first token. Unless `words` is set, each token is one."""
        ids, entry, indices = samples.extras[TOKENS], self.runner.head.entry, self.indices[rows]
        words = self.data.aligned(text.words[indices], indices).to(ids.device)
        counts = (words >= 0) & entry.real(ids, samples.extras.get(REAL))
        valid = samples.valid
        if valid is None and text.real is None:
            valid = self._valid(samples, rows)
        counts &= True if valid is None else valid
        words = (words if self.experiment.settings.words else counts.cumsum(1)).where(counts, -1)
        begins = counts & (first_tokens(words) == torch.arange(ids.shape[1], device=ids.device))
        masks = None if samples.masks is None else by_word(samples.masks.int(), words) > 0
        words = (begins.cumsum(1) - 1).where(counts, -1)
        return replace(samples, valid=begins, masks=masks, extras=samples.extras | {WORDS: words})

    def _substitutes(self) -> Substitutes:
        inputs, axis = self.data.inputs, self.runner.anatomy.channel_axis
        count = max(2, min(DONORS, DONOR_BYTES // inputs.row_bytes))
        donors = inputs.spread(count, self.experiment.settings.seed)
        if self.data.text is not None:
            some = np.split(donors, range(self.chunk_rows, len(donors), self.chunk_rows))
            return Substitutes.of_texts(self.at_rows(each * self.per_sample) for each in some)
        blocks = (self.at_rows(some * self.per_sample) for some in inputs.blocks(self.chunk_rows))
        return Substitutes.of(blocks, donors, axis)

    def _read(self, indices: Indices) -> Samples:
        samples, shape = self.runner.place(self.data.read(indices)), (-1, *self.map_shape)
        if self.data.text is not None:
            samples = self.runner.head.entry.embedded(self.runner.trained_model(), samples)
        masks, valid = (
            m if m is None else m.reshape(shape) for m in (samples.masks, samples.valid)
        )
        return replace(samples, masks=masks, valid=valid)

    def _own_targets(self, indices: Indices) -> Tensor:
        with located("task"):
            fixed = self.runner.fixed(self._read(indices), None)
        if self.per_sample == 1:
            return self.runner.task.numbers(fixed)
        with torch.no_grad():
            scores = self.runner.run(TRAINED, fixed, self.runner.columns)
        return torch.cat(scores).topk(self.per_sample).indices.flatten()

    def _check(self) -> None:
        data, task, count = self.data, self.runner.task, self.runner.anatomy.choices
        if data.labels is not None:
            check_labels(self.runner, data, data.labels, "labels")
        if self._given is not None and count:
            check_range(self._given, count, "targets", task.traits.target or "target")
        if self.per_sample > 1 and not task.traits.shows_all:
            raise SalcheckError(f"top_classes: the task {task.plugin.label!r} ranks no classes.")
        if self.per_sample > max(count, 1):
            raise SalcheckError(f"top_classes: the model has only {count} classes.")
        for given in (data.masks, data.valid):
            if given is not None and _long_axes(given.shape) != _long_axes(self.map_shape):
                raise SalcheckError(
                    f"{given.name}: each has shape {given.shape}, but a map has {self.map_shape}."
                )


def _refuse_doubt(task: Task, *classes: Indices | None) -> None:
    if not any(each is not None and each.any() for each in classes):
        each, other = "sample", 'task = "regression"'
        if not task.traits.shows_all:
            each, other = "position", "a function of the output as the task"
        raise SalcheckError(
            f"task: the model returns one raw number a {each}, and no label of class 1 says that it"
            f' is a logit. Set task = "{task.plugin.name}" if it is one, and otherwise {other}.'
        )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]
